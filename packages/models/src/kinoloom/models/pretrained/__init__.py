"""Published Wan models: reading them in the official and the diffusers layout, and writing both.

The encoders and the Hub need the package's `pretrained` extra, which is imported only when they are used.
"""

from .errors import WeightsError
from .folders import write_official, write_pipeline
from .source import Pretrained
from .transformer import TransformerWeights, write_lora, write_transformer

__all__ = [
    "Pretrained",
    "TransformerWeights",
    "WeightsError",
    "write_lora",
    "write_official",
    "write_pipeline",
    "write_transformer",
]
