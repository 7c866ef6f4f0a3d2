"""Networks, objectives and samplers for video planning, in plain single-device PyTorch."""

from .encoders import TextEncoder, VideoCodec
from .flow import FlowMatching, draw_noise, flow_loss
from .hashed_text import HashedTextEncoder
from .pca_codec import PCACodec
from .sampling import Sampler
from .wan.config import WanConfig
from .wan.transformer import WanTransformer

__all__ = [
    "FlowMatching",
    "HashedTextEncoder",
    "PCACodec",
    "Sampler",
    "TextEncoder",
    "VideoCodec",
    "WanConfig",
    "WanTransformer",
    "draw_noise",
    "flow_loss",
]
