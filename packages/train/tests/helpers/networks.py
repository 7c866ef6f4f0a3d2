import json

import torch

MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]


def random_network(folder):
    """A small DINOv2 with random weights, in the published layout."""
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 24, "num_hidden_layers": 8, "num_attention_heads": 2, "mlp_ratio": 1}
    config = transformers.Dinov2Config(**sizes, image_size=32, patch_size=4, initializer_range=0.2)
    transformers.Dinov2Model(config).save_pretrained(folder)
    settings = {"image_mean": MEAN, "image_std": STD, "crop_size": {"height": 32, "width": 32}}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder
