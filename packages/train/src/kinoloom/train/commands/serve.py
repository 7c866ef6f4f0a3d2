import argparse
from contextlib import suppress

from kinoloom.runtime.arguments import path_only
from kinoloom.runtime.errors import UsageError
from kinoloom.runtime.terminal import say

from ..policy.loading import load_policy
from .settings import add_overrides


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("path", nargs="?", type=path_only, metavar="PATH", help="an export, or a run folder")
    source.add_argument("--run-dir", type=path_only, metavar="DIR", help="the same as PATH")
    add_overrides(parser)
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=int, default=8000, help="0 takes any free one (default: %(default)s)")
    parser.add_argument(
        "--max-request-mb", type=float, default=64, metavar="MB", help="of one message (default: %(default)s)"
    )


def run(arguments: argparse.Namespace) -> None:
    """Until Ctrl-C or SIGTERM."""
    if not 0 < arguments.max_request_mb < 1e6:
        raise UsageError(f"--max-request-mb {arguments.max_request_mb}: give a size above 0, such as 64")
    if not arguments.host.strip():
        raise UsageError("--host is empty; give 127.0.0.1, or 0.0.0.0 to listen on every network")
    policy = load_policy(arguments.path or arguments.run_dir, arguments.set)
    from ..policy.server import open_server

    limit = round(arguments.max_request_mb * 1e6)
    with suppress(KeyboardInterrupt), open_server(policy, arguments.host, arguments.port, limit) as server:
        say("Ctrl-C stops it")
        server.serve_forever()
