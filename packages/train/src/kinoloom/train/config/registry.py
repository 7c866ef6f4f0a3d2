"""What can be trained. A recipe is named by its `Config` class, which builds it."""

import pkgutil

from kinoloom.runtime.errors import UsageError
from kinoloom.runtime.plugins import plugins

from .schema import Config

RECIPES = {
    "wan_i2v": "kinoloom.train.recipes.wan.config:WanI2VConfig",
    "wan_t2v": "kinoloom.train.recipes.wan.config:WanT2VConfig",
    "wan_toy": "kinoloom.train.recipes.wan.config:WanToyConfig",
    "wan_world": "kinoloom.train.recipes.wan.config:WanWorldConfig",
    "wan_policy": "kinoloom.train.recipes.wan.policy_config:WanPolicyConfig",
    "visuomotor": "kinoloom.train.recipes.visuomotor.config:VisuomotorConfig",
    "pc_bfs": "kinoloom.train.recipes.maze.config:ProcedureCloningConfig",
}


def config_class(name: object, origin: str) -> type[Config]:
    if str(name) in RECIPES:
        found: type[Config] = pkgutil.resolve_name(RECIPES[str(name)])
        return found
    outside = {plugin.name: plugin for plugin in plugins("kinoloom.recipes")}
    if (plugin := outside.get(str(name))) is None:
        fault = "no recipe is set" if name is None else f"there is no recipe {name!r}"
        remedy = "" if name is None else "install the package that adds it, or "
        raise UsageError(f"{origin}: {fault}; {remedy}set recipe to one of: {', '.join(RECIPES | outside)}")
    try:
        found = plugin.load()
    except Exception as error:
        raise UsageError(f"{origin}: {plugin.fault(error)}") from error
    if not (isinstance(found, type) and issubclass(found, Config)):
        raise UsageError(f"{origin}: {plugin.fault('is no subclass of kinoloom.train.config.Config')}")
    return found
