from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..errors import TrainError


@contextmanager
def explaining_pytorch() -> Iterator[None]:
    """Turns the failures that a setting mends into messages."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        cause = ". ".join(str(error).split(". ")[:3]).rstrip(".")
        raise TrainError(
            f"{cause}; see that nothing else uses the GPU, and ask `train plan` which settings fit"
        ) from None
    except RuntimeError as error:
        # A kill while compiling can leave a cut file in PyTorch's cache, on which every resume would fail.
        from torch._dynamo.exc import ShortenTraceback
        from torch._inductor.runtime.cache_dir_utils import cache_dir

        if not isinstance(error, ShortenTraceback):
            raise
        cause = str(error).strip().partition("\n\n")[0].replace("\n", " ")
        raise TrainError(
            f"torch.compile failed ({cause}); delete its cache, {cache_dir()}, or set train.compile = false"
        ) from None
