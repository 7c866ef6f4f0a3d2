"""The datasets that a run makes for itself: the tabletop's episodes, or a benchmark's demonstrations."""

from collections.abc import Callable
from pathlib import Path

from kinoloom.data_io import environments, tabletop
from kinoloom.runtime.errors import UsageError
from kinoloom.runtime.files import locked, remove, require_writable

from ..config import Config


def generated_dataset(config: Config) -> Path:
    """The path in `cache.dir` of the episodes that the settings describe, which are made if it is absent."""
    shown, table = config.data.demonstrations, config.data.tabletop
    if benchmark := shown.benchmark:
        version, jolts = environments.DEMONSTRATIONS_VERSION, shown.jolts
        return _made_once(
            config.cache.dir / f"{benchmark}-v{version}-{shown.episodes}x{shown.size}-{shown.seed}-{jolts:g}",
            lambda path: environments.record_demonstrations(
                path, benchmark, shown.episodes, shown.size, shown.seed, jolts=jolts, show_progress=True
            ),
        )
    kind = "tabletop" if table.task == "reach" else f"tabletop-{table.task}"
    name = f"{kind}-v{tabletop.VERSION}-{table.episodes}x{table.size}-{table.seed}-{table.quality}"
    return _made_once(
        config.cache.dir / name,
        lambda path: tabletop.generate(path, **table.model_dump(), show_progress=True),
    )


def _made_once(path: Path, make: Callable[[Path], object]) -> Path:
    """One process makes the dataset, whole or not at all, while the others that share the folder wait."""
    if not path.exists():
        try:
            require_writable(path)
        except OSError as error:
            raise UsageError(
                f"{path.parent} cannot keep the episodes ({error.strerror}); set another cache.dir"
            ) from None
        with locked(path.with_name(f".{path.name}.lock")):
            if not path.exists():
                for leftover in path.parent.glob(f".{path.name}.partial-*"):
                    remove(leftover)
                make(path)
    return path
