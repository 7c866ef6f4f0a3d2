"""The commands import only what they use. `benchmarks/startup.py` times them."""

import importlib
import json
import subprocess
import sys

import pytest

from kinoloom import data_io
from kinoloom.data_io import tabletop

PROBE = """
import contextlib, importlib, io, json, sys

main = importlib.import_module(sys.argv[1]).main
for words in json.loads(sys.argv[2]):
    with contextlib.redirect_stdout(io.StringIO()) as shown:
        try:
            status = main(words)
        except SystemExit as end:
            status = end.code
    assert not status and shown.getvalue(), words
print(*sys.modules)
"""


def imported_by(package, *commands):
    words = [sys.executable, "-c", PROBE, f"kinoloom.{package}.cli", json.dumps(commands)]
    return set(subprocess.run(words, stdout=subprocess.PIPE, text=True, check=True).stdout.split())


@pytest.mark.parametrize("package", ["train", "data_io"])
def test_help_needs_no_torch(package):
    commands = importlib.import_module(f"kinoloom.{package}.cli").PROGRAM.commands
    modules = imported_by(package, ["--help"], *([name, "--help"] for name in commands))
    assert {f"kinoloom.{package}.commands.{name}" for name in commands} <= modules
    assert "torch" not in modules


def test_the_list_of_commands_needs_no_numpy():
    assert "numpy" not in imported_by("data_io", ["--help"])


def test_inspect_imports_no_library_of_another_job(tmp_path):
    tabletop.generate(tmp_path / "episodes", 2, size=16)
    modules = imported_by("data_io", ["inspect", str(tmp_path / "episodes")])
    assert "pyarrow.parquet" in modules
    slow = {"torch", "av", "h5py", "PIL", "rich", "gymnasium", "fsspec", "aiohttp", "huggingface_hub"}
    assert not modules & {*slow, "multiprocessing", "pyarrow.compute", "importlib.metadata"}


def test_every_late_name_can_be_had():
    assert "open_dataset" in data_io.__all__
    assert all(getattr(data_io, name) is not None and name in dir(data_io) for name in data_io.__all__)
