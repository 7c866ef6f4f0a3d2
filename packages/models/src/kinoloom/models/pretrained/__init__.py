"""Published Wan models: reading them in the official and the diffusers layout, and writing both.

It needs the package's `pretrained` extra. The libraries of the encoders and the Hub are imported on use.
"""

try:
    import safetensors  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "kinoloom.models.pretrained needs safetensors; install kinoloom-models with its `pretrained` extra"
    ) from error

from .backbone import Backbone
from .errors import WeightsError
from .features import FeatureNetwork, Features, frechet_distance, perceptual_distance
from .files import TensorFiles, write_tensors
from .folders import write_official, write_pipeline
from .lora_files import LoraFile, write_lora
from .source import Pretrained
from .transformer import TransformerWeights, write_transformer

__all__ = [
    "Backbone",
    "FeatureNetwork",
    "Features",
    "LoraFile",
    "Pretrained",
    "TensorFiles",
    "TransformerWeights",
    "WeightsError",
    "frechet_distance",
    "perceptual_distance",
    "write_lora",
    "write_official",
    "write_pipeline",
    "write_tensors",
    "write_transformer",
]
