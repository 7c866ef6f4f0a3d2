"""Says what is wrong with a setting, and where it was written."""

import difflib
import os
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

MOST_FAULTS = 10
"""How many are listed."""
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 300


@dataclass(frozen=True)
class Setting:
    value: Any
    origin: str
    base: Path
    """The folder that a relative path starts from."""


def shown(value: object) -> str:
    """A value as a message quotes it, shortened if it is long."""
    return _SHORT.repr(value)


def unknown_key(key: str, setting: Setting, known: list[str]) -> str:
    if inside := [each for each in known if each.startswith(f"{key}.")]:
        return f"{setting.origin}: {key} is a section; set one of its keys, such as {inside[0]}"

    def likeness(other: str) -> float:
        pairs = (key.lower(), other), (key.lower().rpartition(".")[2], other.rpartition(".")[2])
        return sum(difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs)

    return f"{setting.origin}: unknown key {key}; did you mean {max([*known, 'extends'], key=likeness)}?"


def invalid_values(error: ValidationError, settings: dict[str, Setting], path: Path) -> Iterator[str]:
    """A line for each key. Where a key takes several types, the one that the value has says the most."""
    reasons: dict[str, str] = {}
    for fault in sorted(error.errors()[:100], key=lambda each: each["type"].endswith("_type")):
        key = ".".join(part for part in fault["loc"] if isinstance(part, str))
        key = next((each for each in settings if key.startswith(f"{each}.")), key)  # Less a union's member.
        reasons.setdefault(key, _reason(fault))
    for key, reason in list(reasons.items())[:MOST_FAULTS]:
        if key in settings:
            yield f"{settings[key].origin}: {key:.200} = {shown(settings[key].value)}: {reason}"
        else:
            yield f"{path}: {key:.200}: {reason}" if key else f"{path}: {reason}"


def _reason(fault: Any) -> str:
    match fault["type"]:
        case "less_than_equal":
            return f"should be at most {fault['ctx']['le']:,.15g}"
        case "greater_than_equal":
            return f"should be at least {fault['ctx']['ge']:,.15g}"
        case "too_long":
            return f"should have at most {fault['ctx']['max_length']:,} items"
        case "int_parsing_size":
            return "is far too large"
        case "int_parsing":
            return "should be a whole number, written in digits"
        case "path_type" if isinstance(fault["input"], str | os.PathLike):
            return "leads through a name that is not UTF-8; rename that, or set LANG to match it"
        case "path_type":
            return "should be a path"
        case "tuple_type":
            return "should be a list"
    return str(fault["msg"]).removeprefix("Value error, ").removeprefix("Input ")
