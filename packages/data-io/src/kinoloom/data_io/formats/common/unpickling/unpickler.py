"""An interpreter of pickle's binary protocols that can only build data.

`pickle.Unpickler` with its own `find_class` is not enough: it lets a file set attributes on whatever is
allowed, take gigabytes with a memo index, and crash or stall the process by hashing nested tuples.
"""

import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from .sources import ByteSource, ByteSpan

MAX_INSTRUCTIONS = 10_000_000
"""The most that one file may run, which bounds time and memory. A step of RLBench takes about 500."""

_INLINE_BYTES = 4096
"""Byte strings longer than this stay in the source, as `ByteSpan`s."""
_WINDOW_BYTES = 1 << 16
_TEXT_BYTES_PER_INSTRUCTION = 32
_KEY_TYPES = frozenset({str, bytes, int, float, bool, type(None)})

# `pickletools` documents the opcodes. The first two tables give the bytes of the length that follows each.
_TEXTS = {0x8C: 1, 0x58: 4, 0x8D: 8}
_BYTES = {0x43: 1, 0x42: 4, 0x8E: 8, 0x96: 8}
_CONSTANTS = {0x4E: None, 0x88: True, 0x89: False, 0x29: ()}
_CONTAINERS: dict[int, Callable[[], object]] = {0x7D: dict, 0x5D: list, 0x8F: set}
_ARGUMENT_BYTES = dict.fromkeys(b"hKq\x80\x8a", 1) | dict.fromkeys(b"Jjr", 4) | {0x4D: 2, 0x47: 8, 0x95: 8}


class UnsafePickle(Exception):
    """A pickle asks for more than plain data. The message continues "it ..."."""


@dataclass(frozen=True, eq=False)
class Allowed:
    """What stands in for a class or function that a file names. It is all that a file can call."""

    call: Callable[..., Any] | None = None
    """Takes the unpickler and then the file's arguments."""
    meaning: object = None


@dataclass(eq=False, slots=True)
class Unfinished:
    """An object that awaits its state. It is all that a file can give a state to."""

    finish: Callable[[Any], Any]
    memo_index: int = -1


@dataclass(frozen=True, eq=False, repr=False)
class PickledObject:
    """The attributes of an instance of an allowed class."""

    class_name: str
    fields: dict[Any, Any]


def object_class(name: str) -> Allowed:
    def finish(state: Any) -> PickledObject:
        if type(state) is not dict:
            raise ValueError(f"the state of a {name} is no dict")
        return PickledObject(name, state)

    return Allowed(lambda unpickler: Unfinished(finish))


class Unpickler:
    """Runs the pickles in `source`, which may name only the `names`."""

    def __init__(
        self,
        source: ByteSource,
        names: Mapping[str, Allowed],
        *,
        persistent: Callable[[Any], Any] | None = None,
        within: "Unpickler | None" = None,
    ) -> None:
        self._source, self._names, self._persistent = source, names, persistent
        self._budget: Iterator[int] = within._budget if within else iter(range(MAX_INSTRUCTIONS))
        self.position = 0
        """Where the next pickle starts."""

    def charge_text(self, size: int) -> None:
        """Count text that is about to be copied against the limit."""
        if next(islice(self._budget, size // _TEXT_BYTES_PER_INSTRUCTION, None), None) is None:
            raise UnsafePickle("holds more text than any data file would")

    def load(self) -> Any:
        """Run one pickle. The opcodes are tested in the order of how often they occur."""
        source, number = self._source, int.from_bytes
        stack: list[Any] = []
        outer: list[list[Any]] = []
        memo: dict[int, Any] = {}
        base, window, at, refill_at = self.position, b"", 0, -1
        for _ in self._budget:
            if at > refill_at:
                base, at = base + at, 0
                if base >= source.size:
                    raise EOFError
                window = bytes(source.read(base, min(_WINDOW_BYTES, source.size - base)))
                refill_at = len(window) - (1 if base + len(window) == source.size else 2 * _INLINE_BYTES)
            op = window[at]
            at += 1
            if op == 0x94:  # MEMOIZE
                memo[len(memo)] = stack[-1]
            elif op == 0x68 and at < len(window):  # BINGET
                stack.append(memo[window[at]])
                at += 1
            elif op == 0x4B and at < len(window):  # BININT1
                stack.append(window[at])
                at += 1
            elif 0x85 <= op <= 0x87:  # TUPLE1 to TUPLE3
                stack[0x84 - op :] = [tuple(stack[0x84 - op :])]
            elif op in _CONSTANTS:
                stack.append(_CONSTANTS[op])
            elif op == 0x28:  # MARK
                outer.append(stack)
                stack = []
            elif op == 0x74:  # TUPLE
                items, stack = stack, outer.pop()
                stack.append(tuple(items))
            elif op in (0x52, 0x81):  # REDUCE, NEWOBJ
                arguments, function = stack.pop(), stack[-1]
                if type(function) is not Allowed or not function.call or type(arguments) is not tuple:
                    raise UnsafePickle("calls something that is no allowed class")
                stack[-1] = made = function.call(self, *arguments)
                if type(made) is Unfinished:
                    made.memo_index = len(memo)
            elif op == 0x62:  # BUILD
                state, target = stack.pop(), stack[-1]
                if type(target) is not Unfinished:
                    raise UnsafePickle("sets attributes of something that takes none")
                stack[-1] = target.finish(state)
                if memo.get(index := target.memo_index) is target:
                    memo[index] = stack[-1]
            elif width := _BYTES.get(op) or _TEXTS.get(op):
                size = number(window[at : at + width], "little")
                at += width + size
                if base + at > source.size:
                    raise EOFError
                if size <= _INLINE_BYTES:
                    data = window[at - size : at]
                    stack.append(data if op in _BYTES else data.decode(errors="surrogatepass"))
                elif op in _BYTES:
                    stack.append(ByteSpan(source, base + at - size, size))
                else:
                    self.charge_text(size)
                    stack.append(str(source.read(base + at - size, size), errors="surrogatepass"))
            elif at + _ARGUMENT_BYTES.get(op, 0) > len(window):
                raise EOFError
            elif op in (0x71, 0x72):  # BINPUT, LONG_BINPUT
                width = _ARGUMENT_BYTES[op]
                memo[number(window[at : at + width], "little")] = stack[-1]
                at += width
            elif op == 0x6A:  # LONG_BINGET
                stack.append(memo[number(window[at : at + 4], "little")])
                at += 4
            elif op == 0x47:  # BINFLOAT
                stack.append(struct.unpack_from(">d", window, at)[0])
                at += 8
            elif op in (0x4D, 0x4A):  # BININT2, BININT
                width = _ARGUMENT_BYTES[op]
                stack.append(number(window[at : at + width], "little", signed=op == 0x4A))
                at += width
            elif op == 0x8A:  # LONG1
                stack.append(number(window[at + 1 : at + 1 + window[at]], "little", signed=True))
                at += 1 + window[at]
            elif op in _CONTAINERS:
                stack.append(_CONTAINERS[op]())
            elif op in (0x75, 0x65, 0x90):  # SETITEMS, APPENDS, ADDITEMS
                items, stack = stack, outer.pop()
                _fill(stack[-1], items)
            elif op in (0x73, 0x61):  # SETITEM, APPEND
                count = 2 if op == 0x73 else 1
                _fill(stack[-1 - count], stack[-count:])
                del stack[-count:]
            elif op == 0x93:  # STACK_GLOBAL
                stack[-2:] = [self._look_up(*stack[-2:])]
            elif op in (0x63, 0x69):  # GLOBAL, INST
                parts = window[at : at + _INLINE_BYTES].split(b"\n", 2)[:-1]
                if len(parts) < 2:
                    raise EOFError
                stack.append(self._look_up(*(part.decode() for part in parts)))
                at += len(parts[0]) + len(parts[1]) + 2
            elif op == 0x51 and self._persistent:  # BINPERSID
                stack[-1] = self._persistent(stack[-1])
            elif op in (0x80, 0x95):  # PROTO, FRAME
                at += _ARGUMENT_BYTES[op]
            elif op == 0x2E:  # STOP
                self.position = base + at
                return stack.pop()
            else:
                raise ValueError(f"byte {base + at - 1} is no instruction of a binary pickle of data")
        raise UnsafePickle(f"takes more than {MAX_INSTRUCTIONS:,} instructions")

    def _look_up(self, module: object, name: object) -> Allowed:
        if type(module) is not str or type(name) is not str:
            raise ValueError("the name of a class is no text")
        full = f"{module[:200]}.{name[:200]}"
        if full not in self._names:
            raise UnsafePickle(f"names {full}, which is not an allowed data class")
        return self._names[full]


def _fill(container: object, items: list[Any]) -> None:
    if type(container) is list:
        container.extend(items)
        return
    keys = items[::2] if type(container) is dict else items
    # Tuples can take for ever to hash, and long integers can be made to collide.
    kinds = set(map(type, keys))
    if not kinds <= _KEY_TYPES or (int in kinds and any(type(k) is int and abs(k) >> 64 for k in keys)):
        raise UnsafePickle("has a key that is neither text nor a small number")
    if type(container) is dict:
        container.update(zip(keys, items[1::2], strict=True))
    elif type(container) is set:
        container.update(keys)
    else:
        raise UnsafePickle("adds items to something that is no container")
