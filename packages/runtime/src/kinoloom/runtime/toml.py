"""Reads the TOML that people write, within limits that keep a wrong file from taking the machine."""

import re
import tomllib
from pathlib import Path
from typing import Any

from .errors import UsageError
from .text import decode_text

MOST_BYTES, MOST_DEPTH = 16_000_000, 16

_LONG_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){100}""")
"""tomllib's memory grows with the square of the number of parts in a dotted key."""
_TOO_DEEP = f"it is nested more than {MOST_DEPTH} deep"


def read_toml(path: Path, error_type: type[UsageError] = UsageError) -> dict[str, Any]:
    """The tables of a file. A fault in its contents raises `error_type`."""
    with path.open("rb") as file:
        data = file.read(MOST_BYTES + 1)
    if len(data) > MOST_BYTES:
        raise error_type(f"{path} is larger than {MOST_BYTES // 10**6} MB; give a TOML file of settings")
    text = decode_text(data, path, error_type)
    try:
        return parse_toml(text)
    except ValueError as error:
        raise error_type(f"{path} is not valid TOML: {error!s:.300}; correct it") from None


def parse_toml(text: str) -> dict[str, Any]:
    """The tables of a text, with any line endings. A fault raises `ValueError`."""
    if _LONG_KEY.search(text):
        raise ValueError(_TOO_DEEP)
    try:
        tree = tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    level: list[Any] = [tree]
    for _ in range(MOST_DEPTH + 1):
        if any(isinstance(each, int) and each.bit_length() > 128 for each in level):
            raise ValueError("a number has too many digits")
        groups = (it.values() if isinstance(it, dict) else it for it in level if isinstance(it, dict | list))
        if not (level := [each for group in groups for each in group]):
            return tree
    raise ValueError(_TOO_DEEP)
