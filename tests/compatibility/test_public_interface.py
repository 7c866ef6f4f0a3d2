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
