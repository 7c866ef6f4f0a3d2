"""What a run's model is, from its config and its pretrained files. It travels with every checkpoint."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace

from kinoloom.models import PRESETS, PatchImageEncoder, WanConfig
from kinoloom.runtime.errors import UsageError

from ...assets import Assets
from ...errors import require_version
from .config import WanI2VConfig, usual_shift
from .pretrained_source import PretrainedSource

_ASSET, _VERSION = "wan.json", 2
_RATE_ASSET = "video.json"
_UMT5_TOKENS = 512


@dataclass(frozen=True)
class ModelSpec:
    transformer: WanConfig
    stride: tuple[int, int, int]
    text_length: int
    first_frame: str | None
    """How frames are given; None for text to video."""
    noise_range: tuple[float, float] = (0.0, 1.0)
    """The noise levels that the pretrained transformer is for."""
    digests: dict[str, str] = field(default_factory=dict)
    """The digests of the pretrained parts that checkpoints do not hold."""
    shift: float = 3.0
    """The shift of the pretrained transformer's noise levels, for a config that names none."""

    @property
    def replaces(self) -> bool:
        """Whether given frames stand clean among the noisy latents."""
        return self.first_frame in ("replace", "replace_padded")

    def shape(self, config: WanI2VConfig, clip: Sequence[int] | None = None) -> tuple[int, int, int]:
        """The latent frames, height and width of a `clip` of that shape, by default the config's.

        A goal among them is one more frame, at the end. A picture has none.
        """
        count, height, width = clip or (config.data.frames, *config.data.size)
        goal = self.replaces and config.flow.goal and count > 1
        return 1 + (count - 1) // self.stride[0] + goal, height // self.stride[1], width // self.stride[2]

    def assets(self) -> Assets:
        return {_ASSET: json.dumps({"version": _VERSION} | asdict(self)).encode()}


def stored_spec(config: WanI2VConfig, assets: Assets) -> ModelSpec:
    if _ASSET not in assets:  # The earliest checkpoints have none, and no pretrained model.
        return planned_spec(config)
    stored = json.loads(assets[_ASSET], object_hook=lambda table: {k: _frozen(v) for k, v in table.items()})
    require_version(f"the {_ASSET} of {config.run.dir}", stored.pop("version"), _VERSION)
    return _checked(config, ModelSpec(**stored | {"transformer": WanConfig(**stored["transformer"])}))


def rate_asset(fps: float) -> Assets:
    return {_RATE_ASSET: json.dumps({"fps": fps}).encode()}


def stored_rate(assets: Assets) -> float:
    return float(json.loads(assets[_RATE_ASSET])["fps"])


def planned_spec(config: WanI2VConfig) -> ModelSpec:
    """The spec without any download. It reads the headers of a pretrained model that has no preset."""
    if not config.pretrained.has_encoders:
        sizes = replace(_own_sizes(config), out_channels=config.codec.channels, text_dim=config.text.width)
        return _fresh(config, sizes, config.codec.stride, config.text.length)
    if config.model.preset is None:
        if config.pretrained.path is None:
            raise UsageError(f"the sizes of {config.pretrained.hub} are not known yet; set model.preset")
        return pretrained_spec(config, PretrainedSource(config))
    sizes = WanConfig.preset(config.model.preset)
    return _fresh(config, sizes, (4, 16, 16) if sizes.out_channels == 48 else (4, 8, 8), _UMT5_TOKENS)


def new_spec(config: WanI2VConfig, source: PretrainedSource) -> ModelSpec:
    if not config.pretrained.has_encoders:
        return planned_spec(config)
    source.require_sound()
    spec = pretrained_spec(config, source)
    parts = ["vae", "text"]
    if spec.transformer.image_dim:
        parts.append("image")
    if config.lora.rank:
        parts.append("transformer")
    return replace(spec, digests={part: source.digest(part) for part in parts})


def pretrained_spec(config: WanI2VConfig, source: PretrainedSource) -> ModelSpec:
    settings = config.pretrained
    sizes = source.weights.config if settings.has_weights else _own_sizes(config)
    model, fields = source.model, {"vae": "out_channels", "text": "text_dim"}
    fields |= {"image": "image_dim"} if sizes.image_dim else {}
    if not settings.has_weights:
        widths = {name: model.width(encoder) for encoder, name in fields.items()}
        return _fresh(config, WanConfig(**asdict(sizes) | widths), model.stride(), _UMT5_TOKENS)
    spec = _fine_tuned(config, source)
    for encoder, name in fields.items():
        if model.width(encoder) != getattr(sizes, name):
            raise UsageError(
                f"{source.weights.path} has {name} = {getattr(sizes, name)}, but the encoder in "
                f"{model.folder} gives {model.width(encoder)}; name the model that it came from"
            )
    return spec


def _own_sizes(config: WanI2VConfig) -> WanConfig:
    model = config.model
    if model.preset:
        return WanConfig.preset(model.preset)
    image_dim = PatchImageEncoder.width if model.clip else None
    return WanConfig(model.dim, model.ffn_dim, model.num_heads, model.num_layers, image_dim=image_dim)


def _fresh(
    config: WanI2VConfig, sizes: WanConfig, stride: tuple[int, int, int], text_length: int
) -> ModelSpec:
    """A model whose input follows the way that it is given frames."""
    preset = config.model.preset and WanConfig.preset(config.model.preset)
    usual = "concat" if preset and preset.in_channels > preset.out_channels else "replace"
    way = (config.model.first_frame or usual) if config.takes_frames else None
    side = stride[0] + sizes.out_channels if way in ("concat", "replace_padded") else 0
    model, (height, width), patch = config.model, config.data.size, sizes.patch_size
    grid = height // stride[1] // patch[0], width // stride[2] // patch[1]
    sizes = replace(
        sizes,
        in_channels=sizes.out_channels + side,
        prediction=model.prediction,
        position_grid=grid if model.position_embedding else None,
        first_frame_skip=model.first_frame_skip,
        stem=model.stem,
    )
    return _checked(config, ModelSpec(sizes, stride, text_length, way))


def _fine_tuned(config: WanI2VConfig, source: PretrainedSource) -> ModelSpec:
    weights, stride, preset = source.weights, source.model.stride(), config.model.preset
    sizes, way = weights.config, config.model.first_frame or weights.first_frame
    if preset and sizes != WanConfig.preset(preset):
        raise UsageError(
            f"{weights.path} does not have the sizes of model.preset = {preset}; "
            "change the preset, or --set model.preset=none"
        )
    side = sizes.in_channels - sizes.out_channels
    if side not in (0, stride[0] + sizes.out_channels):
        raise UsageError(
            f"{weights.path} takes {sizes.in_channels} channels, which is a kind of control that no recipe "
            "gives; use plain text-to-video or image-to-video weights"
        )
    if not config.takes_frames:
        if side or sizes.image_dim:
            raise UsageError(f'{weights.path} is an image-to-video model; set recipe = "wan_i2v"')
        way = None
    elif side and way is None and config.pretrained.transformer:
        raise UsageError(
            f"{weights.path} does not say how it is given its first frame; set model.first_frame to "
            '"concat" for Wan\'s own weights, or "replace_padded" for the Large Video Planner\'s'
        )
    elif not way:
        way = "concat" if side else "replace"
    elif (way == "replace") == bool(side):
        fits = '"concat" or "replace_padded"' if side else '"replace"'
        raise UsageError(
            f"{weights.path} takes {sizes.in_channels} channels; set model.first_frame to {fits}"
        )
    levels = 0.0, 1.0
    if config.pretrained.expert:
        boundary = source.model.boundary(image_to_video=bool(side))
        levels = (boundary, 1.0) if config.pretrained.expert == "high" else (0.0, boundary)
    return _checked(config, ModelSpec(sizes, stride, _UMT5_TOKENS, way, levels, shift=_shift(config, source)))


def _shift(config: WanI2VConfig, source: PretrainedSource) -> float:
    """The shift of the published model of these sizes, or else that of the folder's own scheduler."""
    sizes, has_experts = source.weights.config, source.model.has_experts
    alike = (name for name, each in PRESETS.items() if each == sizes and name.endswith("a14b") == has_experts)
    if preset := next(alike, None):
        return usual_shift(preset, config.data.size)
    return source.model.shift() or usual_shift(None, config.data.size)


def require_size(config: WanI2VConfig, stride: tuple[int, int, int]) -> None:
    try:
        config.check_size(stride)
    except ValueError as error:
        raise UsageError(str(error)) from None


def _checked(config: WanI2VConfig, spec: ModelSpec) -> ModelSpec:
    require_size(config, spec.stride)
    if spec.transformer.image_dim and not config.takes_frames:
        raise UsageError(f'model.preset = {config.model.preset} needs an image; set recipe = "wan_i2v"')
    replaced = {
        "flow.noisy_history": config.flow.noisy_history,
        "sampling.history_guidance": config.sampling.history_guidance,
    }
    for key, value in replaced.items():
        if value and not spec.replaces:
            raise UsageError(
                f'{key} works on given frames among the latents, and with model.first_frame = "concat" '
                'there are none; set it to 0, or use "replace_padded"'
            )
    return spec


def _frozen(value: object) -> object:
    return tuple(value) if isinstance(value, list) else value
