"""Paths on the command line."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path

from .errors import UsageError
from .paths import local_path


def path_argument(parse: Callable[[str], Path]) -> Callable[[str], Path]:
    """Make an argparse `type` of `parse`, which expands "~" and refuses an empty path.

    By itself argparse would drop the message of a `UsageError`, and repeat a URL that may hold a password.
    """

    def convert(text: str) -> Path:
        if not text:  # As from an unset variable. It would stand for the working folder.
            raise argparse.ArgumentTypeError("it is empty; give a path")
        text = os.path.expanduser(text)  # noqa: PTH111 - a shell leaves the ~ of --out=~/x as it is
        try:
            path = parse(text)
        except UsageError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
        # A "~" that is left names no user, so a later `expanduser` must not see it.
        return path.absolute() if text.startswith("~") else path

    return convert


path_only = path_argument(local_path)
"""The argparse `type` of a path that cannot be a URL."""
