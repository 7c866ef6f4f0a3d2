"""Fits the compact policy's config to a dataset: its cameras, its rate and its amount."""

import math

from ...data.filling import Filling
from ...policy.filling import fill_policy
from .config import VisuomotorConfig

_SIZE_UNIT = (8, 8)
_SHIPPED_RATE = 10
"""The steps in a second for which the shipped chunk and history are written."""
_CHUNK_S, _LONGEST_CHUNK = 1.0, 50
"""A faster robot's chunk is lengthened until it lasts this long, or has this many actions."""
_PASSES, _FEWEST_STEPS, _MOST_STEPS = 25, 300, 100_000
"""How often training sees each step of the data, within these bounds."""
_CACHE_MARGIN, _MOST_CACHE_GB = 1.05, 32
_FEW_EPISODES, _FEWEST_EPISODES, _KEYPOINT_BLUR = 20, 5, 0.3
"""Below the first count positions are blurred, and at the second by the state's whole spread."""


def fill(filling: Filling, config: VisuomotorConfig) -> None:
    """`config` is what the shipped template loads as."""
    template, frames = filling.template, int(filling.dataset.lengths.sum())
    if filling.dataset.cameras or not filling.dataset.state_columns:
        _fill_pictures(filling, config, frames)
    else:
        template.heading.append("  It has no camera, so the policy acts on the state alone.")
    _fill_time(filling, config)
    fill_policy(filling)
    # Without a camera, the state is all that the policy has, and must stay sharp.
    if filling.dataset.cameras and len(filling.dataset) < _FEW_EPISODES:
        _fill_for_few_episodes(filling, config)

    batch_size = config.train.batch_size
    steps = min(max(round(_PASSES * frames // batch_size, -2), _FEWEST_STEPS), _MOST_STEPS)
    passes = steps * batch_size / frames
    template.set("train.steps", steps, f"{passes:,.1f} passes over the dataset's {frames:,} steps.")


def _fill_for_few_episodes(filling: Filling, config: VisuomotorConfig) -> None:
    template, count = filling.template, len(filling.dataset)
    blur = round(min((_FEWEST_EPISODES / count) ** 2, 1.0), 2)
    template.set("augment.state_blur", blur, f"Exact positions would tell {count} episodes apart.")
    noise = max(round(_KEYPOINT_BLUR * blur, 2), config.augment.keypoint_noise)
    template.set("augment.keypoint_noise", noise, "So would exact keypoints.")
    template.set("head.proposals", 1, "Too few episodes to learn several ways of doing one thing.")


def _fill_pictures(filling: Filling, config: VisuomotorConfig, frames: int) -> None:
    template = filling.template
    template.set("data.camera", filling.cameras, "Each has its own encoder, so fewer train faster.")
    height, width = filling.set_size(math.prod(config.data.size), _SIZE_UNIT)
    needed_gb = frames * len(filling.cameras) * height * width * 3 / 1e9
    room_gb = min(max(math.ceil(needed_gb * _CACHE_MARGIN), config.cache.frames_gb), _MOST_CACHE_GB)
    template.set(
        "cache.frames_gb", room_gb, f"On disk. All frames take {needed_gb * 1000:,.0f} MB once decoded."
    )


def _fill_time(filling: Filling, config: VisuomotorConfig) -> None:
    """The chunk and the history count steps, so they follow the rate."""
    template, rate, shipped = filling.template, filling.rate, config.actions.chunk
    if rate is None:
        template.set("actions.chunk", shipped, f"The dataset states no rate; this suits {_SHIPPED_RATE} Hz.")
        return
    steps = max(shipped * min(rate / _SHIPPED_RATE, 1), _CHUNK_S * rate)
    chunk = min(max(round(steps), 1), _LONGEST_CHUNK)
    template.set("actions.chunk", chunk, f"{chunk / rate:.2g} s at {rate:g} Hz.")
    stride = max(round(rate / _SHIPPED_RATE), 1)
    for name, offsets in config.history:
        span = f"Back to {-offsets[0] * stride / rate:.2g} s ago, to show movement." if offsets[0] else ""
        template.set(f"history.{name}", [offset * stride for offset in offsets], span)
