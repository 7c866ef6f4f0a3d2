"""Networks, objectives and samplers for video planning, in plain single-device PyTorch."""

from .augment import random_shift
from .encoders import ImageEncoder, TextEncoder, VideoCodec
from .expert_flow import ActionTargets, ExpertSampler, FutureTargets, expert_losses
from .flow import Denoiser, FlowError, FlowMatching, draw_noise, flow_loss, to_device
from .joint_flow import policy_losses, sample_policy
from .lora import LoRA
from .pca_codec import PCACodec, Persistence
from .procedure_cloning import BehaviourCloning, SearchNetwork, SearchPolicy
from .sampling import Sampler
from .stand_ins import HashedTextEncoder, PatchImageEncoder
from .wan.acting import WanPolicy, WanWorld
from .wan.cache import KVCache
from .wan.config import PRESETS, WanConfig
from .wan.expert import ExpertConfig, NoisyActions
from .wan.expert_policy import NoisyFuture, WanExpertPolicy
from .wan.memory import block_memory
from .wan.side import side_channels
from .wan.transformer import WanTransformer

__all__ = [
    "PRESETS",
    "ActionTargets",
    "BehaviourCloning",
    "Denoiser",
    "ExpertConfig",
    "ExpertSampler",
    "FlowError",
    "FlowMatching",
    "FutureTargets",
    "HashedTextEncoder",
    "ImageEncoder",
    "KVCache",
    "LoRA",
    "NoisyActions",
    "NoisyFuture",
    "PCACodec",
    "PatchImageEncoder",
    "Persistence",
    "Sampler",
    "SearchNetwork",
    "SearchPolicy",
    "TextEncoder",
    "VideoCodec",
    "WanConfig",
    "WanExpertPolicy",
    "WanPolicy",
    "WanTransformer",
    "WanWorld",
    "block_memory",
    "draw_noise",
    "expert_losses",
    "flow_loss",
    "policy_losses",
    "random_shift",
    "sample_policy",
    "side_channels",
    "to_device",
]
