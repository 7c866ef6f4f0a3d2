"""Makes the cameras, depth maps, columns, actions and state of a dataset from the arrays of its files."""

import re
from collections import defaultdict
from collections.abc import Sequence

from ...episode import Dataset
from ...meaning import Stated
from ..common.arrays import names_by_role, natural
from ..common.depth import UNITS_M, stated_depths
from ..common.state import choose_state, own_readings
from .contents import INSTRUCTIONS, Contents
from .joining import commonest
from .probing import OBSERVED, Array
from .simulators import ROBOTWIN_JOINTS

_STATES = (
    ["observations/qpos"],
    ["obs/ee_states", "obs/gripper_states"],
    [f"obs/robot{arm}_{part}" for arm in (0, 1) for part in ("eef_pos", "eef_quat", "gripper_qpos")],
    [f"obs/robot0_{part}" for part in ("eef_pos", "eef_quat", "gripper_qpos")],
    ["obs/state"],
    ["obs/agent/qpos"],
    [ROBOTWIN_JOINTS],
    ["observations"],
    ["obs"],
)
_NEEDED = re.compile(r"(base_)?actions?(/.*)?|observations/qpos|(master|puppet)/joint_position.*")
_OUTCOME = re.compile(r"next_|termina|truncat|done|success|fail|is_(first|last)|episode", re.IGNORECASE)
"""Columns of a lab's own layout that tell what came of a step, and so are no part of its state."""
_DAMAGED_SHARE = 0.1
"""If more episodes than this, and than one, lack a column, it is an extra of the others and no damage."""


def assign_roles(dataset: Dataset, files: Sequence[Contents], stated: Stated) -> dict[str, Array]:
    """Returns all that an episode may be asked for, with the columns that only some have."""
    counts: dict[str, float] = defaultdict(float)
    votes: dict[str, list[Array]] = defaultdict(list)
    total = 0
    for found in files:
        total += (filled := sum(length > 0 for _, length, _ in found.episodes))
        for name, share in found.shares.items():
            counts[name] += share * filled
            votes[name] += [found.arrays[name]] if name in found.arrays else []
    arrays = {name: commonest(votes[name]) for name in sorted(votes, key=natural) if votes[name]}
    shared = {name for name in arrays if _is_shared(round(counts[name]), total)}
    observed = {name: array.shape for name, array in arrays.items() if name.startswith(OBSERVED)}
    # Episodes that lack all of the robot's readings are at fault, and do not take the state from the others.
    readings = () if shared.intersection(own_readings(observed)) else own_readings(observed)
    roles, rare = {}, []
    for name, array in arrays.items():
        if array.role != "column" and name.startswith("next_obs/"):  # The same pictures, a step later.
            continue
        is_needed = array.role != "column" or name in readings or _NEEDED.fullmatch(name)
        if name in shared or (is_needed and 2 * round(counts[name]) >= total):
            roles[name] = array.role
        else:
            rare.append(name)
    _find_depths(dataset, roles, files, stated)
    dataset.cameras, dataset.depth_cameras, dataset.columns = names_by_role(roles)
    if dataset.version == "robotwin":  # Its policies look through the head's camera, which every robot has.
        dataset.cameras = tuple(sorted(dataset.cameras, key=lambda name: "/head_camera/" not in name))
    _choose_columns(dataset, arrays)

    unread = {name for name in counts.keys() - {*arrays, *INSTRUCTIONS} if "compress" not in name}
    if unread:
        are, they = ("are", "they have") if len(unread) > 1 else ("is", "it has")
        dataset.notes += (f"{', '.join(sorted(unread))} {are} not read, as {they} no numbers for each step",)
    if rare:
        dataset.notes += (f"only some episodes have {', '.join(rare)}, so the dataset does not",)
    return arrays


def _is_shared(count: int, total: int) -> bool:
    return 2 * count > total and total - count <= max(1, _DAMAGED_SHARE * total)


def _find_depths(dataset: Dataset, roles: dict[str, str], files: Sequence[Contents], stated: Stated) -> None:
    maps = [name for name, role in roles.items() if role == "depth"]
    chosen = stated_depths(stated, maps)
    for name, role in roles.items():
        kinds = [found.depths[name] for found in files if name in found.depths]
        kind = "buffer" if dataset.version == "libero" else commonest(kinds or ["unknown"])
        if name in chosen:
            roles[name] = "depth"
        elif role == "map":
            dataset.notes += (f"{name} is not read; if these 16-bit pictures are depth, state their `depth`",)
        elif role == "depth" and kind == "buffer":
            roles[name] = "column"
            dataset.notes += (f"{name} is a renderer's buffer and not a distance, so it is a column",)
        elif role == "depth" and kind in UNITS_M:
            dataset.know("depth", UNITS_M[kind], name, "unknown")


def _choose_columns(dataset: Dataset, arrays: dict[str, Array]) -> None:
    def under(*prefixes: str) -> list[str]:
        return [name for name in dataset.columns if name.startswith(prefixes)]

    # RoboMIND records the leading arm, which gives the commands, and the one that follows it.
    master, puppet = (under(f"{arm}/joint_position") or under(f"{arm}/") for arm in ("master", "puppet"))
    whole = [name for name in ("actions", "action") if name in dataset.columns]
    dataset.action_columns = tuple(whole[:1] or under("action/", "actions/") or master)
    dataset.action_columns += ("base_action",) if "base_action" in dataset.columns else ()
    names = [*under(*OBSERVED, ROBOTWIN_JOINTS), *puppet]
    if dataset.version == "own":
        names = [
            name
            for name in dataset.columns
            if name not in dataset.action_columns and not _OUTCOME.search(name)
        ]
    if dataset.version == "maniskill" and not names:
        dataset.state_columns = tuple(under("obs") or under("env_states"))
        if dataset.state_columns:
            dataset.notes += (
                "the state is the simulator's, with what no robot measures, such as objects' poses",
            )
        return
    choose_state(
        dataset, {name: arrays[name].shape for name in names}, *_STATES, *([puppet] if puppet else [])
    )
    if puppet and dataset.state_columns == tuple(puppet):
        dataset.first_reading = {**dataset.first_reading, "state": ()}
