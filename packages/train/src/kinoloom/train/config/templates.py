"""The shipped configs, each made into one file that stands alone and keeps its comments."""

import difflib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any

import tomli_w
import tomlkit

from kinoloom.runtime.errors import UsageError
from kinoloom.runtime.terminal import printable

_SHIPPED = Path(__file__).with_name("shipped")
"""Links to `wan_i2v.toml` and to each file of `configs/`, which a build replaces by copies."""

DEFAULT = "wan_i2v"


@dataclass
class Template:
    heading: list[str] = field(default_factory=list)
    """The lines of the opening comment."""
    settings: dict[str, tuple[str, str]] = field(default_factory=dict)
    """For each dotted key, its value as TOML and its comment."""

    def set(self, key: str, value: object, comment: str = "") -> None:
        self.settings[key] = _as_toml(value), comment

    def drop(self, *keys: str) -> None:
        """Remove these keys or sections."""
        within = tuple(f"{key}." for key in keys)
        self.settings = {key: each for key, each in self.settings.items() if not f"{key}.".startswith(within)}

    def text(self) -> str:
        tables = {"": [f"# {_one_line(line)}".rstrip() for line in self.heading]}
        for key, (value, comment) in self.settings.items():
            table, _, name = key.rpartition(".")
            line = f"{name} = {value} # {_one_line(comment)}" if comment else f"{name} = {value}"
            tables.setdefault(table, [f"[{table}]"]).append(line)
        return "\n\n".join("\n".join(lines) for lines in tables.values()) + "\n"


def shipped() -> dict[str, Path]:
    paths = [_SHIPPED / f"{DEFAULT}.toml", *sorted(_SHIPPED.glob("configs/*.toml"))]
    return {path.stem: path for path in paths}


def find(name: str) -> Path:
    known, wanted = shipped(), Path(name.strip().lower()).name.removesuffix(".toml")
    if wanted not in known:
        (nearest,) = difflib.get_close_matches(wanted, known, n=1, cutoff=0)
        raise UsageError(
            f"no shipped config is called {name!r}; did you mean {nearest}? `train init --list` shows them"
        )
    return known[wanted]


def heading(path: Path) -> list[str]:
    lines = path.read_text(encoding="utf-8").splitlines()
    return [line.lstrip("# ") for line in takewhile(lambda line: line.startswith("#"), lines)]


def read(path: Path) -> Template:
    """A config with all that it extends written out."""
    document = tomlkit.parse(path.read_text(encoding="utf-8"))
    bases = document.pop("extends", [])
    template = Template(heading(path))
    for base in [bases] if isinstance(bases, str) else bases:
        inherited = read(path.parent / base)
        template.heading += [f"From {Path(base).name}:", *(f"  {line}" for line in inherited.heading)]
        template.settings |= inherited.settings
    template.settings |= dict(_settings(document))
    return template


def _settings(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, tuple[str, str]]]:
    for name, item in table.items():
        comment = item.trivia.comment.lstrip("# ") if hasattr(item, "trivia") else ""
        if isinstance(item, Mapping):
            for key, (value, own) in _settings(item, f"{prefix}{name}."):
                yield key, (value, own or comment)
                comment = ""  # That of an inline table goes to its first key.
        else:
            yield prefix + name, (tomlkit.item(item).as_string(), comment)


def _as_toml(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_as_toml, value))}]"
    return tomli_w.dumps({"value": value}).removeprefix("value = ").rstrip("\n")


def _one_line(text: str) -> str:
    """Spell out line breaks too, since a name from a dataset's files must not end a comment."""
    return printable(text).replace("\n", "\\n")
