"""Fits a shipped config to a dataset: its camera, the shape of its pictures, its rate and its lengths."""

import math

import numpy as np

from kinoloom.data_io import Dataset, DatasetError, Size
from kinoloom.data_io.stats import Survey, survey
from kinoloom.envs import SIMULATED_ROBOTS

from ...config.templates import Template
from ...policy.config import WindowConfig
from .config import WanI2VConfig, WanPolicyConfig

_ASPECT_WEIGHT = 3
"""How much worse it is to crop a share of the picture than to give up that share of the pixels."""


def fill(template: Template, config: WanI2VConfig, dataset: Dataset, *, named: bool) -> None:
    """`config` is what the template loads as. With `named`, the run follows the dataset's catalogue entry."""
    acting = isinstance(config, WindowConfig)
    if acting and not dataset.action_columns:
        raise DatasetError(f"{dataset.path} has no actions; use a dataset that has, or --from wan_i2v")
    usual = survey(dataset)
    template.drop("data.tabletop", "data.mix", "data.weighting")
    template.heading += [
        f"Filled in from {len(dataset):,} episode{'s' * (len(dataset) != 1)} in the format {dataset.format}.",
        f"  actions: {_columns(dataset.action_columns, usual)}",
        f"  state: {_columns(dataset.state_columns, usual)}",
    ]
    _fill_pictures(template, config, dataset, usual)
    rate = usual.fps if np.isfinite(dataset.rates()).any() else None
    if named and not acting and dataset.entry:
        rate = dataset.entry.task_fps or rate
    _fill_time(template, config, dataset, rate)
    if isinstance(config, WanPolicyConfig) and dataset.robot not in SIMULATED_ROBOTS:
        template.set(
            "actions.relative", [], "List the dimensions that are positions, and the same in the state."
        )


def _columns(names: tuple[str, ...], usual: Survey) -> str:
    sized = (f"{name} [{math.prod(usual.kinds[name][1])}]" if name in usual.kinds else name for name in names)
    return " + ".join(sized) or "none"


def _fill_pictures(template: Template, config: WanI2VConfig, dataset: Dataset, usual: Survey) -> None:
    readable = [camera for camera in dataset.cameras if camera in usual.sizes]
    if not readable:
        causes = [usual.failures[name] for name in (*dataset.cameras, "") if name in usual.failures]
        fault = f"no camera that can be read ({causes[0]})" if causes else "no camera"
        raise DatasetError(f"{dataset.path} has {fault}; training needs a dataset with video")
    camera, *others = readable
    template.set("data.camera", camera, f"A list is tiled. Others: {', '.join(others)}" if others else "")
    source, (_, rows, columns) = usual.sizes[camera], config.codec.stride
    size = _nearest_size(source, math.prod(config.data.size), (2 * rows, 2 * columns))
    template.set("data.size", size, f"[height, width]; the camera's is {list(source)}.")


def _nearest_size(source: Size, pixels: int, unit: Size) -> Size:
    """In whole units, near the source's aspect, and within `pixels`, so that it takes no more memory."""

    def loss(size: Size) -> float:
        cropped = abs(math.log(size[0] * source[1] / (size[1] * source[0])))
        return _ASPECT_WEIGHT * cropped + math.log(pixels / math.prod(size))

    heights = range(unit[0], pixels // unit[1] + 1, unit[0])
    return min(((h, w) for h in heights for w in range(unit[1], pixels // h + 1, unit[1])), key=loss)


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
