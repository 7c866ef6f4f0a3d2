from collections.abc import Sequence
from typing import Self

from kinoloom.runtime.errors import KinoloomError, UsageError
from kinoloom.runtime.terminal import describe_os_error

TrainError = KinoloomError
"""What `load_config` and `load_policy` raise for a fault that is no bug: the base of all our errors."""

EXPECTED = (KinoloomError, OSError)
"""The errors that are no bug of ours, and get no traceback."""

_NAMED_RANKS = 8


class LostRankError(KinoloomError):
    """Another rank has ended. What ended it is the better message, where that is known."""

    def __str__(self) -> str:
        return "lost contact with another rank; see its machine's log, and run the command again to resume"


class HungRankError(KinoloomError):
    """A rank is still there, but has stopped working."""

    @classmethod
    def of(cls, ranks: Sequence[int], limit: str) -> Self:
        more = f" and {len(ranks) - _NAMED_RANKS} more" if len(ranks) > _NAMED_RANKS else ""
        named = f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:_NAMED_RANKS]))}{more}"
        return cls(
            f"{named if ranks else 'a rank'} did not answer within {limit}; "
            "see its machine and its log, and run the command again to resume"
        )


def as_train_error(error: Exception) -> KinoloomError:
    """One of the `EXPECTED` errors, with a message for people and an exit status."""
    if isinstance(error, KinoloomError):
        return error
    assert isinstance(error, OSError)
    message, status = describe_os_error(error)
    return UsageError(message) if status == UsageError.status else KinoloomError(message)


def cause_of(error: BaseException) -> str:
    """What went wrong, in one line, for a message that names the file itself."""
    return getattr(error, "strerror", None) or str(error).strip().partition("\n")[0] or type(error).__name__


def require_version(stored: object, version: int, newest: int) -> None:
    if version > newest:
        raise UsageError(f"{stored} has format version {version}; upgrade kinoloom-train to read it")
