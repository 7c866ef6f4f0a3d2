class DatasetError(ValueError):
    """A dataset cannot be read or written. The message names the file, the cause and the remedy."""
