import subprocess
import sys

import pytest
from public_interface import LISTING, breaks, listing

PINNED = LISTING.read_text("utf-8").splitlines()


@pytest.fixture(scope="module")
def present():
    return listing()


def test_all_that_is_public_still_holds(present):
    assert breaks(PINNED, present) == []


def test_additions_are_deliberate(present):
    added = sorted(set(present) - set(PINNED))
    assert added == [], "if these are to stay for good, run tests/compatibility/public_interface.py"


@pytest.mark.parametrize(
    ("now", "holds"),
    [
        ("m.f(a, b=1, *, c=2, d=3)", True),
        ("m.f(a, b=1, c=2)", True),
        ("m.f(a=0, b=1, *, c=2)", True),
        ("m.f(a, b=1, *, c=2, d)", False),
        ("m.f(a, d=0, b=1, *, c=2)", False),
        ("m.f(a, *, b=1, c=2)", False),
        ("m.f(a, /, b=1, *, c=2)", False),
        ("m.f(a, b=2, *, c=2)", False),
        ("m.f(a, b, *, c=2)", False),
        ("m.f(x, b=1, *, c=2)", False),
        ("m.g(a, b=1, *, c=2)", False),
        ("m.f", False),
    ],
)
def test_a_break_is_told_from_an_addition(now, holds):
    assert (not breaks(["m.f(a, b=1, *, c=2)"], [now])) == holds


@pytest.mark.parametrize(
    ("added", "holds"),
    [
        ("kinoloom.data_io.Episode.sound is abstract", False),
        ("kinoloom.data_io.Microphone.sound is abstract", True),
        ("$ episodes check argument 2 VALUE", False),
        ("$ episodes check argument 2 VALUE?", True),
        ("$ episodes listen argument 1 VALUE", True),
        ("config: train.volume is needed", False),
        ("config of wan_i2v: model.volume is needed", False),
        ("config of listening: model.volume is needed", True),
        ("config of wan_i2v: lacks run.seed = 0", False),
        ("config of listening: lacks run.seed = 0", True),
    ],
)
def test_an_addition_that_asks_more_is_a_break(added, holds):
    assert (not breaks(PINNED, [*PINNED, added])) == holds


def test_public_submodules_come_with_their_package():
    """In a new process, since any import of a submodule would put it there."""
    code = "import kinoloom.train as t, kinoloom.data_io as d; t.config.Config, d.catalogue.lookup"
    subprocess.run([sys.executable, "-c", code], check=True)
