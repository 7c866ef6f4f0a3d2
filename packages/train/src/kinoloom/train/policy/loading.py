import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from kinoloom.runtime.errors import UsageError

from ..checkpoint.metadata import Saved
from ..checkpoint.run_folder import RunFolder
from ..config import load_config
from .config import WanPolicyConfig

if TYPE_CHECKING:
    from .policy import Policy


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
    if not isinstance(config, WanPolicyConfig):
        raise UsageError(f"{folder} was trained with the recipe {config.recipe}; a policy needs wan_policy")

    import torch

    from ..checkpoint.tensors import read_weights
    from ..checkpoint.weights import FrozenDigest, checkpointed, materialize
    from ..distributed.precision import make_compact
    from ..distributed.world import local_device
    from ..recipes.wan.policy import PolicyRecipe
    from . import export as bundle
    from .policy import Policy

    if (folder / "checkpoints").is_dir() or (folder / "checkpoint.json").exists():
        saved = RunFolder(folder).trained(config) if (folder / "checkpoints").is_dir() else Saved.read(folder)
        assets, weights = saved.assets(), dict(read_weights(saved, ema=config.ema.decay > 0))
    else:
        assets, weights = bundle.read(folder)
    recipe, place = PolicyRecipe(config), torch.device(device) if device else local_device()
    with torch.random.fork_rng(devices=()):
        model = recipe.build_model(assets, place)
    frozen = FrozenDigest(model)
    make_compact(recipe, model, config, place)
    materialize(model, place, frozen.watch(recipe.initial_weights), restoring=True)
    frozen.require_same(assets, folder)
    if {k: v.shape for k, v in weights.items()} != {k: v.shape for k, v in checkpointed(model).items()}:
        raise UsageError(
            f"the weights in {folder} do not fit its settings; restore those that it was trained with"
        )
    model.load_state_dict(weights, strict=False)
    recipe.wan.encoders.load()  # Otherwise the robot would wait for them at its first step.
    return Policy(recipe, model.eval(), config.inputs.robot)
