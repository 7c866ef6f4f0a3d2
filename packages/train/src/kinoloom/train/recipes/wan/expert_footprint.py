"""The work and memory of a Wan policy with an action expert, from those of its video model alone."""

from dataclasses import astuple, replace
from operator import add

import torch

from kinoloom.models import ExpertConfig, WanExpertPolicy, WanTransformer

from ...distributed.precision import compute_dtype
from ..base import Work
from ..footprint import Footprint, Part
from .footprint import part_of, text_encoder_bytes
from .policy_config import WanPolicyConfig
from .spec import ModelSpec

_WIDEST = 1024


def expert_sizes(config: WanPolicyConfig, spec: ModelSpec, **robot: int) -> ExpertConfig:
    """`robot` has the sizes that only the data can tell."""
    expert = config.expert
    dim = expert.dim or min(spec.transformer.dim, _WIDEST)
    chunk = {"steps": config.actions.chunk, "steps_per_token": expert.steps_per_token}
    sizes = {"action_size": 1, "state_size": 1} | robot
    return ExpertConfig(dim, expert.ffn_dim or 4 * dim, states=expert.states, **chunk, **sizes)


def _frames(config: WanPolicyConfig, spec: ModelSpec) -> tuple[int, int, int]:
    """The observed and the future latent frames, and the tokens of one."""
    (frames, *size), history = spec.shape(config), config.flow.history
    future = frames - history if config.actions.video_weight else 0
    return history, future, spec.transformer.tokens((1, size[0], size[1]))


def work(config: WanPolicyConfig, spec: ModelSpec, samples: int) -> Work:
    """The mean over samples with and without a future."""
    video, sizes, length = spec.transformer, expert_sizes(config, spec), spec.text_length
    (history, frames, each), (_, height, width) = _frames(config, spec), spec.shape(config)
    observed, future, share, draws = (
        history * each,
        frames * each,
        config.expert.video_share,
        config.expert.draws,
    )
    # Of the observed frames' last block, only keys and values are computed.
    forward: float = replace(video, num_layers=video.num_layers - 1).flops((history, height, width), length)
    forward += 4 * observed * video.dim**2
    if future:
        to_observed = 4 * video.num_layers * video.dim * future * observed
        forward += share * (video.flops((frames, height, width), length) + to_observed)
    pairs = observed * (observed + length) + share * future * (observed + future + length)
    of_weights = 4 * video.num_layers * video.dim * pairs if config.lora.rank else forward
    expert = sizes.flops(video, observed + future * (config.expert.reads_future > 0), length, draws)
    tokens = observed + share * future + draws * sizes.tokens
    return Work(round(samples * tokens), samples * (2 * forward + of_weights + 3 * expert))


def footprint(config: WanPolicyConfig, spec: ModelSpec, video: Footprint) -> Footprint:
    """`video` is that of a plain clip of as many frames. The layers that grow with the robot are small."""
    sizes, size = expert_sizes(config, spec), compute_dtype(config, torch.device("cpu")).itemsize
    (history, frames, each), ranks, inner = (
        _frames(config, spec),
        config.parallel.context,
        spec.transformer.dim,
    )
    with torch.device("meta"):
        sample = WanExpertPolicy(WanTransformer(replace(spec.transformer, num_layers=1)), sizes, (each, 1))

    def cache(frames: int) -> int:
        return 2 * frames * each * inner * size // ranks

    # The future's pass has its own keys and values of the text, and a copy of those of the observed frames.
    text, copied = 3 * size * spec.text_length * inner, cache(history)
    again = (text + copied) * bool(frames)
    of_video = [
        replace(part, kept=part.kept + again, kept_if_recomputed=part.kept_if_recomputed + copied)
        for part in video.blocks
    ]
    read = cache(history + frames * (config.expert.reads_future > 0))
    tokens = config.expert.draws * -(-sizes.tokens // ranks)
    stream = 4 * tokens * sizes.dim
    own = 5 * stream + size * tokens * (5 * sizes.dim + 9 * inner + 2 * sizes.ffn_dim)
    of_expert = [
        part_of(
            config,
            sample.expert.blocks[0].named_parameters(f"expert.blocks.{number}"),
            kept=own + text + read,
            kept_if_recomputed=stream + read,
            working=2 * stream + size * tokens * sizes.ffn_dim + read,
        )
        for number in range(len(of_video))
    ]
    outside = (it for it in sample.named_parameters() if not it[0].startswith(("video.", "expert.blocks.")))
    rest = part_of(config, outside, kept=12 * spec.text_length * sizes.dim)
    one = work(config, spec, 1)
    return replace(
        video,
        blocks=of_video + of_expert,
        rest=Part(*map(add, astuple(video.rest), astuple(rest))),
        tokens=one.tokens,
        flops=one.flops,
        # A policy that acts encodes what it is shown and told, though it trained from the cache.
        decoder=video.decoder and video.decoder + text_encoder_bytes(config, spec),
    )
