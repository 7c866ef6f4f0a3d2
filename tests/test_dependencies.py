"""Checks of the packages' structure that import-linter cannot make, and that it holds the arrows."""

import graphlib
import os
import re
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import grimp
import pytest

ROOT = Path(__file__).parents[1]
MEMBERS = {
    "fastdecode": "crates/fastdecode",
    "kinoloom.norm_stats": "packages/norm-stats",
    "kinoloom.runtime": "packages/runtime",
    "kinoloom.envs": "packages/envs",
    "kinoloom.data_io": "packages/data-io",
    "kinoloom.models": "packages/models",
    "kinoloom.train": "packages/train",
}
DISTRIBUTIONS = {
    "PIL": "pillow",
    "cv2": "opencv-python",
    "libero": "hf-libero",
    "ruamel": "ruamel-yaml",
    "fastdecode": "kinoloom-fastdecode",
}
USED_WITHOUT_AN_IMPORT = {"fastdecode": {"av", "numpy"}}  # Its Rust loads them.


def project(package):
    return tomllib.loads((ROOT / MEMBERS[package] / "pyproject.toml").read_text())["project"]


def source(package):
    (folder,) = (ROOT / MEMBERS[package]).glob(f"*/{package.replace('.', '/')}")
    return folder


def names(requirements):
    return {re.match(r"[\w-]+", line)[0] for line in requirements}


def distribution(module):
    top = "-".join(module.split(".")[: 2 if module.startswith("kinoloom.") else 1])
    return DISTRIBUTIONS.get(top, top.replace("_", "-"))


@pytest.fixture(scope="module")
def graph():
    """Every import, also those inside functions and under TYPE_CHECKING."""
    return grimp.build_graph(*MEMBERS, include_external_packages=True, cache_dir=None)


@pytest.mark.parametrize("package", MEMBERS)
def test_a_package_declares_what_it_imports_and_imports_what_it_requires(package, graph):
    modules = {package, *graph.find_descendants(package)}
    targets = set().union(*map(graph.find_modules_directly_imported_by, modules))
    imported = {distribution(each) for each in targets - sys.stdlib_module_names}
    table = project(package)
    required = names(table["dependencies"])
    optional = set().union(*map(names, table.get("optional-dependencies", {}).values()))
    assert imported <= {table["name"], *required, *optional}
    assert required <= imported | USED_WITHOUT_AN_IMPORT.get(package, set())


def test_train_asks_for_the_versions_that_it_is_tested_with():
    for line in project("kinoloom.train")["dependencies"]:
        (name,) = names([line])
        if name.startswith("kinoloom-"):
            assert f">={version(name).removesuffix('.0')}," in line


def test_no_modules_import_each_other_in_a_circle(graph):
    imports = {module: graph.find_modules_directly_imported_by(module) - {module} for module in graph.modules}
    graphlib.TopologicalSorter(imports).prepare()  # It raises an error that lists the circle.


@pytest.mark.parametrize("package", ["kinoloom.data_io", "kinoloom.train"])
def test_at_most_ten_modules_lie_outside_folders(package):
    assert len(list(source(package).glob("*.py"))) <= 10


def test_every_member_is_listed_and_shares_the_namespace():
    members = {str(path.parent.relative_to(ROOT)) for path in ROOT.glob("[cp]*/*/pyproject.toml")}
    assert members == set(MEMBERS.values())
    assert not list(ROOT.glob("packages/*/src/kinoloom/__init__.py"))


@pytest.mark.parametrize(
    ("package", "file", "planted"),
    [
        ("kinoloom.envs", "closed_loop.py", "kinoloom.data_io.episode"),
        ("kinoloom.data_io", "storage/indexes.py", "kinoloom.data_io.sampling.clips"),
        ("kinoloom.train", "recipes/wan/video.py", "kinoloom.train.loop.trainer"),
    ],
)
def test_an_import_against_an_arrow_fails_the_linter(package, file, planted, tmp_path):
    def lint():
        command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
        env = os.environ | {"PYTHONPATH": str(tmp_path), "COLUMNS": "500"}
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    for each in MEMBERS:
        ignore = shutil.ignore_patterns("__pycache__", "*.so")
        shutil.copytree(source(each), tmp_path.joinpath(*each.split(".")), ignore=ignore)
    shutil.copy(ROOT / ".importlinter", tmp_path)
    assert (clean := lint()).returncode == 0, clean.stdout

    path = tmp_path.joinpath(*package.split("."), file)
    path.write_text(f"{path.read_text()}\nimport {planted}\n")
    assert (broken := lint()).returncode == 1
    assert f"-> {planted}" in broken.stdout
