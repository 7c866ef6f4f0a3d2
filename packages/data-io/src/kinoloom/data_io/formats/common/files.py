"""The fingerprint of a part of a file, and the error for a JSON document of the wrong structure."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...errors import DatasetError
from ...storage.fingerprints import file_fingerprint
from ...storage.reading import RESTORE


def part_fingerprint(path: str | Path, part: str) -> str | None:
    """An `Episode.fingerprint` for pictures that are a `part` of one file. None if that cannot be found."""
    try:
        return f"{file_fingerprint(path)}:{part}"
    except OSError:
        return None


@contextmanager
def laid_out_as(origin: str, path: Path) -> Iterator[None]:
    """Turn a failure in walking a JSON document into an error. `origin` is such as "DROID publishes it"."""
    try:
        yield
    except DatasetError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise DatasetError(f"{path} is not as {origin} ({cause}); {RESTORE}") from None
