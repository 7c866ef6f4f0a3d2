"""Samples videos: one clip for each sample of a batch, or a long one, window by window."""

from collections.abc import Sequence
from dataclasses import fields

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
        frames = np.zeros((config.data.frames, *config.data.size, 3), np.uint8)
        if image is not None:
            frames[:] = tiled([image], config.data.size)
        if goals:
            frames[-1] = tiled(goals, config.data.size)
        samples.append(
            {"number": 0, "frames": frames, "task": settings.instruction, "name": f"prompt-{name}"}
        )
    return samples


class Videos:
    """Samples videos from a model, with the run's sampler and encoders."""

    def __init__(self, config: WanI2VConfig, spec: ModelSpec, encoders: Encoders) -> None:
        self._config, self._spec, self._encoders = config, spec, encoders
        self._sampler, self._goal = sampler_for(config, spec), spec.replaces and config.flow.goal

    def noise(self, seeds: Sequence[int], window: int = 0) -> Tensor:
        generators = generators_for("sample", *([window] if window else []), positions=seeds)
        return draw_noise((self._spec.transformer.out_channels, *self._spec.shape(self._config)), generators)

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
        check_prompt(self._config, prompt)
        config, encoders = self._config, self._encoders
        prompts = [config.sampling.negative_text or "", *prompt.instructions]
        negative, *texts = encoders.embed(prompts).split(1)
        encoders.release()
        if prompt.image is None:
            return self.clips(model, {}, texts[0], negative, self.noise([prompt.seed])).squeeze(0)
        # A model with a longer history sees the scene standing still.
        history = self._fitted(prompt.image).expand(-1, config.given_frames, -1, -1, -1)
        parts: list[NDArray[np.uint8]] = []
        for number, text in enumerate(texts):
            goal = self._fitted(prompt.goals[number]) if prompt.goals else None
            given = encoders.conditions(history, goal)
            if self._spec.replaces:
                given["latents"] = encoders.latents(history, goal)
            frames = self.clips(model, given, text, negative, self.noise([prompt.seed], number))
            parts.append(frames[0, history.shape[1] if parts else 0 :])
            history = torch.from_numpy(frames[:, -(config.sampling.overlap or config.given_frames) :])
            history = history.to(encoders.device)
        return np.concatenate(parts)

    def _fitted(self, image: NDArray[np.uint8]) -> Tensor:
        """[1, 1, H, W, 3], cropped and resized as the clips of training were."""
        return torch.tensor(tiled([image], self._config.data.size))[None, None].to(self._encoders.device)
