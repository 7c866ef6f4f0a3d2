"""Tells local paths from URLs."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from .errors import UsageError

URL = re.compile(r"(?P<scheme>[A-Za-z][\w+.:-]+)://(?P<host>[^/]*)(?P<key>.*)", re.DOTALL)


def local_path(path: str | os.PathLike[str], error_type: type[UsageError] = UsageError) -> Path:
    """The `Path` of a name or of a `file://` URL. Any other URL raises `error_type`."""
    if not (url := URL.match(str(path))):
        return Path(path)
    if url["scheme"].lower() != "file":
        may_hold_secret = "@" in url[0] or "?" in url[0]
        shown = f"{url['scheme']}://..." if may_hold_secret else url[0]
        raise error_type(
            f"{shown} is a URL, which only a dataset that is read may be; use a local path, and copy it"
        )
    name = url["key"] if url["host"] == "localhost" else url["host"] + url["key"]
    return Path(name) if Path(name).exists() else Path(unquote(name))
