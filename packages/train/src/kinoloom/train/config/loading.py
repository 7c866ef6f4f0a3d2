"""From a TOML file, those that it extends and `--set` overrides, to a checked `Config`."""

import difflib
import os
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeGuard, get_args, get_origin

from pydantic import BaseModel, ValidationError

from kinoloom.data_io import DatasetError
from kinoloom.data_io.storage import as_path, is_remote
from kinoloom.runtime.errors import UsageError
from kinoloom.runtime.text import decode_text

from ..errors import require_version
from .registry import config_class
from .schema import Config, flatten
from .versions import CONFIG_VERSION, defaults_of

_BESIDE_A_STORED_CONFIG = ("checkpoints/step-*/checkpoint.json", "checkpoint.json", "policy.json")


@dataclass(frozen=True)
class _Setting:
    value: Any
    origin: str
    base: Path
    """The folder that a relative path starts from."""


def load_config(path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> Config:
    """Read a config and apply `key=value` overrides. Every path in the result is absolute, or a URL."""
    path = Path(path)
    settings = {"run.dir": _Setting(f"runs/{path.stem}", str(path), Path.cwd())} | _read(path, ())
    covered: list[tuple[str, str, _Setting]] = []
    for override in overrides:
        given = _parse_override(override)
        covered += [
            (name, key, setting)
            for name in _tables_in(given)
            for key, setting in settings.items()
            if key.startswith(f"{name}.")
        ]
        settings |= {key: _Setting(value, "--set", Path.cwd()) for key, value in flatten(given).items()}
    version = _version(settings)
    recipe = settings.get("recipe", _Setting(None, str(path), path))
    schema = config_class(recipe.value, recipe.origin)
    kinds = dict(_leaves(schema, list(settings)))
    for name, key, setting in covered:  # A table of free keys is one value, which `--set` replaces.
        if kinds.get(f"{name}.NAME") is Any and settings.get(key) is setting:
            del settings[key]
    for key, value in ({"version": version} | defaults_of(version)).items():
        if key in kinds and (key not in settings or settings[key].value is None):
            settings[key] = _Setting(value, str(path), path.parent)
    if unknown := [
        _unknown(key, setting, list(kinds)) for key, setting in settings.items() if key not in kinds
    ]:
        raise UsageError("\n".join(unknown))

    tree: dict[str, Any] = {}
    for key, setting in settings.items():
        value = setting.value
        if isinstance(value, str) and _is_path(value, kinds[key], setting.base):
            try:
                value = str(as_path(value)) if is_remote(value) else value  # file:// gives a path.
                if not is_remote(value):
                    value = os.path.realpath(setting.base / os.path.expanduser(value))  # noqa: PTH111
            except DatasetError as error:  # Without the value, which may hold a password.
                raise UsageError(f"{setting.origin}: {key}: {error}") from None
            except ValueError as error:
                raise UsageError(
                    f"{setting.origin}: {key} = {value!r} cannot be a path here ({error})"
                ) from None
        if value is not None:
            *tables, name = key.split(".")
            table = tree
            for each in tables:
                table = table.setdefault(each, {})
            table[name] = value
    try:
        return schema.model_validate(tree)
    except ValidationError as error:
        raise UsageError("\n".join(_invalid(each, settings, path) for each in error.errors())) from None


def _is_path(value: str, kind: Any, base: Path) -> bool:
    """Where a setting takes a name too, the value is a path only if that folder exists."""
    if Path not in (kind, *get_args(kind)) or not value.strip():
        return False
    return str not in get_args(kind) or os.path.isdir(base / os.path.expanduser(value))  # noqa: PTH111, PTH112


def _version(settings: dict[str, _Setting]) -> int:
    """The version that the config states, or else that of the run that it would resume, or else today's."""
    stated = settings.get("version")
    if stated is None or stated.value is None:
        stated = _version_of_run(settings["run.dir"])
        if stated is None:
            return CONFIG_VERSION
    if not str(stated.value).isdecimal() or not int(stated.value):
        raise UsageError(
            f"{stated.origin}: version = {stated.value!r}; use 1 to {CONFIG_VERSION}, or remove it"
        )
    require_version(stated.origin, int(stated.value), CONFIG_VERSION)
    return int(stated.value)


def _version_of_run(folder: _Setting) -> _Setting | None:
    """The version of a run's newest checkpoint, if it has one."""
    with suppress(OSError, ValueError, UsageError):  # Whoever goes on to use the folder says what is amiss.
        run = folder.base / os.path.expanduser(str(folder.value))  # noqa: PTH111
        return _read(max(run.glob("checkpoints/step-*/config.toml")), ()).get("version")
    return None


def _read(path: Path, chain: tuple[Path, ...]) -> dict[str, _Setting]:
    named_by = f" (extended by {chain[-1]})" if chain else ""
    if any(path.resolve() == other.resolve() for other in chain):
        raise UsageError(f"{path}{named_by} extends itself; remove one `extends`")
    try:
        text = decode_text(path.read_bytes(), path)
        tree = tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except OSError as error:
        from .templates import shipped

        remedy = "give a TOML file"
        if isinstance(error, FileNotFoundError) and path.stem in shipped():
            remedy += f", or write this one with `train init --from {path.stem}`"
        raise UsageError(f"{path}{named_by} cannot be read ({error.strerror}); {remedy}") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}; correct it") from None
    if path.name == "config.toml" and any(any(path.parent.glob(name)) for name in _BESIDE_A_STORED_CONFIG):
        tree.setdefault("version", 1)  # The first version did not state itself.
    bases = tree.pop("extends", [])
    settings: dict[str, _Setting] = {}
    for base in bases if isinstance(bases, list) else [bases]:
        if not isinstance(base, str):
            raise UsageError(f"{path}: extends is {base!r}; give the path of a config, or a list of them")
        settings |= _read(path.parent / os.path.expanduser(base), (*chain, path))  # noqa: PTH111
    return settings | {key: _Setting(value, str(path), path.parent) for key, value in flatten(tree).items()}


def _parse_override(override: str) -> dict[str, Any]:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not equals or not key:
        raise UsageError(f"--set {override}: write it as key=value, such as train.steps=100")
    # A bare word stays text, for the schema to convert: a folder called 2026 is not a number.
    value: Any = None if text.lower() == "none" else text
    if text.startswith(("[", "{", '"', "'")):
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            raise UsageError(
                f"--set {override}: the value is not valid TOML; write a list as [1, 2]"
            ) from None
    return {key: value}


def _tables_in(tree: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield prefix + key
            yield from _tables_in(value, f"{prefix}{key}.")


def _leaves(schema: type[BaseModel], given: list[str], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each key with its type. Where the user names the sections, they are those of the `given` keys."""
    for name, field in schema.model_fields.items():
        kind, within = field.annotation, f"{prefix}{name}."
        if get_origin(kind) is dict and _is_section(section := get_args(kind)[1]):
            named = {key.removeprefix(within).partition(".")[0] for key in given if key.startswith(within)}
            for each in sorted(named) or ["NAME"]:
                yield from _leaves(section, given, f"{within}{each}.")
        elif get_origin(kind) is dict:
            yield from ((key, Any) for key in [*given, f"{within}NAME"] if key.startswith(within))
        elif _is_section(kind):
            yield from _leaves(kind, given, within)
        else:
            yield prefix + name, kind


def _is_section(kind: Any) -> TypeGuard[type[BaseModel]]:
    return isinstance(kind, type) and issubclass(kind, BaseModel)


def _unknown(key: str, setting: _Setting, known: list[str]) -> str:
    if inside := [each for each in known if each.startswith(f"{key}.")]:
        return f"{setting.origin}: {key} is a section; set one of its keys, such as {inside[0]}"

    def likeness(other: str) -> float:
        pairs = (key.lower(), other), (key.lower().rpartition(".")[2], other.rpartition(".")[2])
        return sum(difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs)

    return f"{setting.origin}: unknown key {key}; did you mean {max([*known, 'extends'], key=likeness)}?"


def _invalid(error: Any, settings: dict[str, _Setting], path: Path) -> str:
    key = ".".join(part for part in error["loc"] if isinstance(part, str))
    key = next((each for each in settings if key.startswith(f"{each}.")), key)  # Less a union's member.
    reason = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    reason = reason.replace("should be a valid tuple", "should be a list")
    if key in settings:
        return f"{settings[key].origin}: {key} = {settings[key].value!r}: {reason}"
    return f"{path}: {key}: {reason}" if key else f"{path}: {reason}"
