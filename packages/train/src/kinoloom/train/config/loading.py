"""From a TOML file, those that it extends and `--set` overrides, to a checked `Config`."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeGuard, get_args, get_origin

from pydantic import BaseModel, ValidationError

from kinoloom.data_io import DatasetError
from kinoloom.data_io.storage import as_path, is_remote
from kinoloom.runtime.errors import UsageError
from kinoloom.runtime.toml import MOST_DEPTH, parse_toml, read_toml

from ..checksums import require_unchanged_toml
from ..errors import require_version
from .buckets import inherited
from .faults import MOST_FAULTS, Setting, invalid_values, shown, unknown_key
from .registry import config_class
from .schema import Config, flatten
from .versions import CONFIG_VERSION, defaults_of

_BESIDE_A_STORED_CONFIG = ("checkpoints/step-*/checkpoint.json", "checkpoint.json", "policy.json")
_MOST_FILES = 100


def load_config(path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> Config:
    """Read a config and apply `key=value` overrides. Every path in the result is absolute, or a URL."""
    path = Path(path)
    settings = {"run.dir": Setting(f"runs/{path.stem}", str(path), Path.cwd())} | _read(path, (), [])
    covered: list[tuple[str, str, Setting]] = []
    overridden: dict[str, Setting] = {}
    for override in overrides:
        given = _parse_override(override)
        covered += [
            (name, key, setting)
            for name in _tables_in(given)
            for key, setting in (settings | overridden).items()
            if key.startswith(f"{name}.")
        ]
        overridden |= {key: Setting(value, "--set", Path.cwd()) for key, value in flatten(given).items()}
    settings = inherited(settings, overridden) | overridden
    version = _version(settings)
    if version == 1 and settings.get("data.buckets", Setting(None, "--set", path)).origin not in (
        "--set",
        str(path),
    ):
        del settings["data.buckets"]  # The shipped config that such a run extends has gained them since.
    recipe = settings.get("recipe", Setting(None, str(path), path))
    schema = config_class(recipe.value, recipe.origin)
    kinds = dict(_leaves(schema, list(settings)))
    for name, key, setting in covered:  # A table of free keys is one value, which `--set` replaces.
        if kinds.get(f"{name}.NAME") is Any and settings.get(key) is setting:
            del settings[key]
    for key, value in ({"version": version} | defaults_of(version)).items():
        if key in kinds and (key not in settings or settings[key].value is None):
            settings[key] = Setting(value, str(path), path.parent)
    if unknown := [key for key in settings if key not in kinds][:MOST_FAULTS]:
        raise UsageError("\n".join(unknown_key(key[:200], settings[key], list(kinds)) for key in unknown))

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
                    f"{setting.origin}: {key} = {shown(value)} cannot be a path here ({error})"
                ) from None
        if value is not None:
            *tables, name = key.split(".")
            table = tree
            for each in tables:
                if not isinstance(table := table.setdefault(each, {}), dict):
                    raise UsageError(f"{setting.origin}: {key} lies in a key that has a value; remove one")
            table[name] = value
    try:
        return schema.model_validate(tree)
    except ValidationError as error:
        raise UsageError("\n".join(invalid_values(error, settings, path))) from None


def _is_path(value: str, kind: Any, base: Path) -> bool:
    """Where a setting takes a name too, the value is a path only if that folder exists."""
    if Path not in (kind, *get_args(kind)) or not value.strip():
        return False
    return str not in get_args(kind) or os.path.isdir(base / os.path.expanduser(value))  # noqa: PTH111, PTH112


def _version(settings: dict[str, Setting]) -> int:
    """The version that the config states, or else that of the run that it would resume, or else today's."""
    stated = settings.get("version")
    if stated is None or stated.value is None:
        stated = _version_of_run(settings["run.dir"])
        if stated is None:
            return CONFIG_VERSION
    if not re.fullmatch("[1-9][0-9]{0,8}", str(stated.value)):
        raise UsageError(
            f"{stated.origin}: version = {stated.value!r:.50}; use 1 to {CONFIG_VERSION}, or remove it"
        )
    require_version(stated.origin, int(stated.value), CONFIG_VERSION)
    return int(stated.value)


def _version_of_run(folder: Setting) -> Setting | None:
    """The version of a run that has a checkpoint. Each of its configs says it, and one may be damaged."""
    unreadable = (OSError, ValueError, UsageError)  # Whoever goes on to use the folder says what is amiss.
    with suppress(*unreadable):
        run = folder.base / os.path.expanduser(str(folder.value))  # noqa: PTH111
        stored = sorted(run.glob("checkpoints/step-*/config.toml"), reverse=True)
        for path in [run / "config.toml", *stored] if stored else []:
            with suppress(*unreadable):
                if "recipe" in (settings := _read(path, (), [])):
                    return settings.get("version")
    return None


def _read(path: Path, chain: tuple[Path, ...], files: list[Path]) -> dict[str, Setting]:
    """`chain` has the configs that lead to this one, and `files` gathers all that are read."""
    named_by = f" (extended by {chain[-1]})" if chain else ""
    files.append(path)
    if len(files) > _MOST_FILES:
        raise UsageError(f"{files[0]} extends more than {_MOST_FILES} configs in all; merge some")
    if os.path.realpath(path) in map(os.path.realpath, chain):
        raise UsageError(f"{path}{named_by} extends itself; remove one `extends`")
    try:
        tree = read_toml(path)
    except OSError as error:
        from .templates import shipped

        remedy = "give a TOML file"
        if isinstance(error, FileNotFoundError) and path.stem in shipped():
            remedy += f", or write this one with `train init --from {path.stem}`"
        raise UsageError(f"{path}{named_by} cannot be read ({error.strerror}); {remedy}") from None
    if path.name == "config.toml" and any(any(path.parent.glob(name)) for name in _BESIDE_A_STORED_CONFIG):
        require_unchanged_toml(path)
        tree.setdefault("version", 1)  # The first version did not state itself.
    bases = tree.pop("extends", [])
    settings: dict[str, Setting] = {}
    for base in bases if isinstance(bases, list) else [bases]:
        if not isinstance(base, str) or "\0" in base or len(base) > 4096:
            raise UsageError(f"{path}: extends is {base!r:.99}; give the path of a config, or a list of them")
        settings |= _read(path.parent / os.path.expanduser(base), (*chain, path), files)  # noqa: PTH111
    own = {key: Setting(value, str(path), path.parent) for key, value in flatten(tree).items()}
    return inherited(settings, own) | own


def _parse_override(override: str) -> dict[str, Any]:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not equals or not key:
        raise UsageError(f"--set {override:.200}: write it as key=value, such as train.steps=100")
    if key.count(".") >= MOST_DEPTH:
        raise UsageError(f"--set {override:.200}: the key has more than {MOST_DEPTH} parts; shorten it")
    # A bare word stays text, for the schema to convert: a folder called 2026 is not a number.
    value: Any = None if text.lower() == "none" else text
    if text.startswith(("[", "{", '"', "'")):
        try:
            value = parse_toml(f"value = {text}")["value"]
        except ValueError:
            raise UsageError(
                f"--set {override:.200}: the value is not valid TOML; write a list as [1, 2]"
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
