import argparse
import os
from dataclasses import dataclass
from typing import Self

from kinoloom.runtime.errors import UsageError

USUAL_GPU_GB = 80.0
_LIMITS = {"gpus": 1024, "nproc": 1024, "nodes": 16_384, "memory": 10**6}


def installed_memory() -> int:
    """The bytes of this machine's main memory."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@dataclass(frozen=True)
class Cluster:
    nodes: int
    per_node: int
    gpus: bool
    memory: float
    """The bytes that one rank may use."""

    @property
    def ranks(self) -> int:
        return self.nodes * self.per_node

    @classmethod
    def parse(cls, arguments: argparse.Namespace) -> Self:
        for name, most in _LIMITS.items():
            if (value := getattr(arguments, name)) is not None and not 0 < value <= most:
                raise UsageError(f"--{name} {value!s:.20}: give a number above 0, and at most {most:,}")
        memory = arguments.memory and arguments.memory * 1e9
        if arguments.gpus:
            return cls(arguments.nodes, arguments.gpus, True, memory or USUAL_GPU_GB * 1e9)
        import torch

        if torch.cuda.is_available():
            ranks = arguments.nproc or torch.cuda.device_count()
            return cls(
                arguments.nodes, ranks, True, memory or torch.cuda.get_device_properties(0).total_memory
            )
        ranks = arguments.nproc or 1
        return cls(arguments.nodes, ranks, False, memory or installed_memory() / ranks)
