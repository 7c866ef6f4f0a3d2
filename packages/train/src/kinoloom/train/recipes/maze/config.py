from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from ...config import Config, Section
from ...config.limits import Count, Width

_Side = Annotated[int, Field(ge=4, le=1024)]
_MOST_CELLS = 10**8
"""Of all training mazes, or all those of a test, which are kept in memory."""


class SearchNetworkSettings(Section):
    widths: tuple[Width, ...] = Field(default=(32, 32, 32, 32), max_length=256)
    """The channels between the convolutions of the search network, and of the baseline."""


class Mazes(Section):
    size: _Side = 16
    """The side of the training mazes."""
    count: Count = 1000
    """The number of training mazes."""
    paths: int = Field(default=4, gt=0, le=1000)
    """The pairs of goal and start in each training maze."""


class Search(Section):
    max_bfs_steps: Count = 100
    """Passes of the network before the agent moves at random. It grows with the area of larger mazes."""
    keep_map: bool = True
    """Go on from the map of the last move, in place of an empty one."""
    tests: tuple[tuple[_Side, Count], ...] = Field(default=((16, 500),), min_length=1, max_length=64)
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

    @model_validator(mode="after")
    def _mazes_fit(self) -> Self:
        mazes = self.mazes
        cells = {
            "mazes.count, mazes.paths and mazes.size": mazes.count * mazes.paths * mazes.size**2,
            "the sides and counts of search.tests": max(count * side**2 for side, count in self.search.tests),
        }
        for keys, count in cells.items():
            if count > _MOST_CELLS:
                raise ValueError(f"{keys} make {count:,} cells, more than {_MOST_CELLS:,}; lower one of them")
        return self
