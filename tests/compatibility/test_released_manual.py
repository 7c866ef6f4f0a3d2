"""What the manuals of earlier releases showed must still resolve or parse."""

import inspect
import pkgutil
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import gymnasium
import pytest
import reference

from kinoloom.train import load_config
from kinoloom.train.config.registry import config_class

ROOT = Path(__file__).parents[2]
PARSERS = reference.parsers()


@pytest.fixture(params=sorted(Path(__file__).parent.glob("released-*.toml")), ids=lambda path: path.stem)
def released(request):
    return tomllib.loads(request.param.read_text(encoding="utf-8"))


def is_instance_attribute(cls, name):
    """Whether the class annotates or assigns an attribute that only its instances have."""
    sources = (inspect.getsource(each) for each in cls.__mro__ if each.__module__.startswith("kinoloom."))
    return any(re.search(rf"^    {name}:|\bself\.{name}\b", source, re.MULTILINE) for source in sources)


def test_names_resolve_and_take_their_arguments(released):
    missing = []
    for line in released["names"]:
        name, *arguments = line.split()
        try:
            value = pkgutil.resolve_name(name)
        except AttributeError:
            parent, _, last = name.rpartition(".")
            owner = pkgutil.resolve_name(parent)
            if not (inspect.isclass(owner) and is_instance_attribute(owner, last)):
                missing.append(name)
            continue
        missing += [
            f"{name}({each})" for each in arguments if each not in inspect.signature(value).parameters
        ]
    assert missing == []


def test_submodules_come_with_their_package():
    """In a new process, since any import of a submodule would put it there."""
    code = "import kinoloom.train as t, kinoloom.data_io as d; t.config.Config, d.catalogue.lookup"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_environments_are_registered(released):
    for name in released["environments"]:
        gymnasium.make(f"kinoloom.data_io.environments:{name}").close()


def test_flags_and_their_choices_exist(released):
    for command, flags in released["flags"].items():
        actions = PARSERS[command]._option_string_actions
        for flag, *choices in map(str.split, flags):
            assert flag in actions, command
            assert set(choices) <= set(map(str, actions[flag].choices or choices)), (command, flag)


def test_command_lines_parse_and_their_configs_load(released, monkeypatch):
    monkeypatch.chdir(ROOT)
    for words in map(shlex.split, released["command_lines"]):
        length = 2 if " ".join(words[:2]) in PARSERS else 1
        arguments = PARSERS[" ".join(words[:length])].parse_args(words[length:])
        if str(getattr(arguments, "config", None)) in released["config_files"]:
            load_config(arguments.config, arguments.set)


def test_config_keys_exist(released):
    for recipes, keys in released["keys"].items():
        for recipe in recipes.split():
            rows = reference.rows(config_class(recipe, __file__))
            assert set(keys) <= {row.split("`")[1] for row in rows}, recipe


def test_configs_load(released, tmp_path):
    for name in ("wan_i2v.toml", "configs"):
        (tmp_path / name).symlink_to(ROOT / name)
    for name in released["config_files"]:
        load_config(tmp_path / name)
    for text in released["configs"]:
        (tmp_path / "shown.toml").write_text(text)
        load_config(tmp_path / "shown.toml")
