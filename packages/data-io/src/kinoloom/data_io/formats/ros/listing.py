"""What opening a folder of bags must know. It is cached, so a second opening reads no bag."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from kinoloom.runtime.terminal import progress

from ...errors import DatasetError
from ...meaning import Stated, as_toml
from ...storage.indexes import Arrays, cached_index
from .contents import VERSION, Contents, as_arrays, contents_of, from_arrays
from .finding import Bag
from .pictures import UNITS_M, UNORDERED
from .plan import Census, Plan, commonest, make_plan
from .roles import Role
from .steps import steps_of

_SETTINGS = ("topics", "joints", "hold", "task", "definitions", "fps", "state", "action", "executed", "depth")
"""Those that the listing depends on."""
_SILENT_BYTES = 1 << 30
_NAMED_BAGS = 5


@dataclass
class Listing:
    plan: Plan
    roles: dict[str, Role]
    encodings: dict[str, str]
    labels: dict[str, list[str]]
    texts: list[str]
    columns: list[str] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    """For each bag, why it has no steps, or ""."""
    lacks: list[dict[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    may_pass: bool = False


def listing_of(root: Path, bags: Sequence[Bag], stated: Stated) -> Listing:
    settings = json.dumps({key: stated[key] for key in _SETTINGS if key in stated}, sort_keys=True)

    def build() -> Arrays:
        return as_arrays(_list(root, bags, stated))

    keys = (text for bag in bags for text in (str(bag.path), *bag.fingerprints()))
    kind = f"ros-listing-{VERSION}-{xxh3_64_hexdigest(settings.encode())}"
    table = from_arrays(cached_index(kind, root, keys, build, lambda it: not from_arrays(it)["may_pass"]))
    roles = {key: Role(*each) for key, each in table["roles"].items()}
    return Listing(**table | {"plan": Plan(**table["plan"]), "roles": roles})


def _list(root: Path, bags: Sequence[Bag], stated: Stated) -> Listing:
    census, faults = Census(), list[str]()
    for found in _each(root, bags, stated):
        census.add(found)
        faults += filter(None, [found.fault])
    if not census.bags:
        reasons = (
            "; ".join(_passed_over(census.unread | dict.fromkeys(census.texts, "text"))) or "it is empty"
        )
        raise DatasetError(faults[0] if faults else f"{root} has no camera and no numbers: {reasons}")
    plan, roles = make_plan(census, stated, root)
    if not plan.needed and not plan.columns:
        raise DatasetError(f"the bags of {root} have no topic in common; choose `topics` in an edit list")
    if not plan.fps:
        raise DatasetError(f"{root} has too few messages to tell a rate; state `fps` in an edit list")
    encodings = {name: commonest(census.encodings[name]) for name in (*plan.cameras, *plan.depth_cameras)}
    labels = {name: own for name in plan.columns if (own := plan.joints.get(name, census.usual(name).labels))}
    listing = Listing(plan, roles, encodings, labels, list(census.texts))
    notes: dict[str, list[str]] = defaultdict(list)
    for bag in bags:
        found = contents_of(bag, stated.get("definitions", {}))
        try:
            steps = steps_of(found, plan, bag.path)
            length, fault, lacks, own = len(steps.times_s), "", steps.lacks, steps.notes
        except DatasetError as error:
            length, fault, lacks, own = (
                1,
                str(error),
                {},
                [*found.notes, "cannot be read, and counts as one step"],
            )
        listing.lengths.append(length)
        listing.faults.append(fault)
        listing.lacks.append(lacks)
        listing.may_pass |= found.may_pass
        for note in (*own, *(lacks[name] for name in plan.needed if name in lacks)):
            notes[note].append(name_of(bag, root))
    if all(listing.faults):
        raise DatasetError(listing.faults[0])
    lacking = Counter(name for lacks in listing.lacks for name in lacks if name not in plan.needed)
    listing.columns = [name for name in plan.columns if 2 * lacking[name] <= listing.faults.count("")]
    listing.notes = [*_left_out(census, listing, stated), *(f"{_some(of)}: {it}" for it, of in notes.items())]
    return listing


def name_of(bag: Bag, root: Path) -> str:
    return "/".join(bag.path.parts[len(root.parts) :]) or root.name


def _each(root: Path, bags: Sequence[Bag], stated: Stated) -> Iterator[Contents]:
    sizes = (file.stat().st_size for bag in bags for file in bag.files if file.is_file())
    with progress(f"Indexing {root}", len(bags), show=sum(sizes) > _SILENT_BYTES) as advance:
        for done, bag in enumerate(bags, 1):
            yield contents_of(bag, stated.get("definitions", {}))
            advance(done, "")


def _left_out(census: Census, listing: Listing, stated: Stated) -> Iterator[str]:
    plan, topics = listing.plan, census.topics()
    reasons = {name: why for name, why in census.unread.items() if name not in (*topics, *census.texts)}
    reasons |= {name: "text that `task` does not name" for name in census.texts if name != plan.task_topic}
    for name in (*census.encodings, *census.columns):
        topic = census.columns[name][0].topic if name in census.columns else name
        if "topics" in stated and topic not in stated["topics"] and name not in plan.columns:
            reasons[topic] = "not among `topics`"
        elif name not in (*listing.encodings, *listing.columns):
            reasons[name] = "late or absent in most bags, and not named by `topics`, `state` or `action`"
    yield from _passed_over(reasons)
    for name, joints in plan.joints.items():
        others = dict.fromkeys(j for series in census.columns[name] for j in series.labels if j not in joints)
        if others and "joints" not in stated:
            yield f"passed over in {name}, as most bags lack them: {', '.join(others)}"
        orders = {tuple(j for j in it.labels if j in joints) for it in census.columns[name]}
        if name in plan.needed and "joints" not in stated and orders != {tuple(joints)}:
            yield f"the joints of {name} are brought into one order, which `joints` sets: {', '.join(joints)}"


def _passed_over(reasons: Mapping[str, str]) -> Iterator[str]:
    for reason in dict.fromkeys(reasons.values()):
        yield f"passed over: {', '.join(name for name, why in reasons.items() if why == reason)} ({reason})"


def _some(names: list[str]) -> str:
    rest = len(names) - _NAMED_BAGS
    return ", ".join(names[:_NAMED_BAGS]) + f" and {rest} more" * (rest > 0)


def source_table(listing: Listing) -> Iterator[str]:
    """The lines of a `[[source]]` table that say how the bags are read, and propose what is not known."""
    plan = listing.plan
    for key, role in listing.roles.items():
        if role.candidates and not role.is_certain:
            yield f"# A proposal: check it. The {key} may be any of {as_toml(role.candidates)}"
        if role.candidates:
            yield f"{key} = {as_toml(role.proposed)}"
    chosen = [name for role in listing.roles.values() for name in role.proposed]
    if joints := list(dict.fromkeys(joint for name in chosen for joint in plan.joints.get(name, ()))):
        yield f"joints = {as_toml(joints)}"
    yield f"fps = {plan.fps:g}"
    if plan.task_topic:
        yield f"task = {as_toml(plan.task_topic)}"
    elif not plan.task_key:
        yield '# task = "what the robot does"' + f", or one of {as_toml(listing.texts)}" * bool(listing.texts)
    if cameras := [name for name in plan.cameras if listing.encodings[name] in UNORDERED]:
        yield f'# channels = {as_toml(dict.fromkeys(cameras, "bgr"))}  # or "rgb": the bags do not say'
    if cameras := [name for name in plan.depth_cameras if listing.encodings[name] not in UNITS_M]:
        yield f"# depth = {as_toml(dict.fromkeys(cameras, 0.001))}  # metres in a unit: the bags do not say"
