"""The errors that a command reports in one line. Any other is a bug, and keeps its traceback."""

from collections.abc import Collection


class KinoloomError(Exception):
    """A failure while working. Its message names the file, the cause and the remedy."""

    status = 1
    """The exit status of a command that ends with this error."""


class UsageError(KinoloomError):
    """A bad argument, setting or input."""

    status = 2


def suggest(name: str, known: Collection[str]) -> str:
    """The remedy for a name that is not among the `known` ones."""
    from difflib import get_close_matches  # Every command imports this module before it starts.

    by_case = {each.lower(): each for each in known}
    nearest = get_close_matches(name.lower(), by_case, n=1)
    return f"did you mean {by_case[nearest[0]]}?" if nearest else f"use one of: {', '.join(known)}"
