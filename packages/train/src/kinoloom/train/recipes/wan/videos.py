"""Samples videos: one clip for each sample of a batch, or a long one, window by window."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from functools import partial
from itertools import chain, islice

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kinoloom.data_io.sampling import tiled
from kinoloom.models import Denoiser, Sampler, draw_noise
from kinoloom.runtime.errors import UsageError

from ...data.images import read_image
from ..base import Batch, Prompt, generators_for
from .config import WanI2VConfig
from .encoders import Encoded, Encoders, to_frames
from .spec import ModelSpec

_BATCH_TOKENS, _LARGEST_BATCH = 8192, 16
"""A batch of prompts has at most this many tokens, which keep a GPU busy, or else a single prompt."""
_EMBEDDED_AHEAD = 128
"""How many prompts are embedded each time that the text encoder is loaded."""


def sampler_for(config: WanI2VConfig, spec: ModelSpec) -> Sampler:
    settings = config.sampling.model_dump(include={each.name for each in fields(Sampler)}, exclude_none=True)
    return Sampler(**{"shift": spec.shift} | settings)


def image_conditions(spec: ModelSpec, encoded: Encoded, like: Tensor) -> dict[str, Tensor]:
    """The `side` and `image` arguments of the loss and the sampler, for latents shaped `like` these."""
    inputs: dict[str, Tensor] = {name: encoded[name] for name in ("side", "image") if name in encoded}
    if spec.first_frame == "replace_padded":
        channels = spec.transformer.in_channels - spec.transformer.out_channels
        inputs["side"] = like.new_zeros(len(like), channels, *like.shape[2:])
    return inputs


def check_prompt(config: WanI2VConfig, prompt: Prompt, prefix: str = "--") -> None:
    """`prefix` stands before the names of the prompt's parts, where the user gave them."""
    windows = len(prompt.instructions)
    instruction, image, goal = (prefix + name for name in ("instruction", "image", "goal"))
    if not config.takes_frames and (prompt.image is not None or windows > 1):
        raise UsageError(f"this run makes one clip from text alone; give one {instruction} and no {image}")
    if config.takes_frames and prompt.image is None:
        raise UsageError(f"this run makes a video from its first frame; give one with {image}")
    if config.flow.goal and len(prompt.goals) != windows:
        raise UsageError(f"this run was trained with flow.goal; give a {goal} for each {instruction}")
    if prompt.goals and not config.flow.goal:
        raise UsageError(f"this run was trained without flow.goal; give no {goal}")


def prompt_samples(config: WanI2VConfig) -> list[Batch]:
    """`eval.prompts` as clips that stand still until any goal, to be encoded as held-out ones are."""
    samples = []
    for name, settings in config.eval.prompts.items():
        image = None if settings.image is None else read_image(settings.image)
        goals = [] if settings.goal is None else [read_image(settings.goal)]
        check_prompt(config, Prompt([settings.instruction], 0, image, goals), f"eval.prompts.{name}.")
        size = config.data.size if image is None else config.size_for(image.shape)
        frames = np.zeros((config.data.frames, *size, 3), np.uint8)
        if image is not None:
            frames[:] = tiled([image], size)
        if goals:
            frames[-1] = tiled(goals, size)
        samples.append(
            {"number": 0, "frames": frames, "task": settings.instruction, "name": f"prompt-{name}"}
        )
    return samples


class Videos:
    """Samples videos from a model, with the run's sampler and encoders."""

    def __init__(self, config: WanI2VConfig, spec: ModelSpec, encoders: Encoders) -> None:
        self._config, self._spec, self._encoders = config, spec, encoders
        self._sampler, self._goal = sampler_for(config, spec), spec.replaces and config.flow.goal
        self._negative = config.sampling.negative_text or ""

    def noise(self, seeds: Sequence[int], window: int = 0, shape: Sequence[int] | None = None) -> Tensor:
        """`shape` is that of the latents, by default the config's."""
        generators = generators_for("sample", *([window] if window else []), positions=seeds)
        shape = shape or self._spec.shape(self._config)
        return draw_noise((self._spec.transformer.out_channels, *shape), generators)

    def decode(self, latents: Tensor) -> NDArray[np.uint8]:
        return to_frames(self._encoders.codec.decode(latents[:, :, :-1] if self._goal else latents))

    def clips(
        self, model: Denoiser, given: Encoded, text: Tensor, negative: Tensor, noise: Tensor
    ) -> NDArray[np.uint8]:
        """Where frames replace latents, `given["latents"]` holds the first ones and then any goal."""
        noise, known, indices = noise.to(text.device), given.get("latents"), None
        if known is not None and self._goal:
            indices = [*range(known.shape[2] - 1), -1]
        inputs = image_conditions(self._spec, given, noise)
        return self.decode(self._sampler.sample(model, noise, known, text, negative, given=indices, **inputs))

    def windows(self, model: Denoiser, prompt: Prompt) -> NDArray[np.uint8]:
        """Each window after the first starts from the last frames so far, encoded anew, and adds the rest."""
        prompts = [self.fitted(prompt)]
        return self._windows(model, prompts, self._embedded(prompts)).squeeze(0)

    @property
    def at_once(self) -> int:
        """How many prompts make a batch. It follows from the size of a clip alone."""
        tokens = math.prod(self._spec.shape(self._config)) // math.prod(self._spec.transformer.patch_size)
        return min(max(_BATCH_TOKENS // tokens, 1), _LARGEST_BATCH)

    def batches(self, model: Denoiser, batches: Iterable[Sequence[Prompt]]) -> Iterator[NDArray[np.uint8]]:
        """The video of each prompt, in order. A batch has at most `at_once` prompts, of one window and size.

        Kernels round by the shapes that they are given. So every batch is filled up, and the text keeps all
        its rows, however long the other instructions are.
        """
        size, fitted = self.at_once, ([self.fitted(prompt) for prompt in batch] for batch in batches)
        model = partial(model, text_rows=self._spec.text_length) if size > 1 else model
        while ahead := list(islice(fitted, _EMBEDDED_AHEAD // size)):
            texts = self._embedded(chain(*ahead))
            for batch in ahead:
                yield from self._windows(model, batch + batch[-1:] * (size - len(batch)), texts)[: len(batch)]

    def size_of(self, prompt: Prompt) -> tuple[int, int]:
        return self._config.data.size if prompt.image is None else self._config.size_for(prompt.image.shape)

    def fitted(self, prompt: Prompt) -> Prompt:
        """The prompt with its pictures cropped and resized as the clips of training were."""
        check_prompt(self._config, prompt)
        size = self.size_of(prompt)
        image = None if prompt.image is None else tiled([prompt.image], size)
        return replace(prompt, image=image, goals=[tiled([goal], size) for goal in prompt.goals])

    def _embedded(self, prompts: Iterable[Prompt]) -> dict[str, Tensor]:
        """Their instructions and the negative text, on the CPU. The text encoder then leaves the device."""
        texts = dict.fromkeys([self._negative, *(text for each in prompts for text in each.instructions)])
        embedded = {text: self._encoders.embed([text]).cpu() for text in texts}
        self._encoders.release()
        return embedded

    def _windows(
        self, model: Denoiser, prompts: Sequence[Prompt], embedded: Mapping[str, Tensor]
    ) -> NDArray[np.uint8]:
        """[B, N, H, W, 3] for `fitted` prompts that have one shape, and equally many windows."""
        config, encoders, seeds = self._config, self._encoders, [each.seed for each in prompts]

        def pictures(images: Sequence[NDArray[np.uint8]]) -> Tensor:
            return torch.from_numpy(np.stack(images))[:, None].to(encoders.device)

        negative, *texts = (
            torch.cat([embedded[text] for text in column]).to(encoders.device)
            for column in zip(*([self._negative, *each.instructions] for each in prompts), strict=True)
        )
        if not (images := [each.image for each in prompts if each.image is not None]):
            return self.clips(model, {}, texts[0], negative, self.noise(seeds))
        # A model with a longer history sees the scene standing still.
        history = pictures(images).expand(-1, config.given_frames, -1, -1, -1)
        shape = self._spec.shape(config, (config.data.frames, *history.shape[2:4]))
        parts: list[NDArray[np.uint8]] = []
        for number, text in enumerate(texts):
            goal = pictures([each.goals[number] for each in prompts]) if config.flow.goal else None
            given = encoders.conditions(history, goal)
            if self._spec.replaces:
                given["latents"] = encoders.latents(history, goal)
            frames = self.clips(model, given, text, negative, self.noise(seeds, number, shape))
            parts.append(frames[:, history.shape[1] if parts else 0 :])
            history = torch.from_numpy(frames[:, -(config.sampling.overlap or config.given_frames) :])
            history = history.to(encoders.device)
        return np.concatenate(parts, axis=1)
