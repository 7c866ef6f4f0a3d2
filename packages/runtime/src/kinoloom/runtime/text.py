"""Decodes the text files that people write: UTF-8, or UTF-16 where a byte order mark says so."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import webencodings  # type: ignore[import-untyped]

from .errors import UsageError


def decode_text(data: bytes, path: Path, error_type: type[UsageError] = UsageError) -> str:
    """The text in `data`, the contents of `path`. Any other encoding raises `error_type`."""
    try:
        text: str = webencodings.decode(data, "utf-8", errors="strict")[0]
    except UnicodeDecodeError:
        raise error_type(_not_utf8(path)) from None
    if "\0" in text[:2]:  # UTF-32, and UTF-16 without its mark, decode to text that is full of zeros.
        raise error_type(_not_utf8(path))
    return text


@contextmanager
def open_text(path: Path, error_type: type[UsageError] = UsageError) -> Iterator[TextIO]:
    """Decode as `decode_text` does, but as a stream, for files of gigabytes. Line endings are kept."""
    with path.open("rb") as file:
        start, encoding = webencodings.decode(file.read(8), "utf-8", errors="replace")
        if "\0" in start[:2]:
            raise error_type(_not_utf8(path))
        file.seek(0)
        try:  # Both of these codecs pass over the mark.
            with io.TextIOWrapper(
                file, "utf-8-sig" if encoding.name == "utf-8" else "utf-16", newline=""
            ) as text:
                yield text
        except UnicodeDecodeError:
            raise error_type(_not_utf8(path)) from None


def preview_text(start: bytes) -> str:
    """What is legible in a file's first bytes: enough to tell its kind, even if it will be refused."""
    text: str = webencodings.decode(start, "utf-8", errors="replace")[0]
    return text.replace("\0", "")


def _not_utf8(path: Path) -> str:
    return f"{path} is not UTF-8 text; save it as UTF-8"
