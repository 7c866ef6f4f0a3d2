"""Text, numbers and JSON in attributes, which writers store in many ways."""

import json
import math
from contextlib import suppress
from typing import Any

import numpy as np

from ...storage.reading import well_formed


def as_text(value: Any, separator: str = "") -> str:
    if isinstance(value, list | np.ndarray):
        return separator.join(as_text(part) for part in np.ravel(value))
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return well_formed(str(value)) if isinstance(value, str) else ""


def as_table(value: Any) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        value = json.loads(value) if isinstance(value, str | bytes) else value
    return value if isinstance(value, dict) else {}


def as_rate(value: Any) -> float | None:
    return float(value) if isinstance(value, int | float | np.number) and 0 < value < math.inf else None


def as_truth(value: Any) -> bool | None:
    """Whether a flag is set, or any of a flag for each step."""
    if (array := np.asarray(value)).dtype.kind in "biuf":
        return bool(array.any()) if array.size else None
    return {"true": True, "false": False}.get(as_text(value).lower())
