"""The formats of other packages, from the entry point group `kinoloom.formats`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from kinoloom.runtime.plugins import Plugin, plugins

from ..errors import StorageError
from ..storage import is_remote


class OutsideFormat:
    """Claims no path if it cannot be loaded or its `detect` fails, and adds the cause to `faults`."""

    def __init__(self, plugin: Plugin, faults: dict[str, str]) -> None:
        self._plugin, self._faults = plugin, faults
        module = plugin.load()
        self.LOOKS_LIKE: str = getattr(module, "LOOKS_LIKE", f"a dataset of the format {plugin.name}")
        self._detect: Callable[[Path], bool] = module.detect
        self.read: Any = module.read

    def detect(self, path: Path) -> bool:
        try:
            return self._detect(path)
        except OSError:
            return False
        except StorageError:
            raise
        except Exception as error:
            if not is_remote(path):  # A format may know only local paths.
                self._faults[self._plugin.name] = self._plugin.fault(error)
            return False


def outside_formats(faults: dict[str, str]) -> list[OutsideFormat]:
    formats = []
    for plugin in plugins("kinoloom.formats"):
        try:
            formats.append(OutsideFormat(plugin, faults))
        except Exception as error:
            faults[plugin.name] = plugin.fault(error)
    return formats
