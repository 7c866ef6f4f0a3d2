"""Fits a Wan config to a dataset: its camera, the shape of its pictures, its rate and its lengths."""

import math

import numpy as np

from kinoloom.data_io import Dataset

from ...config.templates import Template
from ...data.filling import Filling
from ...policy.config import PolicyConfig, WindowConfig
from ...policy.filling import fill_policy
from .config import WanI2VConfig


def fill(filling: Filling, config: WanI2VConfig) -> None:
    """`config` is what the shipped template loads as."""
    template, dataset, rate = filling.template, filling.dataset, filling.rate
    camera, *others = filling.cameras
    template.set("data.camera", camera, f"A list is tiled. Others: {', '.join(others)}" if others else "")
    _, rows, columns = config.codec.stride
    filling.set_size(math.prod(config.data.size), (2 * rows, 2 * columns))
    # A run follows the clip rules of a catalogue entry only where its config names the entry.
    if "data.name" in template.settings and dataset.entry and not isinstance(config, WindowConfig):
        rate = dataset.entry.task_fps or rate
    _fill_time(template, config, dataset, rate)
    if isinstance(config, PolicyConfig):
        fill_policy(filling)


def _fill_time(template: Template, config: WanI2VConfig, dataset: Dataset, rate: float | None) -> None:
    """A whole number of steps between frames, and a clip that three quarters of the episodes can fill."""
    lengths = dataset.lengths[dataset.lengths > 0]
    length = int(np.quantile(lengths, 0.25, method="higher"))
    stride = max(round(rate / config.data.fps), 1) if rate and config.data.fps else 1
    frames, unit = config.data.frames, config.codec.stride[0]
    while (frames - 1) * stride >= length and frames - unit > max(config.given_frames, 1):
        frames -= unit
    stride = max(min(stride, (length - 1) // (frames - 1)), 1)
    steps = " to ".join(map(str, sorted({lengths.min(), lengths.max()})))
    template.set("data.frames", frames, f"Episodes have {steps} steps.")
    if rate:
        template.set("data.fps", float(f"{rate / stride:.6g}"), f"The dataset's is {rate:g}.")
    else:
        template.drop("data.fps")
        template.heading.append("  It states no rate, so a clip is consecutive steps.")
