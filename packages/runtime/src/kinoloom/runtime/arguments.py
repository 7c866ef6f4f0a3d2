"""Paths on the command line."""

import argparse
import os
import re
from collections.abc import Callable
from pathlib import Path

from .errors import UsageError

URL = re.compile(r"(?P<scheme>[A-Za-z][\w+.:-]+)://(?P<host>[^/]*)(?P<key>.*)", re.DOTALL)


def local_path(path: str | os.PathLike[str]) -> Path:
    """The `Path` of a name or of a `file://` URL. Any other URL is refused, without its possible password."""
    if not isinstance(path, str) or not (url := URL.match(path)):
        return Path(path)
    if url["scheme"].lower() != "file":
        raise UsageError(
            f"{url['scheme']}://... is a URL, which only a dataset that is read may be; use a local path, and copy it"
        )
    from urllib.parse import unquote

    named = url["key"] if url["host"] == "localhost" else url["host"] + url["key"]
    return Path(named) if Path(named).exists() else Path(unquote(named))


def path_argument(parse: Callable[[str], Path]) -> Callable[[str], Path]:
    """An argparse `type` from `parse`. By itself argparse would drop our message, and repeat a URL that may hold a password."""

    def convert(text: str) -> Path:
        if not text:  # As from an unset variable. It would stand for the working folder.
            raise argparse.ArgumentTypeError("it is empty; give a path")
        text = os.path.expanduser(text)  # noqa: PTH111 - a shell leaves the ~ of --out=~/x as it is
        try:
            return parse(text).absolute() if text.startswith("~") else parse(text)  # No user has that name.
        except UsageError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


path_only = path_argument(local_path)
