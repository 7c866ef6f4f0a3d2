import argparse
import math
import os
from dataclasses import dataclass
from typing import Self

from kinoloom.runtime.errors import UsageError

_USUAL_GPU_GB = 80.0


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

    @staticmethod
    def add_options(parser: argparse.ArgumentParser) -> None:
        ranks = parser.add_mutually_exclusive_group()
        ranks.add_argument(
            "--gpus", type=int, metavar="N", help="on each machine (default: plan for this one)"
        )
        ranks.add_argument("--nproc", type=int, metavar="N", help="or the ranks to start on this machine")
        parser.add_argument("--nodes", type=int, default=1, metavar="N", help="machines (default: 1)")
        parser.add_argument(
            "--memory", type=float, metavar="GB", help=f"of a GPU (default with --gpus: {_USUAL_GPU_GB:g})"
        )
        parser.add_argument("--json", action="store_true", help="print one JSON object")

    @classmethod
    def parse(cls, arguments: argparse.Namespace) -> Self:
        for name in ("gpus", "nproc", "nodes", "memory"):
            if (value := getattr(arguments, name)) is not None and not 0 < value < math.inf:
                raise UsageError(f"--{name} {value:g}: give a number above 0")
        memory = arguments.memory and arguments.memory * 1e9
        if arguments.gpus:
            return cls(arguments.nodes, arguments.gpus, True, memory or _USUAL_GPU_GB * 1e9)
        import torch

        if torch.cuda.is_available():
            ranks = arguments.nproc or torch.cuda.device_count()
            return cls(
                arguments.nodes, ranks, True, memory or torch.cuda.get_device_properties(0).total_memory
            )
        ranks, installed = arguments.nproc or 1, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return cls(arguments.nodes, ranks, False, memory or installed / ranks)
