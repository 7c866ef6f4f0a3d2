"""The errors of reading and writing datasets."""

from kinoloom.runtime.errors import KinoloomError, UsageError


class DatasetError(UsageError, ValueError):
    """A dataset cannot be read or written. The message names the file, the cause and the remedy."""


class StorageError(KinoloomError):
    """Object storage did not answer, or refused. It says nothing about the dataset.

    It is no `DatasetError` and no `OSError`, so that nothing takes it for a damaged or missing episode.
    """
