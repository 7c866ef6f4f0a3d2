import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from kinoloom.data_io.sampling import nearest_bucket

from ...config import Config
from ...policy.config import WindowConfig
from .sections import (
    Augment,
    Codec,
    Flow,
    LatentCache,
    LoraSettings,
    PretrainedSettings,
    Sampling,
    Text,
    TransformerSettings,
)

_SIZES = ("model.dim", "model.ffn_dim", "model.num_heads", "model.num_layers", "model.clip")
_ADDITIONS = ("model.prediction", "model.position_embedding", "model.first_frame_skip", "model.stem")
_STAND_INS = (
    "codec.channels",
    "codec.stride",
    "codec.clips",
    "codec.persistence",
    "text.width",
    "text.length",
)
_OF_GIVEN_FRAMES = (
    "model.clip",
    "model.first_frame",
    "flow.history",
    "flow.goal",
    "flow.noisy_history",
    "sampling.history_guidance",
    "sampling.overlap",
)

_LARGEST_PATCH = 16_384
"""The most numbers in a patch of the stand-in codec, whose fitting takes their square in memory."""

_SHIFTS = {None: 3.0, "wan2.2-t2v-a14b": 12.0}


def usual_shift(preset: str | None, size: tuple[int, int]) -> float:
    """The shift of the noise levels that Wan's own `generate.py` gives a model for pictures of that size."""
    if preset == "wan2.1-i2v-14b" and size[0] * size[1] <= 480 * 832:
        return 3.0
    return _SHIFTS.get(preset, 5.0)


class WanI2VConfig(Config):
    """From given frames and an instruction to video."""

    model_keys: ClassVar[tuple[str, ...]] = (
        "recipe",
        "pretrained.expert",
        "pretrained.encoders_only",
        "model",
        "lora",
        "codec",
        "text.width",
        "text.length",
        "flow.history",
        "flow.goal",
    )
    """The pretrained files are not among these keys: they are identified by content, and so may move."""

    recipe_class: ClassVar[str] = "kinoloom.train.recipes.wan.video:WanVideoRecipe"
    fill_function: ClassVar = "kinoloom.train.recipes.wan.filling:fill"
    takes_frames: ClassVar[bool] = True
    defaults: ClassVar[dict[str, Any]] = {}
    """Where a recipe's defaults differ from those of the sections."""

    cache: LatentCache = Field(default_factory=LatentCache)
    pretrained: PretrainedSettings = PretrainedSettings()
    model: TransformerSettings = TransformerSettings()
    lora: LoraSettings = LoraSettings()
    codec: Codec = Codec()
    augment: Augment = Augment()
    text: Text = Text()
    flow: Flow = Flow()
    sampling: Sampling = Sampling()

    @property
    def given_frames(self) -> int:
        """How many of a clip's first frames the model is given."""
        return 1 + (self.flow.history - 1) * self.codec.stride[0] if self.takes_frames else 0

    @property
    def frames_of_work(self) -> int:
        """The length of a plain clip that has as many tokens as a sample of this recipe."""
        return self.data.frames

    def size_for(self, picture: Sequence[int]) -> tuple[int, int]:
        """The size of a video that starts from a picture of that shape: the nearest that was trained on."""
        data = self.data
        alike = [(data.frames, *data.size), *(each for each in data.shapes if each[0] == data.frames)]
        return nearest_bucket(alike, (picture[0], picture[1]))[1:]

    def at_largest(self) -> Self:
        """These settings with the one bucket that has the most tokens."""
        step = self.codec.stride[0]
        frames, *size = max(self.data.shapes, key=lambda it: (1 + (it[0] - 1) // step) * it[1] * it[2])
        shape = {"frames": frames, "size": tuple(size), "buckets": None}
        return self.model_copy(update={"data": self.data.model_copy(update=shape)})

    @property
    def is_pretrained(self) -> bool:
        return self.pretrained.has_weights

    def check_size(self, stride: tuple[int, int, int]) -> None:
        """Raise `ValueError` for clips that a codec of this stride cannot take."""
        (step, rows, columns), frames, given = stride, self.data.frames, self.given_frames
        origin = "the VAE's stride" if self.pretrained.has_encoders else "codec.stride"
        for count, *size in dict.fromkeys([*self.data.shapes, (frames, *self.data.size)]):
            bucket = (count, *size) in (self.data.buckets or ()) and f"{[count, *size]} of data.buckets"
            if ((count - 1) % step or count <= max(given, 1)) and not (bucket and count == 1):
                least = max(given, 1) + step
                raise ValueError(
                    f"{bucket or f'data.frames = {count}'} does not fit {origin} and flow.history; "
                    f"use {least}, {least + step}, ..."
                )
            if size[0] % (2 * rows) or size[1] % (2 * columns):
                raise ValueError(
                    f"{bucket or f'data.size = {size}'} does not fit {origin}; "
                    f"use multiples of [{2 * rows}, {2 * columns}]"
                )
        if (overlap := self.sampling.overlap) and ((overlap - 1) % step or overlap >= frames):
            fits = ", ".join(str(count) for count in range(1, frames, step))
            raise ValueError(f"sampling.overlap = {overlap} does not fit {origin}; use one of: {fits}")

    def check_trained_as(self, trained: Self) -> None:
        sampling = self.sampling
        knows_no_text = trained.text.dropout or trained.is_pretrained or sampling.negative_text
        needs = {
            "history_guidance": ("flow.noisy_history", trained.flow.noisy_history),
            "text_guidance": ("text.dropout", knows_no_text),
        }
        for name, (key, is_learned) in needs.items():
            scale = getattr(sampling, name)
            is_its_own = trained.version == 1 and scale == getattr(trained.sampling, name)
            if scale and not is_learned and not is_its_own:
                raise ValueError(
                    f"sampling.{name} needs weights that are trained with {key} above 0; "
                    "set it to 0, or train with that"
                )

    @classmethod
    def _unused(cls, pretrained: PretrainedSettings, preset: object) -> dict[str, str]:
        """The keys that would have no effect, and why."""
        reasons: dict[str, str] = {}
        if not cls.takes_frames:
            reasons |= dict.fromkeys(_OF_GIVEN_FRAMES, "this recipe is given no frames")
        if preset or pretrained.has_weights:
            origin = "model.preset" if preset else "the pretrained model"
            reasons |= dict.fromkeys(_SIZES, f"{origin} gives it")
        if pretrained.has_weights:
            reasons |= dict.fromkeys(_ADDITIONS, "the pretrained model was trained without it")
        if pretrained.has_encoders:
            reasons |= dict.fromkeys(_STAND_INS, "the pretrained model has its own encoders")
        return reasons

    @model_validator(mode="before")
    @classmethod
    def _with_defaults(cls, tree: dict[str, Any]) -> dict[str, Any]:
        pretrained = PretrainedSettings.model_construct(**dict(tree.get("pretrained", {})))
        unused = cls._unused(pretrained, dict(tree.get("model", {})).get("preset"))
        for key, value in cls.defaults.items():
            if key not in unused:
                section, name = key.split(".")
                tree = tree | {section: {name: value} | dict(tree.get(section, {}))}
        return tree

    @model_validator(mode="after")
    def _with_derived_defaults(self) -> Self:
        """Spell out the defaults that can be known without the pretrained files, so a run stores them."""
        derived: dict[tuple[str, str], float] = {}
        if self.model.preset or not self.pretrained.has_weights:
            shift = usual_shift(self.model.preset, self.data.size)
            derived = {("flow", "shift"): shift, ("sampling", "shift"): shift}
        if self.pretrained.has_encoders and not isinstance(self, WindowConfig):
            derived["data", "start_every"] = max(self.data.frames // 6, 1)
        for (name, key), value in derived.items():
            if getattr(section := getattr(self, name), key) is None:
                object.__setattr__(self, name, section.model_copy(update={key: value}))
        return self

    @model_serializer(mode="wrap")
    def _without_unused(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        tree: dict[str, Any] = serialize(self)
        for key in self._unused(self.pretrained, self.model.preset):
            section, name = key.split(".")
            tree.get(section, {}).pop(name, None)
        return {section: values for section, values in tree.items() if values != {}}

    @model_validator(mode="after")
    def _all_has_effect(self) -> Self:
        pretrained = self.pretrained
        for key, reason in self._unused(pretrained, self.model.preset).items():
            section, name = key.split(".")
            if name in getattr(self, section).model_fields_set:
                raise ValueError(f"{key} has no effect, as {reason}; remove it, or --set {key}=none")
        if pretrained.encoders_only and not pretrained.has_encoders:
            raise ValueError("pretrained.encoders_only needs pretrained.path or pretrained.hub; set one")
        if self.train.fp8 and self.lora.rank:
            raise ValueError("train.fp8 is for layers that are trained whole; remove it, or lora.rank")
        needs_weights = {
            "pretrained.transformer": pretrained.transformer,
            "pretrained.expert": pretrained.expert,
            "lora.rank": self.lora.rank,
        }
        for key, value in needs_weights.items():
            if value and not pretrained.has_weights:
                raise ValueError(
                    f"{key} needs a pretrained model; set pretrained.path or pretrained.hub, "
                    "and not pretrained.encoders_only"
                )
        self.check_trained_as(self)
        return self

    @model_validator(mode="after")
    def _sizes_fit(self) -> Self:
        model, (_, rows, columns) = self.model, self.codec.stride
        if model.dim % (2 * model.num_heads) or model.dim < 6 * model.num_heads:
            raise ValueError(
                f"model.dim = {model.dim} does not split into model.num_heads = {model.num_heads} heads "
                "of an even size of at least 6; change one of the two"
            )
        if 3 * math.prod(self.codec.stride) > _LARGEST_PATCH:
            raise ValueError(
                f"codec.stride = {list(self.codec.stride)} makes patches of more than {_LARGEST_PATCH:,} "
                "numbers; use a finer one"
            )
        self.check_size(self.codec.stride)  # The default is the finest stride of any published VAE.
        if self.codec.channels > 3 * rows * columns:
            raise ValueError(
                f"codec.channels = {self.codec.channels} is too many; use at most {3 * rows * columns}"
            )
        return self


class WanT2VConfig(WanI2VConfig):
    """From an instruction alone to video."""

    takes_frames: ClassVar = False


class WanToyConfig(WanI2VConfig):
    """The Large Video Planner in miniature: every part of its model and objective, in 2.9 M parameters."""

    defaults: ClassVar = {
        "model.ffn_dim": 128,
        "model.num_layers": 2,
        "model.clip": True,
        "model.first_frame": "replace_padded",
        "text.width": 4096,
        "text.dropout": 0.1,
        "flow.forcing": "rand_history",
        "flow.noisy_history": 0.5,
    }


class WanWithActionsConfig(WanI2VConfig, WindowConfig):
    """What the world model and the policy share."""

    model_keys: ClassVar = (*WanI2VConfig.model_keys, "actions", "data.frames", "data.size", "data.fps")
    parameters_of_version_1: ClassVar = {
        "cue": "conditioning",
        "places": "position_embedding",
        "action_places": "action_position_embedding",
        "here": "action_at_position",
    }

    @property
    def takes_history(self) -> bool:
        """Whether the recipe may be given more than one frame, and trains from the latent cache."""
        return False

    @model_validator(mode="after")
    def _starts_from_the_past(self) -> Self:
        if self.flow.goal or self.pretrained.expert or self.flow.noise_range:
            raise ValueError(
                "this recipe is given no goal and learns all noise levels; "
                "remove flow.goal, flow.noise_range and pretrained.expert"
            )
        if self.flow.history > 1 and not self.takes_history:
            raise ValueError("this recipe starts from one frame; remove flow.history")
        if self.cache.latents and not self.takes_history:
            raise ValueError("this recipe encodes as it trains; remove cache.latents")
        return self


class WanWorldConfig(WanWithActionsConfig):
    """From a frame and a sequence of actions to the video that follows."""

    recipe_class: ClassVar = "kinoloom.train.recipes.wan.world:WanWorldRecipe"
