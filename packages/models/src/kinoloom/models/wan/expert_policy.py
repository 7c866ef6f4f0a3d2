"""A video model and an action expert as one policy.

Observed frames attend only to each other, so their keys and values are computed once. Future frames attend to
those and to each other. Actions attend to the observed frames, to each other, and at choice to the future.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .acting import linear_positions
from .block import Wanted
from .cache import KVCache, Memo, joined
from .expert import ActionExpert, ExpertConfig, NoisyActions
from .transformer import WanTransformer


class NoisyFuture(NamedTuple):
    """The latent frames that follow the observed ones, for all samples of a batch or for M of them."""

    latents: Tensor
    """[M, in_channels, T, H, W]."""
    timesteps: Tensor
    """[M, T] or [M]."""
    samples: Tensor | None = None
    """[M]: which samples of the batch these are."""


class Prediction(NamedTuple):
    """What `WanExpertPolicy` gives. What it was not asked for is None."""

    cache: KVCache
    """That of the observed frames, and of a future that all samples have and that is `read`."""
    velocity: Tensor | None
    actions: Tensor | None


class WanExpertPolicy(nn.Module):
    """A Wan transformer with an action expert. `grid` is the rows and columns of a frame's patches."""

    def __init__(self, video: WanTransformer, expert: ExpertConfig, grid: tuple[int, int]) -> None:
        super().__init__()
        self.video, loaded = video, video.patch_embedding.weight.is_meta
        self.expert = ActionExpert(video.config, expert, grid, meta=loaded)
        # Actions name positions, and rotary ones are only relative. Loaded weights start undisturbed.
        self.position_embedding = nn.Parameter(
            linear_positions(grid, video.config.dim) * (0 if loaded else 0.5)
        )

        if not loaded:
            self._start_open()

    @torch.no_grad()
    def _start_open(self) -> None:
        """Open the gates of new blocks, and sharpen the expert's attention, so that it sees at once."""
        for block in (*self.video.blocks, *self.expert.blocks):
            block.get_parameter("modulation")[:, 2::3] += 1
        for block in self.expert.blocks:
            block.get_parameter("self_attn.norm_q.weight").mul_(2)

    def first_weights(self, video: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """What fills a policy on the meta device: the video model's weights, and the expert's from those."""
        for name, weight in video:
            yield f"video.{name}", weight
            yield from ((f"expert.{name}", each) for _, each in self.expert.resized_weights([(name, weight)]))

    def forward(
        self,
        observed: Tensor | KVCache,
        text: Tensor,
        *,
        future: NoisyFuture | None = None,
        actions: NoisyActions | None = None,
        read: Tensor | bool = False,
        observed_timesteps: Tensor | None = None,
        image: Tensor | None = None,
        text_rows: int | None = None,
        memo: Memo | None = None,
    ) -> Prediction:
        """The velocity of the `future` and the clean `actions`, for those of the two that are given.

        `observed` is latents, [B, in_channels, T, H, W], which are clean unless `observed_timesteps` says
        otherwise, or the cache of an earlier call. `read` is whether the actions attend to the future, for
        all of its samples or for each, [M]. Calls that differ only in the actions and their `step` may
        share a `memo`.
        """
        denoise = partial(self.video.denoise, text_rows=text_rows, token_offsets=self.position_embedding)
        if isinstance(observed, Tensor):
            timesteps = observed.new_zeros(1, 1) if observed_timesteps is None else observed_timesteps
            cache = denoise(observed, timesteps, text, image, wanted="cache").cache
            assert cache is not None
        else:
            cache = observed
        velocity = visible = cleaned = None
        attended = cache
        if future is not None:
            latents, timesteps, samples = future
            past, of_text, of_image = cache, text, image
            if samples is not None:
                past, of_text = cache.of_samples(samples), text[samples]
                of_image = None if image is None else image[samples]
            wanted: Wanted = "output" if read is False else "both"
            velocity, _, longer = denoise(latents, timesteps, of_text, of_image, past=past, wanted=wanted)
            if longer is not None and read is True and samples is None:
                attended = cache = longer
            elif longer is not None:
                attended, visible = _for_whole_batch(cache, longer, samples, read)
        if actions is not None:
            cleaned = self.expert(
                actions,
                text,
                attended,
                visible=visible,
                text_rows=text_rows,
                group=self.video.group,
                memo=memo,
            )
        return Prediction(cache, velocity, cleaned)


def _for_whole_batch(
    observed: KVCache, longer: KVCache, samples: Tensor | None, read: Tensor | bool
) -> tuple[KVCache, Tensor]:
    """A cache with room for every sample's future, and which of its tokens each sample attends to."""
    batch, known, device = len(observed.first), observed.tokens, observed.first.device

    def placed(rows: Tensor) -> Tensor:
        return (
            rows if samples is None else rows.new_zeros(batch, *rows.shape[1:]).index_copy(0, samples, rows)
        )

    layers = tuple(
        joined(past, (placed(keys[:, known:]), placed(values[:, known:])))
        for past, (keys, values) in zip(observed.layers, longer.layers, strict=True)
    )
    reads = placed(torch.ones(len(longer.first), device=device) * read) > 0
    visible = reads[:, None] | (torch.arange(longer.tokens, device=device) < known)
    return KVCache(layers, longer.frames, observed.first), visible
