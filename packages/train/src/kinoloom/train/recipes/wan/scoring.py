"""Scores sampled videos against the true ones."""

import math
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from kinoloom.data_io import tabletop

from ..base import Comparison, Evaluation, Figure

Frames = NDArray[np.uint8]

_MEANINGS = {
    "instruction_accuracy": "Share of sampled videos that end on the named block, judged from their pixels.",
    "shuffled_accuracy": "The same with the instructions shuffled among the scenes; chance is one in three.",
    "psnr": "Sampled against true frames, in dB, without the given frames.",
    "psnr_repeat_first": "The same for a video that holds the last given frame still.",
    "psnr_codec": "The same for the true video, encoded and decoded: about the best that the model can do.",
    "ssim": "The structural similarity of sampled and true frames, without the given frames; 1 is the best.",
    "ssim_repeat_first": "The same for a video that holds the last given frame still.",
    "ssim_codec": "The same for the true video, encoded and decoded.",
}

_LEAST_ERROR = 1 / 12
"""The variance of rounding to whole levels. It keeps the PSNR of equal pictures finite, at 58.9 dB."""

_SSIM_SIGMA, _SSIM_REACH = 1.5, 5


@dataclass(frozen=True)
class Scored:
    figures: dict[str, float]
    comparison: Comparison | None


def psnr(frames: Frames, true: Frames) -> float:
    error = np.square(frames.astype(np.float32) - true).mean(dtype=np.float64)
    return 10 * math.log10(255**2 / max(float(error), _LEAST_ERROR))


def ssim(frames: Frames, true: Frames) -> float:
    """That of Wang et al. (2004), with their Gaussian window, averaged over frames and colours."""
    reach = min(_SSIM_REACH, (min(true.shape[-3:-1]) - 1) // 2)
    window = np.exp(-0.5 * (np.arange(-reach, reach + 1) / _SSIM_SIGMA) ** 2)

    def local_mean(values: NDArray[np.float64]) -> NDArray[np.float64]:
        for axis in (0, 1):
            values = sliding_window_view(values, len(window), axis) @ (window / window.sum())
        return values

    def of_frame(x: NDArray[np.float64], y: NDArray[np.float64]) -> float:
        mean_x, mean_y = local_mean(x), local_mean(y)
        product, squares = mean_x * mean_y, mean_x**2 + mean_y**2
        brightness = (2 * product + 0.01**2) / (squares + 0.01**2)
        structure = (2 * (local_mean(x * y) - product) + 0.03**2) / (
            local_mean(x * x + y * y) - squares + 0.03**2
        )
        return float((brightness * structure).mean())

    return fmean(
        of_frame(x / 255, y / 255) for x, y in zip(np.broadcast_to(frames, true.shape), true, strict=True)
    )


def score(
    task: str,
    true: Frames,
    sampled: Frames,
    coded: Frames,
    shuffled: Frames | None,
    *,
    given: int,
    fps: float,
    show: bool,
    goal: bool = False,
) -> Scored:
    """`shuffled`, for tabletop clips only, was sampled with another scene's instruction."""
    made = slice(given, max(len(true) - goal, given + 1))
    videos = {"": sampled[made], "_codec": coded[made]} | (
        {"_repeat_first": true[given - 1]} if given else {}
    )
    figures = {
        measure.__name__ + suffix: measure(video, true[made])
        for measure in (psnr, ssim)
        for suffix, video in videos.items()
    }
    note = f"{figures['psnr']:.1f} dB"
    if shuffled is not None and (named := tabletop.named_block(task)):
        reached = tabletop.reached_block(sampled)
        figures["instruction_accuracy"] = reached == named
        figures["shuffled_accuracy"] = tabletop.reached_block(shuffled) == named
        note += f", ends on {f'the {reached}' if reached else 'no'} block"
    return Scored(figures, Comparison(task, note, sampled, true, fps) if show else None)


def summarize(clips: list[Scored]) -> Evaluation:
    figures = {
        name: Figure(fmean(values), meaning)
        for name, meaning in _MEANINGS.items()
        if (values := [clip.figures[name] for clip in clips if name in clip.figures])
    }
    figures["clips"] = Figure(len(clips), "Clips evaluated, all from episodes that training never saw.")
    return Evaluation(figures, [clip.comparison for clip in clips if clip.comparison])
