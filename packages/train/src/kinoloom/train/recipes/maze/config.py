from typing import Annotated, ClassVar, Self

from pydantic import Field, PositiveInt, model_validator

from ...config import Config, Section

_Side = Annotated[int, Field(ge=4, le=1024)]


class SearchNetworkSettings(Section):
    widths: tuple[PositiveInt, ...] = (32, 32, 32, 32)
    """The channels between the convolutions of the search network, and of the baseline."""


class Mazes(Section):
    size: _Side = 16
    """The side of the training mazes."""
    count: PositiveInt = 1000
    """The number of training mazes."""
    paths: PositiveInt = 4
    """The pairs of goal and start in each training maze."""


class Search(Section):
    max_bfs_steps: PositiveInt = 100
    """Passes of the network before the agent moves at random. It grows with the area of larger mazes."""
    keep_map: bool = True
    """Go on from the map of the last move, in place of an empty one."""
    tests: tuple[tuple[_Side, PositiveInt], ...] = Field(default=((16, 500),), min_length=1)
    """[side, count] of the unseen mazes to solve. The figures of all but the first end in their side."""


class ProcedureCloningConfig(Config):
    """A network learns breadth-first search on mazes, one step of the action map at a time."""

    recipe_class: ClassVar = "kinoloom.train.recipes.maze.recipe:ProcedureCloning"
    model_keys: ClassVar = ("recipe", "model", "mazes")

    model: SearchNetworkSettings = SearchNetworkSettings()
    mazes: Mazes = Mazes()
    search: Search = Search()

    @model_validator(mode="after")
    def _no_dataset(self) -> Self:
        if self.data.path or self.data.name or self.data.mix:
            raise ValueError("this recipe makes its own mazes and reads no dataset; set the keys of [mazes]")
        return self
