"""How the launchers of several machines find each other."""

import argparse
from contextlib import suppress
from dataclasses import dataclass
from typing import Self
from urllib.parse import urlsplit

from kinoloom.runtime.errors import UsageError

from ..errors import TrainError, cause_of

_PORT = 29500
_JOIN_S = 900


@dataclass(frozen=True)
class Nodes:
    count: int = 1
    rank: int = 0
    host: str = "127.0.0.1"
    port: int = 0

    @staticmethod
    def add_options(parser: argparse.ArgumentParser) -> None:
        group = parser.add_argument_group("several machines, each running this command")
        group.add_argument("--nodes", type=int, default=1, metavar="N", help="how many (default: 1)")
        group.add_argument("--node-rank", type=int, metavar="I", help="this one's number, from 0")
        group.add_argument("--master", metavar="HOST[:PORT]", help=f"node 0 (default port: {_PORT})")

    @classmethod
    def parse(cls, arguments: argparse.Namespace) -> Self:
        count, rank, master = arguments.nodes, arguments.node_rank, arguments.master
        if count < 1:
            raise UsageError(f"--nodes {count}: give the number of machines, at least 1")
        if not 0 <= (rank or 0) < count:
            raise UsageError(f"--node-rank {rank} does not fit --nodes {count}; count from 0 to {count - 1}")
        if count == 1:
            return cls()
        if rank is None or master is None:
            raise UsageError(f"--nodes {count} needs --node-rank, and --master with the address of node 0")
        with suppress(ValueError):
            address = urlsplit(f"//{master.strip()}")
            if address.hostname and address.port != 0 and not address.path:
                return cls(count, rank, address.hostname, address.port or _PORT)
        raise UsageError(f"--master {master}: write it as HOST or HOST:PORT, with a port from 1 to 65535")

    @property
    def local(self) -> bool:
        return self.host in ("localhost", "::1") or self.host.startswith("127.")

    def torchrun_options(self) -> list[str]:
        if self.count == 1:
            return ["--rdzv-backend=c10d", f"--rdzv-endpoint={self.host}:0", f"--local-addr={self.host}"]
        return [
            f"--nnodes={self.count}",
            f"--node-rank={self.rank}",
            f"--master-addr={self.host}",
            f"--master-port={self.port}",
            f"--rdzv-conf=timeout={_JOIN_S}",
        ]

    def failure(self, error: Exception) -> TrainError:
        return TrainError(
            f"the nodes could not meet at {self.host}:{self.port} ({cause_of(error)}); check that the port "
            f"is free and open on node 0, and that all start within {_JOIN_S // 60} minutes"
        )
