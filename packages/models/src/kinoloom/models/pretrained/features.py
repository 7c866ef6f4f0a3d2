"""A published image model, such as DINOv2, as the eye that compares sampled pictures with true ones."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .backbone import Backbone, model_folder
from .errors import WeightsError, reading, using_extra
from .files import read_json
from .loading import load_whole, quietly

_DEPTHS = 4
"""The layers that the perceptual distance looks at: the last of each quarter of the network."""
_PICTURES_AT_ONCE = 16
_USUAL_SIDE, _LARGEST_SIDE = 224, 2048


@dataclass(frozen=True)
class Features:
    """What a network sees in N pictures."""

    layers: list[Tensor]
    """[N, positions, width] at each depth."""
    pooled: Tensor
    """[N, width]: the class token of a transformer, or the mean of a convolutional network's last map."""


class FeatureNetwork(nn.Module):
    """From pictures, [N, H, W, 3] uint8, to their `Features`, by the model of a folder or a name on the Hub.

    As for the FID, each whole picture is resized to the square that the model was published for.
    """

    def __init__(self, name: str) -> None:
        super().__init__()
        settings = Backbone.describe(name)
        with using_extra():
            import torchmetrics  # noqa: F401 - The distances will need it, perhaps only after hours.
            import transformers
        with reading(folder := model_folder(name, weights=True)), quietly(transformers.logging):
            self.model: Any = load_whole(transformers.AutoModel, folder, trust_remote_code=False).float()
            self.side = _side_of(read_json(folder / "preprocessor_config.json"))
            self.mean, self.std = (
                nn.Buffer(torch.tensor(settings[key]).view(-1, 1, 1)) for key in ("mean", "std")
            )
        try:
            self(torch.zeros(1, 1, 1, 3, dtype=torch.uint8))
        except (AttributeError, TypeError, ValueError, RuntimeError):
            raise WeightsError(
                f"{name} gives no features of a whole picture; use a model such as facebook/dinov2-small"
            ) from None

    @torch.no_grad()
    def forward(self, pictures: Tensor) -> Features:
        with torch.autocast(self.mean.device.type, enabled=False):
            parts = [self._features(some) for some in pictures.split(_PICTURES_AT_ONCE)]
        *layers, pooled = map(torch.cat, zip(*parts, strict=True))
        return Features(layers, pooled)

    def _features(self, pictures: Tensor) -> list[Tensor]:
        pixels = pictures.to(self.mean.device).movedim(-1, 1) / 255
        pixels = F.interpolate(pixels, (self.side, self.side), mode="bicubic", antialias=True).clamp(0, 1)
        output = self.model((pixels - self.mean) / self.std, output_hidden_states=True)
        last = len(output.hidden_states) - 1  # The first is the embedding.
        depths = sorted({-(-last * quarter // _DEPTHS) for quarter in range(1, _DEPTHS + 1)})
        layers = [output.hidden_states[depth] for depth in depths]
        return [*(x.flatten(2).mT if x.ndim == 4 else x for x in layers), output.pooler_output.flatten(1)]


def perceptual_distance(ours: Features, theirs: Features) -> float:
    """The mean over pairs of pictures of equation 1 of Zhang et al. (2018), with every weight 1.

    That is LPIPS without its fitted weights. A lone picture in `ours` is compared with each of `theirs`.
    """
    from torchmetrics.functional import cosine_similarity

    def of_layer(x: Tensor, y: Tensor) -> float:
        x, y = (each.expand_as(y).flatten(0, 1) + 1e-10 for each in (x, y))  # A ReLU can leave all zeros.
        return max(2 - 2 * float(cosine_similarity(x, y, "none").double().mean()), 0.0)

    return sum(of_layer(x, y) for x, y in zip(ours.layers, theirs.layers, strict=True))


def frechet_distance(ours: Tensor, theirs: Tensor) -> float:
    """The FID's distance between Gaussians that are fitted to two sets of features, [N, width] each."""
    from torchmetrics.image.fid import FrechetInceptionDistance

    given: Any = nn.Identity()
    given.num_features = ours.shape[1]
    metric = FrechetInceptionDistance(given, sync_on_compute=False)
    metric.update(ours.double(), real=False)
    metric.update(theirs.double(), real=True)
    return max(float(metric.compute()), 0.0)


def _side_of(processor: dict[str, Any]) -> int:
    """transformers has written it as a number, and as a table with one of several keys."""
    size = processor.get("crop_size") or processor.get("size") or _USUAL_SIDE
    side = int(size.get("height") or size["shortest_edge"] if isinstance(size, dict) else size)
    if not 0 < side <= _LARGEST_SIDE:
        raise ValueError(f"its pictures have a side of {side}")
    return side
