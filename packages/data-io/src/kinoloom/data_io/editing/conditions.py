"""A condition on one column of the episodes, such as "motion > 0.5". It is parsed, and never run as code."""

import operator
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ..errors import DatasetError
from ..formats.videos import cells

_ORDERS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
_VALUE = re.compile(r""""[^"]*"|'[^']*'|[^\s"'\[\](),<>=!&|]+""")
_CONDITION = re.compile(
    r"(?P<column>[^<>=!]+?)(?:(?P<sign>[<>=!]=|[<>=])|\s(?P<word>(?:not\s++)?(?:in|contains))\b)\s*+"
    rf"(?P<values>{_VALUE.pattern}|[\[(]\s*+(?:(?:{_VALUE.pattern})(?:\s*+,\s*+|\s*+(?=[\])])))*+[\])])",
    re.IGNORECASE,
)
_LONGEST = 10_000
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|[-+]?inf", re.IGNORECASE)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_TRUTH = {"true": 1.0, "false": 0.0}

OR = "\0"
"""Parts the texts of a cell that has several, any of which may match."""

Cells = Sequence[str] | NDArray[np.float64]
"""A column's value for each episode: text as it was typed, or numbers with NaN where there is none."""


@dataclass(frozen=True)
class Condition:
    text: str
    column: str
    test: str
    """One of <, <=, >, >=, in and contains."""
    negated: bool
    values: tuple[str, ...]
    """As they were written, with any quotation marks."""

    @classmethod
    def parse(cls, text: str) -> Self:
        found = _CONDITION.fullmatch(text.strip()) if len(text) <= _LONGEST else None
        words = (found["sign"] or found["word"]).lower().split() if found else []
        if not found or ("in" in words) != found["values"].startswith(("[", "(")):
            raise DatasetError(
                f"{text!r:.200} is no condition; list single comparisons, which must all hold, as in "
                """where = ["motion > 0.5", "split in [train, val]", "task contains 'red cup'"]"""
            )
        test = "in" if words[-1] in ("=", "==", "!=") else words[-1]
        values = tuple(_VALUE.findall(found["values"]))
        return cls(
            text.strip(), found["column"].strip().strip("\"'`"), test, words[0] in ("not", "!="), values
        )

    def holds(self, column: Cells) -> NDArray[np.bool_]:
        """For each episode. An empty cell passes no comparison with a number."""
        numbers = [number for value in self.values if (number := _literal(value)) is not None]
        is_numeric = self.test != "contains" and len(numbers) == len(self.values)
        if isinstance(column, np.ndarray) or self.test in _ORDERS:
            if not is_numeric:
                raise DatasetError(f"{self.text!r} must compare {self.column} with a number; correct it")
        elif not is_numeric:
            return self._among_texts(column)
        if not isinstance(column, np.ndarray):
            try:
                return self.holds(_numbers(column))
            except ValueError as error:
                if self.test in _ORDERS:
                    raise DatasetError(f"{self.text!r} cannot be tested: {error}; correct that row") from None
                return self._among_texts(column)
        passed = _ORDERS[self.test](column, numbers[0]) if self.test in _ORDERS else np.isin(column, numbers)
        return np.asarray((passed != self.negated) & ~np.isnan(column))

    def _among_texts(self, column: Sequence[str]) -> NDArray[np.bool_]:
        wanted = {_folded(value[1:-1] if value[0] in "\"'" else value) for value in self.values}
        if self.test == "contains":
            (part,) = wanted
            return np.array([(part in _folded(cell)) != self.negated for cell in column], bool)
        return np.array([wanted.isdisjoint(_folded(cell).split(OR)) == self.negated for cell in column], bool)


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).strip().casefold()


def _literal(value: str) -> float | None:
    return float(value) if _NUMBER.fullmatch(value) else _TRUTH.get(value.lower())


def _numbers(column: Sequence[str]) -> NDArray[np.float64]:
    """A comma is a decimal one, if some cell shows that it cannot part thousands."""
    known = dict.fromkeys(column, np.nan)
    commas = [cell for cell in known if "," in cell]
    if commas and all(map(_THOUSANDS.fullmatch, commas)):
        raise ValueError(f"the comma in {commas[0]!r} may part thousands or decimals")
    for cell in known:
        if _NUMBER.fullmatch(word := cell.replace(",", ".")):
            known[cell] = float(word)
        elif (value := _otherwise(cell)) is not None:
            known[cell] = value
        elif cells.caption(cell):
            raise ValueError(f"episode {column.index(cell)} has {cell!r:.80}, which is no number")
    return np.array([known[cell] for cell in column], np.float64)


def _otherwise(cell: str) -> float | None:
    """A rate such as 30000/1001, a time such as 1:30, or a word such as "yes"."""
    for parse in (cells.seconds, cells.flag):
        with suppress(ValueError):
            return None if (value := parse(cell)) is None else float(value)
    return None
