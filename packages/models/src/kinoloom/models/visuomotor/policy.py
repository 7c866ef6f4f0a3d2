"""The network of the compact policy, and its objective."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..kernels import no_autocast
from .keypoints import SpatialSoftmax

_CONDITION_SIZE = 32
_KEYPOINT_GAIN, _STATE_GAIN, _MOVEMENT_GAIN = 2.5, 1.7, 3.4
"""These bring the head's inputs to a like spread: keypoints seldom near a picture's edge, a state lies
between -1 and 1, and it moves little between two steps."""

_LOSERS_SHARE, _CHOICE_WEIGHT = 0.05, 0.02


class MlpBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = x + self.down(F.silu(self.up(F.layer_norm(x, x.shape[-1:]))))
        return out


class Visuomotor(nn.Module):
    """From pictures, states and an instruction to several proposals for a chunk of actions, with scores.

    Each camera has one of the `encoders`, which takes [B, H, W, 3] uint8 to [B, encoder.width, h, w].
    `frames` counts the pictures of each camera, `state` is (rows, size), and `chunk` is (steps, size).
    """

    def __init__(
        self,
        encoders: Sequence[nn.Module],
        *,
        frames: int,
        keypoints: int,
        state: tuple[int, int],
        chunk: tuple[int, int],
        text_width: int,
        embodiments: int = 1,
        width: int = 192,
        depth: int = 3,
        proposals: int = 4,
    ) -> None:
        super().__init__()
        self.encoder = nn.ModuleList(encoders)
        self.keypoints = nn.ModuleList(
            SpatialSoftmax(getattr(each, "width"), keypoints, _CONDITION_SIZE)  # noqa: B009 - for the types
            for each in encoders
        )
        self.words = nn.Linear(2 * text_width, _CONDITION_SIZE)
        self.embodiment = nn.Embedding(embodiments, _CONDITION_SIZE)
        nn.init.zeros_(self.embodiment.weight)
        self.coordinates = len(encoders) * frames * keypoints * 2
        """How many numbers the head learns of the pictures."""
        self.head_in = nn.Linear(self.coordinates + state[0] * state[1] + _CONDITION_SIZE, width)
        self.head = nn.Sequential(*(MlpBlock(width) for _ in range(depth)))
        self.head_norm = nn.LayerNorm(width)
        self.head_out = nn.Linear(width, proposals * (1 + chunk[0] * chunk[1]))
        with torch.no_grad():
            self.head_out.weight.mul_(0.1)
        self._chunk, self._proposals = chunk, proposals

    def forward(
        self,
        frames: Tensor,
        state: Tensor,
        text: Tensor,
        embodiment: Tensor,
        keypoint_offsets: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The proposals, [B, K, proposals, steps, size], and their scores, [B, K, proposals].

        `frames` is [B, cameras, N, H, W, 3] uint8, `text` [B, words, text_width] with zeros for padding,
        and `embodiment` [B]. The pictures are encoded once for K versions of the other inputs: `state`,
        [B, K, rows, size] with the newest row last, and `keypoint_offsets`, [B, K, coordinates],
        which are added to the keypoints: pairs of a row and a column, where a picture spans -1 to 1.
        """
        # The product of two neighbours stands for that pair of words, in that order.
        pairs = text[:, :-1] * text[:, 1:].roll(1, 2)
        bag = torch.cat([text.sum(1), pairs.sum(1)], 1)
        condition = F.layer_norm(self.words(bag).float(), (_CONDITION_SIZE,))
        condition = condition + self.embodiment(embodiment)
        seen = [
            keypoints(encoder(frames[:, camera].flatten(0, 1)), condition).flatten(1)
            for camera, (encoder, keypoints) in enumerate(zip(self.encoder, self.keypoints, strict=True))
        ]
        draws = state.shape[1]
        points = torch.cat([state.new_zeros(len(state), 0), *seen], 1)[:, None].expand(-1, draws, -1)
        inputs = [
            _KEYPOINT_GAIN * (points if keypoint_offsets is None else points + keypoint_offsets),
            _STATE_GAIN * state[:, :, -1],
            _MOVEMENT_GAIN * (state[:, :, -1:] - state[:, :, :-1]).flatten(2),
            0.5 * condition[:, None].expand(-1, draws, -1),
        ]
        # Positions need more digits than bfloat16 has, on the way in and on the way out.
        with no_autocast(state):
            x = self.head_in(torch.cat(inputs, 2))
        x = self.head(x)
        with no_autocast(state):
            out = self.head_out(self.head_norm(x)).unflatten(2, (self._proposals, -1))
        return out[..., 1:].unflatten(3, self._chunk), out[..., 0]


def winner_takes_all(proposals: Tensor, scores: Tensor, actions: Tensor, mask: Tensor) -> Tensor:
    """Each sample's loss, [B]: its nearest proposal's absolute error, and that of the scores in naming it.

    Demonstrators solve one scene in several ways, and the mean of two ways round an obstacle runs into it.
    So each proposal learns from the samples that it is nearest to (Rupprecht et al., 2017), and a little
    from the others, lest it never win. `actions` is [B, K, steps, size], and `mask`, [B, steps, size], is
    false for padding.
    """
    weights = mask / mask.sum((1, 2), keepdim=True).clamp(min=1)
    errors = ((proposals - actions[:, :, None]).abs() * weights[:, None, None]).sum((3, 4))
    least, winner = errors.min(2)
    choice = -scores.log_softmax(2).gather(2, winner[..., None])[..., 0] * mask.any((1, 2))[:, None]
    return (torch.lerp(least, errors.mean(2), _LOSERS_SHARE) + _CHOICE_WEIGHT * choice).mean(1)


def best_chunk(proposals: Tensor, scores: Tensor) -> Tensor:
    """Of [B, proposals, steps, size], the one with the highest of `scores`, [B, proposals]."""
    return proposals.take_along_dim(scores.argmax(1)[:, None, None, None], 1)[:, 0]
