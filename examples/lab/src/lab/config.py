from typing import TYPE_CHECKING, ClassVar

from pydantic import PositiveInt

from kinoloom.train.config import Config, Section

if TYPE_CHECKING:
    from kinoloom.train.recipes.base import Recipe


class Network(Section):
    width: PositiveInt = 128


class CloningConfig(Config):
    model_keys: ClassVar = ("recipe", "network", "data.size")  # A resume refuses a change in these.

    network: Network = Network()

    def build(self) -> "Recipe":
        from .recipe import Cloning  # Only now comes torch, so a mistake in a config is reported at once.

        return Cloning(self)
