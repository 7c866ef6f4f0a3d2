"""What other packages add through entry points. One that is broken stops nothing that can do without it."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Plugin:
    """An entry point that another package declares."""

    group: str
    name: str
    point: Any

    def load(self) -> Any:
        return self.point.load()

    def fault(self, cause: Exception | str) -> str:
        """A message that says what is wrong with the plugin, and which package to repair."""
        if isinstance(cause, Exception):
            cause = f"fails ({type(cause).__name__}: {cause})"
        package = getattr(self.point, "dist", None)
        return (
            f"the entry point {self.name} = {self.point.value} in {self.group} {cause}; "
            f"repair or uninstall {package.name if package else 'the package that declares it'}"
        )


def plugins(group: str) -> list[Plugin]:
    """The entry points of a group, in order of name, so that every machine tries them alike.

    Scanning the installed packages is slow, so try what is built in first.
    """
    from importlib.metadata import entry_points

    points = sorted(entry_points(group=group), key=lambda point: point.name)
    return [Plugin(group, point.name, point) for point in points]
