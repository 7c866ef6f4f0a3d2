"""The fields of a message type: from the bag, the user, or the definitions of ROS 2 itself.

`rosbags` turns a definition into Python and runs that, when a type is registered or a message is decoded.
So only its parsers are used here, and `cdr` follows their result as data.
"""

import re
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import Any

from rosbags.interfaces import Nodetype
from rosbags.typesys import Stores, TypesysError, get_types_from_idl, get_types_from_msg, get_typestore

from .cdr import SEQUENCE, SINGLE, Field, Types, is_basic

_MOST_CHARACTERS = 1 << 18
_IDL_PART = re.compile(r"^={80}\nIDL: .*\n", re.MULTILINE)
_VIDEO_TYPES = {
    "foxglove_msgs/msg/CompressedVideo": (
        "builtin_interfaces/Time timestamp\nstring frame_id\nuint8[] data\nstring format"
    ),
    "ffmpeg_image_transport_msgs/msg/FFMPEGPacket": (
        "std_msgs/Header header\nint32 width\nint32 height\nstring encoding\nuint64 pts\nuint8 flags\n"
        "bool is_bigendian\nuint8[] data"
    ),
}
"""For bags from before Iron, whose sqlite3 files hold no definitions."""


def full_name(name: str) -> str:
    return name.replace("/", "/msg/") if name.count("/") == 1 else name


def types_for(name: str, definition: str, stated: Mapping[str, str]) -> Types:
    """A type, first, and all that it uses. Raises `ValueError` with the reason if one is not to be had."""
    texts = {full_name(key): text for key, text in stated.items()}
    known = dict(_parsed(name, definition) if definition.strip() and name not in texts else {})
    types, wanted = {}, [name]
    for each in wanted:
        if each in types or is_basic(each):
            continue
        if each in texts or (each not in known and each in _VIDEO_TYPES):
            known |= _parsed(each, texts.get(each) or _VIDEO_TYPES.get(each, ""))
        if (fields := known[each] if each in known else _standard().get(each)) is None:
            raise ValueError(f"nothing defines {each}; give its .msg text in `definitions`")
        types[each] = fields
        wanted += [kind for _, kind, _ in fields]
    return types


@cache
def _standard() -> Types:
    return _as_types(get_typestore(Stores.ROS2_HUMBLE).fielddefs)


@lru_cache(256)
def _parsed(name: str, text: str) -> Types:
    text = text.replace("\r\n", "\n")
    try:
        if len(text) > _MOST_CHARACTERS:
            raise ValueError
        if not _IDL_PART.search(text):
            types = _as_types(get_types_from_msg(text, name))
        else:
            parts = filter(str.strip, _IDL_PART.split(re.sub(r"(?m)^#include .*", "", text)))
            types = _as_types({key: each for part in parts for key, each in get_types_from_idl(part).items()})
    except (TypesysError, ValueError, LookupError, AssertionError, RecursionError):
        if name in _standard():
            return {}
        raise ValueError(
            f"the definition of {name} is unreadable; give its .msg text in `definitions`"
        ) from None
    return types


def _as_types(parsed: Mapping[str, Any]) -> Types:
    return {name: [_as_field(*field) for field in fields] for name, (_, fields) in parsed.items()}


def _as_field(name: str, description: Any) -> Field:
    node, inner = description
    count = SINGLE
    if node in (Nodetype.ARRAY, Nodetype.SEQUENCE):
        count = inner[1] if node == Nodetype.ARRAY else SEQUENCE
        node, inner = inner[0]
    return name, inner[0] if node == Nodetype.BASE else inner, count
