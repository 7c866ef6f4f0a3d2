"""What `torch.compile` needs to meet clips of many shapes."""

import torch

_MOST_GRAPHS = 64


def allow_many_shapes() -> None:
    """A size that changes becomes dynamic, but each size of 1, and evaluation, has a graph of its own.

    Past PyTorch's usual 8 for a function, it would run without compiling.
    """
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _MOST_GRAPHS)
