"""Each package imports only what stands to its left, and only what it declares."""

import ast
import re
import sys
import tomllib
from importlib.util import resolve_name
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
LENT = {
    "kinoloom.data_io": "clips commands episode files frame_cache maze plugins program pytorch rows samples "
    "shards stamps storage survey terminal views",
    "kinoloom.models": "flow pretrained wan",
}
"""The inner modules that train imports. An older train must work with them, so they change with care."""
LOOP = "batches checkpoint ema jobs launch parallel run_folder saved saver stepper trackers trainer world"


def project(member):
    return tomllib.loads((ROOT / member / "pyproject.toml").read_text())["project"]


def names(requirements):
    return {re.match(r"[\w-]+", line)[0] for line in requirements}


def declared(member):
    table = project(member)
    extras = table.get("optional-dependencies", {}).values()
    return {table["name"]}.union(*map(names, [table["dependencies"], *extras]))


def imports(source, pattern="**/*.py"):
    """The full dotted name of all that the files under a folder of packages import."""
    for path in source.glob(pattern):
        package = ".".join(path.parent.relative_to(source).parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{module}.{alias.name}" for alias in node.names)


def imported(member):
    modules = [*imports(ROOT / member / "src"), *imports(ROOT / member / "python")]
    tops = {"-".join(name.split(".")[: 2 if name.startswith("kinoloom.") else 1]) for name in modules}
    return {DISTRIBUTIONS.get(top, top.replace("_", "-")) for top in tops - sys.stdlib_module_names}


def within(package, modules):
    """The modules of a package that these names lie in."""
    return {match[1] for name in modules if (match := re.match(rf"{package}\.(\w+)\.", name))}


@pytest.mark.parametrize("member", MAY_USE)
def test_the_arrows_hold(member):
    assert imported(member) <= declared(member)
    ours = {name.removeprefix("kinoloom-") for name in declared(member) if name.startswith("kinoloom-")}
    assert ours - {Path(member).name} <= MAY_USE[member]


@pytest.mark.parametrize(
    "member", sorted(MAY_USE.keys() - {"crates/fastdecode"})
)  # Its Rust does the importing.
def test_what_is_required_is_imported(member):
    assert names(project(member)["dependencies"]) <= imported(member)


def test_train_asks_for_the_versions_that_it_is_tested_with():
    for member in ("packages/norm-stats", "packages/models", "packages/data-io"):
        name, version = project(member)["name"], project(member)["version"].removesuffix(".0")
        (line,) = (each for each in project("packages/train")["dependencies"] if name in names([each]))
        assert f">={version}," in line


@pytest.mark.parametrize("package", LENT)
def test_train_uses_only_the_inner_modules_that_are_lent_to_it(package):
    assert within(package, imports(ROOT / "packages/train/src")) <= set(LENT[package].split())


def test_recipes_know_nothing_of_the_loop():
    used = within("kinoloom.train", imports(ROOT / "packages/train/src", "kinoloom/train/recipes/**/*.py"))
    assert "config" in used and not used & set(LOOP.split())


def test_every_member_is_listed_and_shares_the_namespace():
    members = {str(path.parent.relative_to(ROOT)) for path in ROOT.glob("[cp]*/*/pyproject.toml")}
    assert members == set(MAY_USE)
    assert not list(ROOT.glob("packages/*/src/kinoloom/__init__.py"))
