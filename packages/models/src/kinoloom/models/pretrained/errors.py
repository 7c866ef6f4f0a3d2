from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

AGAIN = "download or export the model again"


class WeightsError(ValueError):
    """Weights that cannot be found, read or used. The message names the file, the cause and the remedy."""


@contextmanager
def using_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise WeightsError(
            f"published models need {error.name}; install kinoloom-models with its `pretrained` extra"
        ) from None


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name `path` in whatever a library raises for a file that is not what it expects."""
    try:
        yield
    except WeightsError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise WeightsError(f"{path} cannot be read ({cause}); {AGAIN}") from None


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def some(names: Collection[str]) -> str:
    return min(names) + (f" and {len(names) - 1} more" if len(names) > 1 else "")
