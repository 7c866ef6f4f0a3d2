"""What can be trained. A recipe is named by its `Config` class, which builds it."""

import pkgutil
from importlib.metadata import entry_points
from typing import TYPE_CHECKING

from ..errors import UsageError

if TYPE_CHECKING:
    from ..config import Config

RECIPES = {
    "wan_i2v": "kinoloom.train.recipes.wan.config:WanI2VConfig",
    "wan_t2v": "kinoloom.train.recipes.wan.config:WanT2VConfig",
    "wan_toy": "kinoloom.train.recipes.wan.config:WanToyConfig",
    "wan_world": "kinoloom.train.recipes.acting.config:WanWorldConfig",
    "wan_policy": "kinoloom.train.recipes.acting.config:WanPolicyConfig",
    "pc_bfs": "kinoloom.train.recipes.maze.config:ProcedureCloningConfig",
}


def config_class(name: object, origin: str) -> "type[Config]":
    known = RECIPES
    if str(name) not in known:
        known = known | {entry.name: entry.value for entry in entry_points(group="kinoloom.recipes")}
    if str(name) not in known:
        fault = "no recipe is set" if name is None else f"there is no recipe {name!r}"
        raise UsageError(f"{origin}: {fault}; set recipe to one of: {', '.join(known)}")
    found: type[Config] = pkgutil.resolve_name(known[str(name)])
    return found
