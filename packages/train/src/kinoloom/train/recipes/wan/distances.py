"""How far sampled frames are from the true ones in the features of `eval.network`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from statistics import fmean

import numpy as np
import torch
from numpy.typing import NDArray

from kinoloom.data_io.sampling import evenly
from kinoloom.models.pretrained import FeatureNetwork, WeightsError, frechet_distance, perceptual_distance
from kinoloom.runtime.errors import UsageError

from ..base import Figure

_MOST_FRAMES = 16
"""The network looks at this many evenly spaced frames of a longer clip."""
_VIDEOS = {
    "": "sampled frames",
    "_repeat_first": "the last given frame",
    "_codec": "encoded and decoded frames",
}


@dataclass(frozen=True)
class Seen:
    """What the network saw in one clip. The keys are the suffixes of the figures."""

    network: str
    perceptual: dict[str, float]
    pooled: dict[str, NDArray[np.float32]]
    true: NDArray[np.float32]
    """[frames, width], as each of `pooled` is."""


class Distances:
    def __init__(self, name: str, device: torch.device) -> None:
        try:
            self._network = FeatureNetwork(name).to(device)
        except WeightsError as error:
            raise UsageError(f"eval.network: {error}") from None
        self._name = re.sub(r"[^\w.-]+", "-", PurePath(name).name)

    def see(self, videos: Mapping[str, NDArray[np.uint8]], true: NDArray[np.uint8]) -> Seen:
        """Each of `videos` is as long as `true`, [N, H, W, 3], or is one picture that stands still."""
        chosen = evenly(range(len(true)), _MOST_FRAMES)
        truth, perceptual, pooled = self._network(torch.tensor(true[chosen])), {}, {}
        for suffix, video in videos.items():
            features = self._network(torch.tensor(video[chosen] if video.ndim == 4 else video[None]))
            perceptual[suffix] = perceptual_distance(features, truth)
            pooled[suffix] = features.pooled.expand_as(truth.pooled).cpu().numpy()
        return Seen(self._name, perceptual, pooled, truth.pooled.cpu().numpy())


def distance_figures(clips: Sequence[Seen]) -> dict[str, Figure]:
    """The figures are named for the network. One clip is no distribution, and gets no Fréchet distance."""
    if not clips:
        return {}
    network, perceptual, frechet = clips[0].network, {}, {}
    true = torch.from_numpy(np.concatenate([clip.true for clip in clips]))
    for suffix in clips[0].pooled:
        perceptual[f"perceptual_{network}{suffix}"] = Figure(
            fmean(clip.perceptual[suffix] for clip in clips),
            f"The distance of {_VIDEOS[suffix]} from the true ones in layers of {network}; 0 is the best.",
        )
        made = torch.from_numpy(np.concatenate([clip.pooled[suffix] for clip in clips]))
        if len(clips) > 1:
            frechet[f"frechet_{network}{suffix}"] = Figure(
                frechet_distance(made, true),
                f"The Fréchet distance of {_VIDEOS[suffix]} from the true ones, in the {true.shape[1]} "
                f"features of {network}. It rests on {len(true):,} frames of {len(clips):,} clips, and "
                "changes with their number; compare it only at equal counts.",
            )
    count = Figure(len(true), "The frames on each side of the Fréchet distance.")
    return perceptual | frechet | ({"frechet_frames": count} if frechet else {})
