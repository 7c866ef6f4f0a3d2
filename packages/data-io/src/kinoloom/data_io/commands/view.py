import argparse
import errno
import os
import sys
import threading
import webbrowser
from contextlib import suppress

from kinoloom.runtime.arguments import path_only
from kinoloom.runtime.errors import UsageError
from kinoloom.runtime.terminal import say, show

from ..curating import propose
from ..episode import Dataset
from ..parallel import Runner
from ..viewing.editor import Editor
from ..viewing.listfile import ListFile
from ..viewing.server import Server
from . import add_dataset_options, dataset_of, path_or_url

_USUAL_PORT = 8642
_DESKTOP_VARIABLES = ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=path_or_url, nargs="?", metavar="PATH", help="the dataset's path or URL")
    add_dataset_options(parser)
    parser.add_argument(
        "--edit",
        type=path_only,
        metavar="FILE",
        help="the edit list to change; if it exists, PATH is not needed",
    )
    parser.add_argument(
        "--port", type=int, help=f"0 takes any free one (default: {_USUAL_PORT}, or another if that is taken)"
    )
    parser.add_argument("--no-browser", action="store_true", help="only print the address")


def run(arguments: argparse.Namespace) -> int:
    with _listen(_shown(arguments), arguments.port) as server, suppress(KeyboardInterrupt):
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


def _shown(arguments: argparse.Namespace) -> Dataset | Editor:
    if arguments.edit is not None:
        file = ListFile(arguments.edit, arguments.path, arguments.name, allow_outside=arguments.allow_outside)
        return Editor(file, lambda dataset: propose(Runner(dataset, workers=1)))
    if arguments.path is None:
        raise UsageError("view needs a dataset; give its PATH, or --edit and an edit list")
    return dataset_of(arguments)


def _listen(shown: Dataset | Editor, port: int | None) -> Server:
    if port is not None and not 0 <= port < 1 << 16:
        raise UsageError(f"--port cannot be {port}; give a number from 1024 to 65535")
    try:
        return Server(shown, _USUAL_PORT if port is None else port)
    except OSError as error:
        if error.errno not in (errno.EADDRINUSE, errno.EACCES):
            raise
        if port is None:
            return Server(shown)
        raise UsageError(f"port {port} cannot be used ({error.strerror}); give another --port") from None
