"""Finds the pictures, the state and the instruction in an observation, under the names that people use."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kinoloom.data_io.editing import split_slice

from ..data.embodiments import EmbodimentNormalizer, Float32
from .cameras import other_camera, words_of
from .config import Inputs

_STATE = ("state", "agent_pos", "qpos", "proprio", "observation")
_INSTRUCTION = ("prompt", "instruction", "task", "language_instruction", "task_description", "mission")
_PLAIN_IMAGE = ("image", "pixels", "rgb", "base_0_rgb")
_LONGEST_KEY, _LONGEST_INSTRUCTION = 1000, 10_000
_MOST_KEYS, _MOST_NUMBERS = 2000, 100_000


class StateSizeError(ValueError):
    """An observation's state is not the numbers that the policy was trained on."""


class Observation:
    """A robot's observation. Nested keys are joined with "/". A malformed one raises `ValueError`."""

    def __init__(self, observation: Any, inputs: Inputs) -> None:
        self._inputs = inputs
        tree = observation if isinstance(observation, Mapping) else {"observation": observation}
        items = list(islice(_flattened(tree), _MOST_KEYS + 1))
        if len(items) > _MOST_KEYS:
            raise ValueError(f"the observation has over {_MOST_KEYS:,} keys; give its numbers as arrays")
        self._values = dict(items)

    def has_picture(self) -> bool:
        return any(map(_is_picture, self._values.values()))

    def pictures(self, cameras: Sequence[str], unused: Sequence[str] = ()) -> list[NDArray[np.uint8]]:
        """[H, W, 3] each. A lone camera takes a lone picture, unless it is called like an `unused` camera."""
        keys = [key for key, value in self._values.items() if _is_picture(value)]
        if (given := self._inputs.cameras) and len(given) != len(cameras):
            raise ValueError(f"inputs.cameras needs a key for each of: {', '.join(cameras)}")
        if unused and not given:
            keys = [key for key in keys if not other_camera(key, tuple(cameras), tuple(unused))]
        found = [_match(name, keys) for name in given or cameras]
        if found == [None] and not given:
            found = [*keys] if len(keys) == 1 else [_first(_PLAIN_IMAGE, keys)]
        for name, key in zip(given or cameras, found, strict=True):
            if key is None or found.count(key) > 1:
                raise self._lacks(f"picture {name!r}, [H, W, 3] uint8", "inputs.cameras")
        return [_picture(key, self._values[key]) for key in found if key]

    def state(self, normalizer: EmbodimentNormalizer) -> Float32 | None:
        if not normalizer.state_size:
            return None
        keys = [key for key, value in self._values.items() if not _is_picture(value)]
        cuts = [
            (name, slice(None)) if _match(name, keys) else split_slice(name)
            for name in normalizer.embodiment.state_columns
        ]
        columns = list(dict.fromkeys(column for column, _ in cuts))
        found = [_match(name, keys) for name in self._inputs.state or columns]
        if (None in found or len(set(found)) < len(found)) and not self._inputs.state:
            found = [_first(_STATE, keys)]
        if None in found:
            raise self._lacks(f"state of {normalizer.state_size} numbers", "inputs.state")
        parts = [_numbers(key, self._values[key]) for key in found if key]
        if len(parts) == len(columns):
            parts = _sliced(dict(zip(columns, parts, strict=True)), cuts) or parts
        if sum(map(len, parts)) != normalizer.state_size:
            got = ", ".join(f"{len(part)} of {part.dtype}" for part in parts)
            raise StateSizeError(f"the state must be {normalizer.state_size} numbers, not {got}")
        with np.errstate(over="ignore"):
            state = np.concatenate(parts).astype(np.float32)
        if not np.isfinite(state).all():
            raise ValueError("the state holds NaN or infinity")
        return state

    def instruction(self) -> str | None:
        keys = [key for key, value in self._values.items() if value is not None]
        if (key := _first(_INSTRUCTION, keys)) is None:
            return self._inputs.instruction
        text = self._values[key]
        text = text.item() if isinstance(text, np.ndarray) and text.size == 1 else text
        if not isinstance(text, str | bytes):
            raise ValueError(f"{key!r} must be text, not {type(text).__name__}")
        if len(text) > _LONGEST_INSTRUCTION:
            raise ValueError(f"{key!r} has over {_LONGEST_INSTRUCTION:,} characters; shorten it")
        text = text.decode(errors="replace") if isinstance(text, bytes) else text
        return text if text.strip() else self._inputs.instruction or text

    def _lacks(self, what: str, setting: str) -> ValueError:
        keys = ", ".join(repr(key[:80]) for key in list(self._values)[:20]) or "no keys"
        return ValueError(f"the observation has no {what}, but {keys}; add it, or name its key in {setting}")


def _numbers(key: str, value: Any) -> NDArray[Any]:
    """A value as one row. Lists are looked through first, as numpy would pad all texts to the longest."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return value.ravel()
    level = [value]
    for _ in range(8):
        groups = [each for each in map(_plain, level) if not isinstance(each, Real)]
        lists = [each for each in groups if isinstance(each, Sequence) and not isinstance(each, str | bytes)]
        arrays = [each for each in groups if isinstance(each, np.ndarray) and each.dtype.kind in "biuf"]
        count = sum(map(len, lists)) + sum(each.size for each in arrays)
        if len(lists) + len(arrays) < len(groups) or count > _MOST_NUMBERS:
            break
        if not (level := [each for group in lists for each in group]):
            with suppress(ValueError, OverflowError):
                return np.asarray(value, np.float64).ravel()
            break
    raise StateSizeError(f"the state {key[:80]!r} must be an array or a list of numbers")


def _sliced(columns: Mapping[str, NDArray[Any]], cuts: Sequence[tuple[str, slice]]) -> list[NDArray[Any]]:
    """The slices of the columns, in order. One too short to be whole may hold just its slices' numbers."""
    rest, parts = {}, []
    for name, values in columns.items():
        own = [cut for column, cut in cuts if column == name]
        if len(values) < max(cut.stop or 0 for cut in own):
            if len(values) != sum((cut.stop or 0) - (cut.start or 0) for cut in own):
                return []
            rest[name] = values
    for name, cut in cuts:
        if name in rest:
            part, rest[name] = np.split(rest[name], [(cut.stop or 0) - (cut.start or 0)])
        parts.append(part if name in rest else columns[name][cut])
    return parts


def _flattened(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        name = prefix + (key.decode(errors="replace") if isinstance(key, bytes) else str(key))
        if len(name) > _LONGEST_KEY:
            raise ValueError(f"the key {name[:80]!r}... has over {_LONGEST_KEY} characters; shorten it")
        if isinstance(value, Mapping) and name.count("/") < 8:
            yield from _flattened(value, f"{name}/")
        else:
            yield name, _plain(value)


def _plain(value: Any) -> Any:
    """The arrays of any library, and Pillow's pictures, as numpy's."""
    if isinstance(value, Tensor):
        return (value.float() if value.is_floating_point() else value).numpy(force=True)
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        return np.asarray(value)
    return value


def _match(name: str, keys: Sequence[str]) -> str | None:
    """The key of that name, or else the one key that has the most last words in common with it."""
    words = words_of(name)
    for count in range(len(words), 0, -1):
        if found := [key for key in keys if words_of(key)[-count:] == words[-count:]]:
            return name if name in found else found[0] if len(found) == 1 else None
    return None


def _first(names: Sequence[str], keys: Sequence[str]) -> str | None:
    return next(filter(None, (_match(name, keys) for name in names)), None)


def _is_picture(value: Any) -> bool:
    if not isinstance(value, np.ndarray) or value.ndim != 3:
        return False
    return 3 in (value.shape[0], value.shape[2]) and value.size > 0


def _picture(key: str, pixels: NDArray[Any]) -> NDArray[np.uint8]:
    """Channels may come first, and floats run from 0 to 1."""
    pixels = pixels if pixels.shape[2] == 3 else pixels.transpose(1, 2, 0)
    if pixels.dtype.kind == "f" and pixels.min() >= 0 and pixels.max() <= 1:
        pixels = np.rint(pixels * 255).astype(np.uint8)
    if pixels.dtype != np.uint8:
        raise ValueError(f"the picture {key!r} is {pixels.dtype}; give uint8, or floats from 0 to 1")
    return np.ascontiguousarray(pixels)
