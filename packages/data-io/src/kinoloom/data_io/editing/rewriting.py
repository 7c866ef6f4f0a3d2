"""Changes one value in the text of an edit list. Every comment, and every other line, stays as it is."""

import re
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..meaning import as_toml, toml_key

_Key = tuple[str, ...]

_TOKEN = re.compile(
    r'"""(?:\\.|[^\\])*?"{3,5}|\'\'\'.*?\'{3,5}|"(?:\\.|[^"\\])*+"|\'[^\']*+\'|#[^\n]*+|[^"\'#\[\]{}=\n]++|.',
    re.DOTALL,
)


@dataclass(frozen=True)
class _Statement:
    """A header, a key with its value, or a line that has neither."""

    tokens: list[str]
    source: int
    """The number of the `[[source]]` that it follows, or -1."""
    table: _Key
    key: _Key | None
    """Both lead on from the source's table. A header's key is its table."""

    @property
    def text(self) -> str:
        return "".join(self.tokens)


def count_source_tables(text: str) -> int:
    """How many sources have a header of their own, as they need to be rewritten."""
    return 1 + max((each.source for each in _statements(text)), default=-1)


def rewritten(text: str, source: int, key: _Key, value: Any) -> str:
    """Valid TOML whose lines end in LF, with a source's `key` set to `value`, or removed if that is None.

    A removed line that has a comment becomes a comment.
    """
    statements = list(_statements(text))
    own = {
        n: (it.table, it.key) for n, it in enumerate(statements) if it.source == source and it.key is not None
    }
    for number, (table, name) in own.items():
        if name != table and name == key[:-1]:  # The key lies within an inline table.
            (inner,) = tomllib.loads(statements[number].text).values()
            inner = {_plain(each): it for each, it in inner.items()} | {key[-1]: value}
            key, value = name, {each: it for each, it in inner.items() if it is not None} or None
    old = [number for number, (_, name) in own.items() if name[: len(key)] == key]
    table = key[:-1] if any(table == key[:-1] for table, _ in own.values()) else ()
    start = f"{'.'.join(map(toml_key, key[len(table) :]))} = "
    lines = [_as_comment(it) if n in old else it.text for n, it in enumerate(statements)]
    if value is not None and len(old) == 1 and own[old[0]] == (table, key):
        lines[old[0]] = _replaced(statements[old[0]], start, value)
    elif value is not None:
        places = [n for n, (within, name) in own.items() if within == table and name != ("checksums",)]
        lines[places[-1]] += f"{start}{as_toml(value)}\n"
    return "".join(lines)


def _statements(text: str) -> Iterator[_Statement]:
    tokens, depth, source, table = list[str](), 0, -1, tuple[str, ...]()
    for token in _TOKEN.findall(text if text.endswith("\n") else text + "\n"):
        tokens.append(token)
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "\n" and not depth:
            key = None
            if (line := "".join(tokens).strip()).startswith("["):
                header = _key("".join(it for it in tokens if it[0] not in "[]#\n"))
                source += header == ("source",)
                key = table = header[1:]
            elif line and not line.startswith("#"):
                key = table + _key("".join(tokens[: tokens.index("=")]))
            yield _Statement(tokens, source, table, key)
            tokens = []


def _key(text: str) -> _Key:
    parts, tree = [], tomllib.loads(f"{text} = 0")
    while tree:
        ((part, tree),) = tree.items()
        parts.append(_plain(part))
    return tuple(parts)


def _plain(part: str) -> str:
    return str(int(part[:20])) if part.isdecimal() else part


def _as_comment(statement: _Statement) -> str:
    if not any(token.startswith("#") for token in statement.tokens):
        return ""
    return "".join(f"# {line}\n" for line in statement.text.split("\n")[:-1])


def _replaced(old: _Statement, start: str, value: Any) -> str:
    if old.tokens.count("\n") == 1:
        *code, last, _ = old.tokens
        spaces = code[-1][len(code[-1].rstrip()) :]
        return f"{start}{as_toml(value)}{spaces + last if last.startswith('#') else ''}\n"
    if isinstance(value, list) and all(isinstance(each, int) for each in value):
        return _renumbered(old.text, start, value)
    return f"{_as_comment(old)}{start}{as_toml(value)}\n"


def _renumbered(old: str, start: str, numbers: Sequence[int]) -> str:
    """A list of numbers that spans several lines, in which each comment stays beside its numbers."""
    rows = []
    for line in old.partition("[")[2].split("\n")[:-1]:
        code, mark, comment = line.partition("#")
        rows.append(([int(it, 0) for it in re.findall(r"[^\s,\]]+", code)], mark + comment))
    wanted = set(numbers)
    added = sorted(wanted.difference(*(listed for listed, _ in rows)), reverse=True)
    opening = "" if rows[0][0] else rows.pop(0)[1]
    closing = "" if rows[-1][0] else rows.pop()[1]
    lines = []
    for listed, comment in rows:
        while added and listed and added[-1] < listed[0]:
            lines.append(f"  {added.pop()},")
        if kept := [f"{number}," for number in listed if number in wanted]:
            lines.append(f"  {' '.join(kept)}  {comment}")
        elif comment:
            lines.append(f"  # {', '.join(map(str, listed))},  {comment}" if listed else f"  {comment}")
    lines = [f"{start}[  {opening}", *lines, *(f"  {number}," for number in added[::-1]), f"]  {closing}"]
    return "".join(f"{line.rstrip()}\n" for line in lines)
