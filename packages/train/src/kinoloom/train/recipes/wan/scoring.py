"""Scores sampled videos against the true ones."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kinoloom.envs import Judge

from ..base import Comparison, Evaluation, Figure
from .distances import Distances, Seen, distance_figures

Frames = NDArray[np.uint8]

_MEANINGS = {
    "instruction_accuracy": "Share of sampled videos that end on the named block, judged from their pixels.",
    "shuffled_accuracy": "That share with instructions shuffled among the scenes; chance is one in three.",
    "psnr": "Sampled against true frames, in dB, without the given frames.",
    "psnr_repeat_first": "The PSNR of a video that holds the last given frame still.",
    "psnr_codec": "The PSNR of the true video, encoded and decoded: about the best that the model can do.",
    "psnr_other_actions": "The PSNR with another episode's actions, or a lone one's from another time.",
    "ssim": "The structural similarity of sampled and true frames, without the given frames; 1 is the best.",
    "ssim_repeat_first": "The SSIM of a video that holds the last given frame still.",
    "ssim_codec": "The SSIM of the true video, encoded and decoded.",
}

_LEAST_ERROR = 1 / 12
"""The variance of rounding to whole levels. It keeps the PSNR of equal pictures finite, at 58.9 dB."""

_SSIM_SIGMA, _SSIM_REACH = 1.5, 5
_BAND = 64
"""SSIM's window is applied to this many rows at a time, as one matrix product."""
_SSIM_PIXELS = 1 << 17


@dataclass(frozen=True)
class Scored:
    figures: dict[str, float]
    comparison: Comparison | None
    seen: Seen | None = None


def psnr(frames: Frames, true: Frames) -> float:
    error = np.square(frames.astype(np.float32) - true).mean(dtype=np.float64)
    return 10 * math.log10(255**2 / max(float(error), _LEAST_ERROR))


def ssim(frames: Frames, true: Frames, device: torch.device | str = "cpu") -> float:
    """SSIM with the Gaussian window of Wang et al. (2004), averaged over frames and colours."""
    reach = min(_SSIM_REACH, (min(true.shape[-3:-1]) - 1) // 2)
    offsets = torch.arange(_BAND + 2 * reach) - torch.arange(_BAND)[:, None] - reach
    band = torch.exp(-0.5 * (offsets.double() / _SSIM_SIGMA) ** 2) * (offsets.abs() <= reach)
    band = (band / band.sum(1, keepdim=True)).to(device)

    def blur_rows(values: Tensor) -> Tensor:
        pieces = (
            values[..., top : top + band.shape[1], :] for top in range(0, values.shape[-2] - 2 * reach, _BAND)
        )
        return torch.cat([band[: p.shape[-2] - 2 * reach, : p.shape[-2]] @ p for p in pieces], dim=-2)

    def of_planes(x: Tensor, y: Tensor) -> Tensor:
        mean_x, mean_y, both, energy = blur_rows(blur_rows(torch.stack([x, y, x * y, x * x + y * y])).mT)
        product, squares = mean_x * mean_y, mean_x**2 + mean_y**2
        brightness = (2 * product + 0.01**2) / (squares + 0.01**2)
        structure = (2 * (both - product) + 0.03**2) / (energy - squares + 0.03**2)
        return torch.mean(brightness * structure, (1, 2))

    ours, theirs = (
        torch.tensor(np.broadcast_to(video, true.shape)).to(device).movedim(-1, 1).flatten(0, 1)
        for video in (frames, true)
    )
    at_once = max(_SSIM_PIXELS // ours[0].numel(), 1)
    pairs = zip(ours.split(at_once), theirs.split(at_once), strict=True)
    return float(torch.cat([of_planes(x.double() / 255, y.double() / 255) for x, y in pairs]).mean())


def score(
    task: str,
    true: Frames,
    sampled: Frames,
    coded: Frames,
    *,
    given: int,
    fps: float,
    key: str | None,
    device: torch.device,
    goal: bool,
    distances: Distances | None = None,
) -> Scored:
    """Compare a sampled clip, and the true one through the codec, with the truth. A `key` shows it."""
    made = slice(given, max(len(true) - goal, given + 1))
    videos = {"": sampled[made], "_codec": coded[made]}
    if given:
        videos["_repeat_first"] = true[given - 1]
    figures = {f"psnr{suffix}": psnr(video, true[made]) for suffix, video in videos.items()}
    figures |= {f"ssim{suffix}": ssim(video, true[made], device) for suffix, video in videos.items()}
    note = f"{figures['psnr']:.1f} dB"
    seen = distances.see(videos, true[made]) if distances else None
    return Scored(figures, Comparison(task, note, sampled, true, fps, key=key) if key else None, seen)


def judged(judge: Judge, scored: Scored, task: str, sampled: Frames, shuffled: Frames) -> Scored:
    """Add whether `sampled` follows its instruction, and `shuffled`, which was given another scene's."""
    if (named := judge.named(task)) is None:
        return scored
    reached, shown = judge.reached(sampled), scored.comparison
    figures = {
        "instruction_accuracy": reached == named,
        "shuffled_accuracy": judge.reached(shuffled) == named,
    }
    ending = f"the {reached}" if reached else "no"
    shown = shown and replace(shown, note=f"{shown.note}, ends on {ending} {judge.noun}")
    return Scored(scored.figures | figures, shown, scored.seen)


def summarize(clips: Sequence[Scored], members: Mapping[str, Sequence[int]]) -> Evaluation:
    """`members` says which of the clips each member of a mixture gave. Its figures end in /MEMBER."""
    figures = _figures_of(clips)
    for key, places in members.items():
        figures |= {f"{name}/{key}": each for name, each in _figures_of([clips[n] for n in places]).items()}
    return Evaluation(figures, [clip.comparison for clip in clips if clip.comparison])


def _figures_of(clips: Sequence[Scored]) -> dict[str, Figure]:
    figures = {
        name: Figure(fmean(values), meaning)
        for name, meaning in _MEANINGS.items()
        if (values := [clip.figures[name] for clip in clips if name in clip.figures])
    }
    figures |= distance_figures([clip.seen for clip in clips if clip.seen])
    figures["clips"] = Figure(len(clips), "Clips evaluated, all from episodes that training never saw.")
    return figures
