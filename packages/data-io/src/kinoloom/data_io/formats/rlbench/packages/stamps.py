"""What follows the pickle in a package of ours, where no unpickler looks: two digests.

One is of what the package was made from. The other is of the pickle, as Blosc has no checksum.
"""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from xxhash import xxh3_128

from ....errors import DatasetError
from ...common.unpickling.sources import BloscFile

_STAMP = re.compile(rb"kinoloom package 1 (\w{32}) (\w{32})\Z")
_STAMP_BYTES = 84
_HASHED_BYTES = 16 << 20


def stamp(source: str, parts: Iterable[Any]) -> bytes:
    """The stamp for a pickle that is made of `parts`."""
    digest = xxh3_128()
    for part in parts:
        digest.update(part)
    return f"kinoloom package 1 {source} {digest.hexdigest()}".encode()


def verified_source(path: Path) -> str | None:
    """The digest of a package's source, or None if it has no stamp. Raises if it has changed since."""
    data = BloscFile(path)
    end = data.size - _STAMP_BYTES
    if end < 0 or not (found := _STAMP.match(bytes(data.read(end, _STAMP_BYTES)))):
        return None
    parts = (data.read(start, min(_HASHED_BYTES, end - start)) for start in range(0, end, _HASHED_BYTES))
    if stamp(source := found[1].decode(), parts) != found[0]:
        raise DatasetError(f"{path} is damaged, as it does not match its checksum; pack it again")
    return source
