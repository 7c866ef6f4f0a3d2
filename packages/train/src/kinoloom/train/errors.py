from kinoloom.data_io import DatasetError, StorageError
from kinoloom.runtime.terminal import describe_os_error


class TrainError(Exception):
    """A failure while working, which the command reports in one message."""

    status = 1


class UsageError(TrainError):
    """Bad usage, config or input."""

    status = 2


class LostRankError(TrainError):
    """Another rank has ended. What ended it is the better message, where that is known."""

    def __str__(self) -> str:
        return "lost contact with another rank; see its machine's log, and run the command again to resume"


EXPECTED = (TrainError, DatasetError, StorageError, OSError)
"""The errors that are no bug of ours, and get no traceback."""


def as_train_error(error: Exception) -> TrainError:
    if isinstance(error, TrainError):
        return error
    if isinstance(error, StorageError):
        return TrainError(str(error))
    message, status = describe_os_error(error) if isinstance(error, OSError) else (str(error), 2)
    return UsageError(message) if status == UsageError.status else TrainError(message)


def cause_of(error: BaseException) -> str:
    """What went wrong, in one line, for a message that names the file itself."""
    return getattr(error, "strerror", None) or str(error).strip().partition("\n")[0] or type(error).__name__


def require_version(stored: object, version: int, newest: int) -> None:
    if version > newest:
        raise UsageError(f"{stored} has format version {version}; upgrade kinoloom-train to read it")
