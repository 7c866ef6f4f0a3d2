import argparse
import errno
import os
import sys
import threading
import webbrowser
from contextlib import suppress

from kinoloom.runtime.errors import UsageError
from kinoloom.runtime.terminal import say, show

from ..episode import Dataset
from ..viewing.server import Server
from . import add_dataset, dataset_of

_USUAL_PORT = 8642
_DESKTOP_VARIABLES = ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_dataset(parser)
    parser.add_argument(
        "--port", type=int, help=f"0 takes any free one (default: {_USUAL_PORT}, or another if that is taken)"
    )
    parser.add_argument("--no-browser", action="store_true", help="only print the address")


def run(arguments: argparse.Namespace) -> int:
    with _listen(dataset_of(arguments), arguments.port) as server, suppress(KeyboardInterrupt):
        show(server.url)
        if "SSH_CONNECTION" in os.environ:
            port = server.server_address[1]
            say(f"to reach it from your own machine: ssh -L {port}:127.0.0.1:{port} THIS_HOST")
        say("Ctrl-C stops it")
        has_desktop = sys.platform == "darwin" or any(name in os.environ for name in _DESKTOP_VARIABLES)
        if has_desktop and sys.stdout.isatty() and not arguments.no_browser:
            threading.Thread(target=webbrowser.open, args=[server.url], daemon=True).start()
        server.serve_forever()
    return 0


def _listen(dataset: Dataset, port: int | None) -> Server:
    if port is not None and not 0 <= port < 1 << 16:
        raise UsageError(f"--port cannot be {port}; give a number from 1024 to 65535")
    try:
        return Server(dataset, _USUAL_PORT if port is None else port)
    except OSError as error:
        if error.errno not in (errno.EADDRINUSE, errno.EACCES):
            raise
        if port is None:
            return Server(dataset)
        raise UsageError(f"port {port} cannot be used ({error.strerror}); give another --port") from None
