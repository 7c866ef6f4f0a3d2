"""Lists what users may rely on: names in any `__all__`, the commands' options, and the keys of configs.

Run it to bring `public_interface.txt` up to date after an addition. It refuses to record a break.
"""

import argparse
import ast
import importlib
import inspect
import json
import pkgutil
import re
import sys
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel

from kinoloom.train.config import Config
from kinoloom.train.config.registry import RECIPES, config_class
from kinoloom.train.policy.policy import Policy

LISTING = Path(__file__).with_suffix(".txt")
PACKAGES = ["fastdecode", "kinoloom.norm_stats", "kinoloom.data_io", "kinoloom.models", "kinoloom.train"]
PROTOCOLS = {"__call__", "__contains__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__"}
SIGNATURE = re.compile(r"([\w.]+)(\(.*\))")
DEMANDS = {
    r"([\w.]+)\.\w+ is abstract": [r"\1("],
    r"(\$ .*) argument \d+ VALUE\+?": [r"\1 needs "],
    r"(config.*?: ).* is needed": [r"\1"],
    r"(config of \w+: )lacks (.*)": [r"\1", r"config: \2"],
}
"""New lines that break what exists, each with the beginnings of the pinned lines which show that it does."""


def listing():
    return [*python_names(), *options("train", "train"), *options("episodes", "data_io"), *config_keys()]


def breaks(pinned, present):
    """The pinned lines that no longer hold, and the new ones that ask more of existing programs."""
    signatures = dict(found.groups() for found in map(SIGNATURE.fullmatch, present) if found)
    broken = []
    for line in sorted(set(pinned) - set(present)):
        found = SIGNATURE.fullmatch(line)
        if not (found and found[1] in signatures and takes_every_call(found[2], signatures[found[1]])):
            broken.append(line)
    return broken + [line for line in sorted(set(present) - set(pinned)) if demands_more(line, pinned)]


def demands_more(line, pinned):
    for pattern, starts in DEMANDS.items():
        if found := re.fullmatch(pattern, line):
            return all(any(each.startswith(found.expand(start)) for each in pinned) for start in starts)
    return False


def takes_every_call(old, new):
    old, new = parameters(old), parameters(new)
    for name, (place, by_name, default) in old.items():
        if name not in new:
            return False
        new_place, new_by_name, new_default = new[name]
        if place not in (None, new_place) or by_name > new_by_name or default not in (None, new_default):
            return False
    return all(new[name][2] is not None for name in new.keys() - old.keys())


def parameters(signature):
    """For each name: its position, whether it may be named, and its default."""
    given = ast.parse(f"def f{signature}: pass").body[0].args
    ordered = [*given.posonlyargs, *given.args]
    defaults = [None] * (len(ordered) - len(given.defaults)) + given.defaults + given.kw_defaults
    found = {
        each.arg: (
            place if each in ordered else None,
            each not in given.posonlyargs,
            default and ast.unparse(default),
        )
        for place, (each, default) in enumerate(zip([*ordered, *given.kwonlyargs], defaults, strict=True))
    }
    return found | {mark: (None, False, "") for mark, on in (("*", given.vararg), ("**", given.kwarg)) if on}


def python_names():
    names = set()
    for package in PACKAGES:
        folder = Path(importlib.import_module(package).__file__).parent
        for path in (*folder.rglob("*.py"), *folder.rglob("__init__.pyi")):
            if re.search(r"^__all__\b", path.read_text("utf-8"), re.MULTILINE):
                parts = path.relative_to(folder).with_suffix("").parts
                names.add(".".join([package, *parts]).removesuffix(".__init__"))
    for module in map(importlib.import_module, sorted(names)):
        for name in sorted(module.__all__):
            yield from described(f"{module.__name__}.{name}", getattr(module, name))
    yield from members("kinoloom.train.load_policy.Policy", Policy)


def described(name, value):
    if not inspect.isclass(value) or get_origin(value):
        yield name + (signature_of(value) if inspect.isroutine(value) else "")
        return
    made_by_us = any(is_ours(base) and {"__init__", "__new__"} & set(vars(base)) for base in value.__mro__)
    yield name + (signature_of(value) if made_by_us else "()")
    for base in value.__mro__[1:]:
        if base.__module__ in ("builtins", "collections.abc") and base is not object:
            yield f"{name} is a {base.__name__}"
    yield from members(name, value)


def members(name, kind):
    ours = [base for base in kind.__mro__ if is_ours(base)]
    abstract = getattr(kind, "__abstractmethods__", ())
    for member in sorted({each for base in ours for each in (*vars(base), *inspect.get_annotations(base))}):
        if member in abstract:
            yield f"{name}.{member} is abstract"
        if member in PROTOCOLS:
            yield f"{name}.{member}"
        elif member in abstract or not member.startswith(("_", "model_config")):
            value = getattr(kind, member, None)
            is_method = inspect.isroutine(value) and callable(value)
            yield f"{name}.{member}" + (signature_of(value) if is_method else "")


def is_ours(kind):
    return kind.__module__.startswith(("kinoloom", "fastdecode"))


def signature_of(function):
    plain = []
    for each in inspect.signature(function).parameters.values():
        if each.name != "self":
            default = each.default if each.default is each.empty else Source(each.default)
            plain.append(each.replace(annotation=each.empty, default=default))
    return str(inspect.Signature(plain))


class Source:
    """A default as Python text, which is the same in every process."""

    def __init__(self, value):
        self.text = value.__name__ if inspect.isroutine(value) or inspect.isclass(value) else repr(value)

    def __repr__(self):
        return "..." if self.text.startswith("<") or self.text == "Ellipsis" else self.text


def options(program, package):
    commands = importlib.import_module(f"kinoloom.{package}.commands")
    for found in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{found.name}")
        if hasattr(module, "add_arguments"):
            module.add_arguments(parser := argparse.ArgumentParser(add_help=False))
            yield from options_of(f"$ {program} {found.name}".removesuffix(f" {program}"), parser._actions)


def options_of(command, actions):
    needed = [each.option_strings[0] for each in actions if each.required and each.option_strings]
    yield f"{command} needs {' '.join(needed) or 'no option'}"
    positionals = [each for each in actions if not each.option_strings]
    for action in actions:
        for name in action.option_strings or [f"argument {positionals.index(action) + 1}"]:
            values = {None: " VALUE", 0: ""}.get(action.nargs, f" VALUE{action.nargs}")
            default = "" if action.default in (None, []) or action.nargs == 0 else f" = {action.default}"
            yield f"{command} {name}{values}{default}"
            yield from (f"{command} {name} may be {choice}" for choice in action.choices or ())


def config_keys():
    shared = list(keys_of(Config))
    yield from (f"config: {line}" for line in shared)
    for recipe in RECIPES:
        schema = config_class(recipe, __file__)
        own = list(keys_of(schema))
        yield from (f"config of {recipe}: {line}" for line in own if line not in shared)
        yield from (f"config of {recipe}: lacks {line}" for line in shared if line not in own)
        for key, value in getattr(schema, "defaults", {}).items():
            yield f"config of {recipe}: sets {key} = {json.dumps(value)}"


def keys_of(schema, prefix=""):
    for name, field in schema.model_fields.items():
        kind, key = field.annotation, prefix + name
        if get_origin(kind) is dict and get_args(kind)[1] is not Any:
            kind, key = get_args(kind)[1], f"{key}.NAME"
        if inspect.isclass(kind) and not get_origin(kind) and issubclass(kind, BaseModel):
            yield from keys_of(kind, f"{key}.")
            continue
        fixed = not (field.is_required() or field.default_factory or field.default is None)
        yield f"{key} = {json.dumps(field.default)}" if fixed else key
        if field.is_required():
            yield f"{key} is needed"
        for each in (kind, *get_args(kind)):
            if get_origin(each) is Literal:
                yield from (f"{key} may be {json.dumps(choice)}" for choice in get_args(each))


if __name__ == "__main__":
    present = listing()
    if broken := breaks(LISTING.read_text("utf-8").splitlines() if LISTING.exists() else [], present):
        sys.exit("\n".join(["These are breaks:", *broken]))
    LISTING.write_text("".join(f"{line}\n" for line in present), "utf-8")
