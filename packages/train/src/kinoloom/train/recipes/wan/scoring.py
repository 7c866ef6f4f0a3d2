"""Scores sampled videos against the true ones."""

import math
from dataclasses import dataclass
from statistics import fmean

import numpy as np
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
}

_LEAST_ERROR = 1 / 12
"""The variance of rounding to whole levels. It keeps the PSNR of equal pictures finite, at 58.9 dB."""


@dataclass(frozen=True)
class Scored:
    figures: dict[str, float]
    comparison: Comparison | None


def psnr(frames: Frames, true: Frames) -> float:
    error = np.square(frames.astype(np.float32) - true).mean(dtype=np.float64)
    return 10 * math.log10(255**2 / max(float(error), _LEAST_ERROR))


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
) -> Scored:
    """`shuffled`, for tabletop clips only, was sampled with another scene's instruction."""
    figures = {
        "psnr": psnr(sampled[given:], true[given:]),
        "psnr_repeat_first": psnr(true[given - 1], true[given:]),
        "psnr_codec": psnr(coded[given:], true[given:]),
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
