"""Parses a table's cells, however they were typed. An empty cell gives None, or as text ""."""

import ast
import json
import math
import re
import unicodedata
import warnings

from ...storage.reading import well_formed

_UNKNOWN = {"na", "n/a", "#n/a", "nan", "<na>"}
_EMPTY = {"", "-", "none", "null", "\\n", *_UNKNOWN}
_QUOTED = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'""", re.DOTALL)
_QUOTED_LIST = re.compile(rf"\[\s*+(?:(?:{_QUOTED.pattern})[\s,]*+)*+\]", re.DOTALL)
_CLOCK = re.compile(r"(?:(\d+):)?(\d+):([0-5]?\d(?:[.,]\d*)?)")
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:([,.' \u00a0\u202f])\d{3})(?:\1\d{3})*")
_TRUTH = dict.fromkeys(("true", "t", "yes", "y"), True) | dict.fromkeys(("false", "f", "no", "n"), False)
_LARGEST = 1 << 31


def text(cell: object) -> str:
    if isinstance(cell, dict | list):
        raise ValueError("is not text")
    is_nan = isinstance(cell, float) and math.isnan(cell)
    return "" if cell is None or is_nan else str(cell).strip()


def caption(cell: object) -> str:
    """Text, or "" for what tables write where there is none, such as "nan"."""
    if not (words := text(cell)).isascii():
        words = unicodedata.normalize("NFC", well_formed(words)).replace("\u00a0", " ").strip()
    return "" if len(words) < 5 and words.lower() in _EMPTY else words


def wordings(cell: object) -> list[str]:
    """The captions in a cell: one, or a list, also as JSON, Python or numpy print it."""
    if isinstance(cell, str) and _QUOTED_LIST.fullmatch(cell := cell.strip()):
        cell = list(map(_unquoted, _QUOTED.findall(cell)))
    return [words for words in map(caption, cell if isinstance(cell, list) else [cell]) if words]


def has_words(cell: object) -> bool:
    is_text = isinstance(cell, str | list | dict) and str(cell).strip().lower() not in _EMPTY
    return is_text and any(map(str.isalpha, str(cell)))


def unknown(cell: object) -> str:
    """The word by which a cell says that its value is not known, or ""."""
    return word if (word := str(cell).strip()).lower() in _UNKNOWN else ""


def _unquoted(literal: str) -> str:
    if "\\" not in literal:
        return literal[1:-1]
    try:
        with warnings.catch_warnings(action="ignore"):  # Of a backslash that escapes nothing.
            return str(json.loads(literal) if literal[0] == '"' else ast.literal_eval(literal))
    except (ValueError, SyntaxError):
        return literal[1:-1]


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


def pair(cell: object) -> list[str]:
    """The two times in a cell such as [1, 3] or "0:01-0:03", or else none."""
    times = re.findall(r"\d[\d:.]*", str(cell)[:200])
    return times if len(times) == 2 else []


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
