import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from kinoloom.runtime.errors import UsageError

from ..checkpoint.metadata import changed_settings
from ..checkpoint.run_folder import RunFolder
from ..config import Config, load_config
from .config import PolicyConfig

if TYPE_CHECKING:
    from .policy import Policy

_OF_THE_ROBOT = re.compile(r"data\.(mix\.[^.]+\.)?(camera|state|action|crop|crop_scale|source_fps)")
"""What a policy takes from its assets, whatever its config says."""


def load_policy(
    path: str | os.PathLike[str], overrides: Sequence[str] = (), *, device: str | None = None
) -> "Policy":
    """The policy of an export, a run folder or one of its checkpoints. It needs no dataset.

    `overrides` are as with `--set`, such as "sampling.steps=4" or "inputs.robot=NAME". The `device` is by
    default the first GPU, or else the CPU.
    """
    folder = Path(path).expanduser()
    if not (folder / "config.toml").is_file():
        raise UsageError(
            f"{folder} has no config.toml; give a run folder, or what `train export` wrote of one"
        )
    config = load_config(folder / "config.toml", overrides)
    if not isinstance(config, PolicyConfig):
        raise UsageError(
            f"{folder} was trained with the recipe {config.recipe}, which is no policy; give a policy's run"
        )

    import torch

    from ..checkpoint.stored import StoredModel
    from ..checkpoint.weights import FrozenDigest, fill_checkpointed, materialize
    from ..distributed.precision import cast_for_inference
    from ..distributed.world import local_device
    from .recipe import PolicyRecipe

    is_run = (folder / "checkpoints").is_dir()
    stored = StoredModel.at(RunFolder(folder).trained(config, verify=False).path if is_run else folder)
    assets = stored.assets()
    if overrides:
        _require_as_trained(config, stored.config(), folder)
    recipe, target = config.build(), torch.device(device) if device else local_device()
    assert isinstance(recipe, PolicyRecipe)
    recipe.load_assets(assets, target)
    with torch.random.fork_rng(devices=()):
        model = recipe.build_model(assets, target)
    frozen = FrozenDigest(model)
    cast_for_inference(recipe, model, config, target)
    materialize(model, target, frozen.watch(recipe.initial_weights), restoring=True)
    frozen.require_same(assets, folder)
    fill_checkpointed(model, stored.weights(ema=config.ema.decay > 0), folder)
    recipe.load_encoders()
    return recipe.policy(model.eval(), config.inputs.robot)


def _require_as_trained(config: Config, trained: Config, folder: Path) -> None:
    fixed = [*config.model_keys, *filter(_OF_THE_ROBOT.fullmatch, config.flat())]
    if changes := changed_settings(trained, config, fixed):
        raise UsageError(
            f"the policy {folder} was trained with other settings: {', '.join(changes.values())}; "
            "leave them as they were, and describe another robot's observations in [inputs]"
        )
    config.require_trained_as(trained)
