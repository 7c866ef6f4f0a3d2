"""Each package imports only what stands to its left, and only what it declares."""

import ast
import re
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAY_USE = {
    "crates/fastdecode": set(),
    "packages/norm-stats": set(),
    "packages/models": set(),
    "packages/data-io": {"fastdecode", "norm-stats"},
    "packages/train": {"fastdecode", "norm-stats", "data-io", "models"},
}
DISTRIBUTIONS = {"PIL": "pillow", "fastdecode": "kinoloom-fastdecode"}


def declared(member):
    project = tomllib.loads((ROOT / member / "pyproject.toml").read_text())["project"]
    lists = [project["dependencies"], *project.get("optional-dependencies", {}).values()]
    return {project["name"]} | {re.match(r"[\w-]+", line)[0] for each in lists for line in each}


def imported(member):
    modules = set()
    for path in [*(ROOT / member).glob("src/**/*.py"), *(ROOT / member).glob("python/**/*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                modules |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules |= {f"{node.module}.{alias.name}" for alias in node.names}
    tops = {"-".join(name.split(".")[: 2 if name.startswith("kinoloom.") else 1]) for name in modules}
    return {DISTRIBUTIONS.get(top, top.replace("_", "-")) for top in tops - sys.stdlib_module_names}


@pytest.mark.parametrize("member", MAY_USE)
def test_the_arrows_hold(member):
    assert imported(member) <= declared(member)
    ours = {name.removeprefix("kinoloom-") for name in declared(member) if name.startswith("kinoloom-")}
    assert ours - {Path(member).name} <= MAY_USE[member]


def test_every_member_is_listed_and_shares_the_namespace():
    members = {str(path.parent.relative_to(ROOT)) for path in ROOT.glob("[cp]*/*/pyproject.toml")}
    assert members == set(MAY_USE)
    assert not list(ROOT.glob("packages/*/src/kinoloom/__init__.py"))
