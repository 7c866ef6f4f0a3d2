from collections.abc import Collection


class DatasetError(ValueError):
    """A dataset cannot be read or written. The message names the file, the cause and the remedy."""


class StorageError(Exception):
    """Object storage did not answer, or refused. It says nothing about the dataset.

    It is no `DatasetError` and no `OSError`, so that nothing takes it for a damaged or missing episode.
    """


def suggest(name: str, known: Collection[str]) -> str:
    """The remedy for a name that is not among the `known` ones."""
    from difflib import get_close_matches  # Every command imports this module before it starts.

    by_case = {each.lower(): each for each in known}
    nearest = get_close_matches(name.lower(), by_case, n=1)
    return f"did you mean {by_case[nearest[0]]}?" if nearest else f"use one of: {', '.join(known)}"
