"""Parses a table's cells, however they were typed. An empty cell gives None, or as text ""."""

import math
import re

_EMPTY = {"", "-", "na", "n/a", "#n/a", "nan", "<na>", "none", "null", "\\n"}
_CLOCK = re.compile(r"(?:(\d+):)?(\d+):([0-5]?\d(?:[.,]\d*)?)")
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:([,.' \u00a0\u202f])\d{3})(?:\1\d{3})*")
_TRUTH = dict.fromkeys(("true", "t", "yes", "y"), True) | dict.fromkeys(("false", "f", "no", "n"), False)
_LARGEST = 1 << 31


def text(cell: object) -> str:
    if isinstance(cell, dict | list):
        raise ValueError("is not text")
    is_nan = isinstance(cell, float) and math.isnan(cell)
    return "" if cell is None or is_nan else str(cell).strip()


def number(cell: object) -> float | None:
    """A number of 0 or more, with a decimal point or comma, or as a fraction such as 30000/1001."""
    if (word := text(cell).lower()) in _EMPTY:
        return None
    numerator, _, denominator = word.replace(",", ".").partition("/")
    try:
        value = float(numerator) / float(denominator or 1)
    except (ValueError, ZeroDivisionError):
        value = math.nan
    if not 0 <= value < _LARGEST:
        raise ValueError("is not a number of 0 or more")
    return value


def count(cell: object) -> int | None:
    """A whole number of 0 or more, in which three digits after a separator are thousands."""
    if grouped := _GROUPED.fullmatch(word := text(cell)):
        if re.fullmatch(r"\d+\.000", word):
            raise ValueError(f"could be {word[:-4]} or {word.replace('.', '')}")
        word = word.replace(grouped[1], "")
    value = number(word)
    if value is not None and not value.is_integer():
        raise ValueError("is not a whole number")
    return None if value is None else int(value)


def seconds(cell: object) -> float | None:
    """A time written as seconds, mm:ss or hh:mm:ss, each with or without a fraction."""
    word = text(cell).lower()
    if clock := _CLOCK.fullmatch(word):
        return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3].replace(",", "."))
    if word.endswith(("s", "c", "d")):  # Few cells have a unit, and the pattern is slow.
        word = re.sub(r"(?<=\d)\s*(s|secs?|seconds?)$", "", word)
    try:
        return number(word)
    except ValueError:
        raise ValueError("is not a time, such as 83.5 or 00:01:23.5") from None


def milliseconds(cell: object) -> float | None:
    """Milliseconds. Three digits after a comma or a space are thousands, and after a point a fraction."""
    word = text(cell)
    return count(word) if "." not in word and _GROUPED.fullmatch(word) else number(word)


def flag(cell: object) -> bool | None:
    if (word := text(cell).lower()) in _TRUTH:
        return _TRUTH[word]
    try:
        return None if (value := number(word)) is None else value != 0
    except ValueError:
        raise ValueError("is neither 1 nor 0") from None
