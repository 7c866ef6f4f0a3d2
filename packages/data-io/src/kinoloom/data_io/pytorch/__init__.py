"""PyTorch datasets. This is the only part of the package that imports torch."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "kinoloom.data_io.pytorch needs PyTorch; install kinoloom-data-io with its `torch` extra"
    ) from error

from .stream import ClipStream, WindowStream

__all__ = ["ClipStream", "WindowStream"]
