"""Networks, objectives and samplers for video planning, in plain single-device PyTorch."""

from .encoders import ImageEncoder, TextEncoder, VideoCodec
from .flow import FlowMatching, draw_noise, flow_loss
from .hashed_text import HashedTextEncoder
from .joint_flow import policy_losses, sample_policy
from .lora import LoRA
from .patch_image import PatchImageEncoder
from .pca_codec import PCACodec
from .procedure_cloning import BehaviourCloning, SearchNetwork, SearchPolicy
from .sampling import Sampler
from .wan.acting import WanPolicy, WanWorld
from .wan.config import WanConfig
from .wan.side import side_channels
from .wan.transformer import WanTransformer

__all__ = [
    "BehaviourCloning",
    "FlowMatching",
    "HashedTextEncoder",
    "ImageEncoder",
    "LoRA",
    "PCACodec",
    "PatchImageEncoder",
    "Sampler",
    "SearchNetwork",
    "SearchPolicy",
    "TextEncoder",
    "VideoCodec",
    "WanConfig",
    "WanPolicy",
    "WanTransformer",
    "WanWorld",
    "draw_noise",
    "flow_loss",
    "policy_losses",
    "sample_policy",
    "side_channels",
]
