"""Fits a Wan config to a dataset: its camera, the shape of its pictures, its rate and its lengths."""

import math
from collections import Counter
from contextlib import suppress

import numpy as np

from kinoloom.data_io import Dataset, DatasetError, Size
from kinoloom.data_io.sampling import MOST_ENLARGED, evenly
from kinoloom.runtime.terminal import say

from ...config.templates import Template
from ...data.filling import Filling, size_near
from ...policy.config import PolicyConfig, WindowConfig
from ...policy.filling import fill_policy
from .config import WanI2VConfig

_PROBED_SIZES = 256
_LEAST_KEPT = 0.85
"""An aspect gets a bucket of its own if no other keeps this share of its picture."""
_MOST_BUCKETS = 16


def fill(filling: Filling, config: WanI2VConfig) -> None:
    """`config` is what the shipped template loads as."""
    template, dataset, rate = filling.template, filling.dataset, filling.rate
    camera, *others = filling.cameras
    template.set("data.camera", camera, f"A list is tiled. Others: {', '.join(others)}" if others else "")
    unit = 2 * config.codec.stride[1], 2 * config.codec.stride[2]
    pixels = _pixels(filling, config, unit)
    size = filling.set_size(pixels, unit)
    takes_clips = not isinstance(config, WindowConfig)
    if takes_clips and dataset.entry and _follows_entry(template, dataset):
        rate = dataset.entry.task_fps or rate
    frames = _fill_time(template, config, dataset, rate)
    if takes_clips and len(sizes := _bucket_sizes(filling, config, size, pixels, unit)) > 1:
        comment = "For each aspect. Change data.frames and data.size only together with them."
        template.set("data.buckets", [(frames, *each) for each in sizes], comment)
    else:
        template.drop("data.buckets")
    if isinstance(config, PolicyConfig):
        fill_policy(filling)


def _pixels(filling: Filling, config: WanI2VConfig, unit: Size) -> int:
    """Those of the template's pictures, unless a published model would then learn from blurs."""
    wanted, own = math.prod(config.data.size), math.prod(filling.camera_size)
    if not config.pretrained.has_encoders or wanted <= MOST_ENLARGED**2 * own:
        return wanted
    warning = (
        f"Its pictures, of {list(filling.camera_size)}, are too small for this model, which was made for "
        f"{list(config.data.size)}."
    )
    filling.template.heading += [f"  {warning}", "  They are not enlarged, as that would teach it blurs."]
    say(f"warning: {filling.dataset.path}: {warning} Record larger ones, or start --from wan_i2v.")
    return max(own, math.prod(unit))


def _follows_entry(template: Template, dataset: Dataset) -> bool:
    """Name the dataset's entry in the catalogue, so that all its clip rules apply, if they suit the files."""
    entry, lengths = dataset.entry, dataset.lengths
    if entry is None or "data.name" in template.settings:
        return entry is not None
    if not (entry.min_frames or entry.max_frames or entry.task_fps):
        return False
    kept = np.count_nonzero((lengths >= entry.min_frames) & (lengths <= (entry.max_frames or math.inf)))
    if is_suited := 2 * kept > len(lengths):
        template.set("data.name", entry.name, f"The catalogue's clip rules, which keep {kept:,} episodes.")
    else:
        template.heading.append(
            f"  None of the catalogue's clip rules for {entry.name} apply: they would keep {kept:,} episodes."
        )
    return bool(is_suited)


def _bucket_sizes(filling: Filling, config: WanI2VConfig, size: Size, pixels: int, unit: Size) -> list[Size]:
    """`size`, and one for each other aspect. Where the episodes differ, the template's aspects count too."""
    found = Counter[Size]()
    for index in evenly(range(len(filling.dataset)), _PROBED_SIZES):
        with suppress(DatasetError):
            found[filling.dataset[index].frame_size(filling.cameras[0])] += 1
    shipped = [each[1:] for each in config.data.buckets or () if len(found) > 1]
    sizes = [size]
    for height, width in [*(each for each, _ in found.most_common()), *shipped]:
        off = min(abs(math.log(height * each[1] / (width * each[0]))) for each in sizes)
        if len(found) > 1 and math.exp(-off) < _LEAST_KEPT and len(sizes) < _MOST_BUCKETS:
            sizes = list(dict.fromkeys([*sizes, size_near((height, width), pixels, unit)]))
    return sizes


def _fill_time(template: Template, config: WanI2VConfig, dataset: Dataset, rate: float | None) -> int:
    """A whole number of steps between frames, and a clip that three quarters of the episodes can fill."""
    lengths = dataset.lengths[dataset.lengths > (1 if dataset.lengths.max() > 1 else 0)]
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
    return frames
