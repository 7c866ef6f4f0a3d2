import json
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from kinoloom.models import HashedTextEncoder, draw_noise, to_device
from kinoloom.models.augment import draw_shifts, shifted
from kinoloom.models.pretrained import Backbone
from kinoloom.models.visuomotor import ConvEncoder, Visuomotor, best_chunk, winner_takes_all

from ...assets import Assets
from ...errors import require_version
from ...policy.recipe import PolicyRecipe, WindowLayout
from ..base import Batch, ParameterGroup
from ..footprint import Footprint
from ..pretrained import as_usage_errors
from .config import VisuomotorConfig
from .footprint import footprint

_ASSET, _VERSION = "encoder.json", 1
_TEXT = HashedTextEncoder(width=64, length=256)


class VisuomotorRecipe(PolicyRecipe):
    """Keypoints from each camera, and an MLP that proposes several chunks of actions."""

    config: VisuomotorConfig

    def __init__(self, config: VisuomotorConfig) -> None:
        super().__init__(config)
        self.layout = WindowLayout(frames=config.history.frames, state=config.history.state)

    def footprint(self) -> Footprint:
        """The layers that grow with the robot's state and actions are small, and count as for one number."""
        config = self.config
        named = (member.camera for member in config.data.members().values())
        cameras = max(len(each) if isinstance(each, tuple) and each else 1 for each in named)
        model = self._network(self._encoder_asset(), cameras, state_size=1, action_size=1, robots=1)
        return footprint(config, model, _TEXT.width)

    def prepare(self) -> Assets:
        return super().prepare() | self._encoder_asset()

    def build_model(self, assets: Assets, device: torch.device) -> nn.Module:
        sizes = self.embodiments
        model = self._network(assets, sizes.cameras, sizes.state_size, sizes.action_size, len(sizes.named))
        self._coordinates = model.coordinates
        return model

    def blocks(self, model: nn.Module) -> Iterable[nn.Module]:
        assert isinstance(model, Visuomotor)
        small = [each for each in model.encoder if isinstance(each, ConvEncoder)]
        return [*(block for each in small for block in each.blocks), *model.head]

    def initial_weights(self, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
        for prefix, each in model.named_modules():
            if isinstance(each, Backbone) and (name := self.config.encoder.pretrained):
                with as_usage_errors():
                    weights = each.published_weights(str(name))
                yield from ((f"{prefix}.{key}", whole) for key, whole in weights.items())

    def parameter_groups(self, model: nn.Module) -> Iterable[ParameterGroup]:
        scale = self.config.fine_tuning.encoder_lr / self.config.optim.lr
        pretrained = (each for each in model.modules() if isinstance(each, Backbone))
        return [ParameterGroup(list(each.parameters()), lr_scale=scale) for each in pretrained]

    def augmentations(self) -> dict[str, float]:
        names = ("shift", "state_noise", "state_blur")
        return {f"augment.{name}": getattr(self.config.augment, name) for name in names}

    def loss(self, model: nn.Module, batch: Batch, generators: Sequence[torch.Generator]) -> Tensor:
        augment, frames, (rows, size) = self.config.augment, batch["frames"], batch["state"].shape[1:]
        counts = [self._coordinates, (1 + rows) * size]
        offsets, of_state = draw_noise((augment.draws, sum(counts)), generators).split(counts, 2)
        offsets = augment.keypoint_noise * offsets
        if augment.shift and self._coordinates:
            shifts = draw_shifts(self.config.data.size, augment.shift, generators)
            frames = shifted(frames.flatten(1, 2), shifts).view_as(frames)
            # The keypoints are moved back, so only those that follow a thing in the picture are of any use.
            back = 2 * shifts / torch.tensor(self.config.data.size)
            offsets += back.repeat(1, self._coordinates // 2)[:, None]
        state, actions = self.with_state_noise(batch, to_device(of_state, self.device), augment.state_noise)
        if augment.state_blur:
            blur = draw_noise((augment.draws, 1, size), generators)
            state = state + augment.state_blur * to_device(blur, self.device)
        proposals, scores = model(
            frames, state, self._text(batch), batch["embodiment"], to_device(offsets, self.device)
        )
        return winner_takes_all(proposals, scores, actions, batch["action_mask"])

    def predict(self, model: nn.Module, batch: Batch, generators: Sequence[torch.Generator]) -> Tensor:
        state = batch["state"][:, None]
        proposals, scores = model(batch["frames"], state, self._text(batch), batch["embodiment"])
        return best_chunk(proposals[:, 0], scores[:, 0])

    def _network(
        self, assets: Assets, cameras: int, state_size: int, action_size: int, robots: int
    ) -> Visuomotor:
        config = self.config
        return Visuomotor(
            [self._encoder(assets) for _ in range(cameras if config.encoder.keypoints else 0)],
            frames=len(config.history.frames),
            keypoints=config.encoder.keypoints,
            state=(len(config.history.state), state_size),
            chunk=(config.actions.chunk, action_size),
            text_width=_TEXT.width,
            embodiments=robots,
            **config.head.model_dump(),
        )

    @as_usage_errors()
    def _encoder_asset(self) -> Assets:
        """A pretrained encoder's settings are stored, so that the policy loads without its source."""
        if not (name := self.config.encoder.pretrained):
            return {}
        return {_ASSET: json.dumps({"version": _VERSION} | Backbone.describe(str(name))).encode()}

    @as_usage_errors()
    def _encoder(self, assets: Assets) -> nn.Module:
        if not self.config.encoder.pretrained:
            return ConvEncoder(**self.config.encoder.model_dump(include={"width", "dilations", "stride"}))
        settings = json.loads(assets[_ASSET])
        require_version(_ASSET, settings["version"], _VERSION)
        return Backbone(settings)

    def _text(self, batch: Batch) -> Tensor:
        """The words of each instruction, with no more padding than the longest needs."""
        numbers = {task: number for number, task in enumerate(dict.fromkeys(batch["task"]))}
        words = _TEXT.encode(list(numbers))
        words = words[:, : int(words[:, :, 0].count_nonzero(1).max())]
        return to_device(words[[numbers[task] for task in batch["task"]]], self.device)
