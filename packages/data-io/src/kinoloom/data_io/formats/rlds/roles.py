"""Which features of an RLDS dataset are its cameras, actions, state and instruction."""

from collections.abc import Mapping, Sequence

from ...episode import Dataset
from ...meaning import Stated
from ..common.arrays import Role, names_by_role, role_of
from ..common.depth import UNITS_M, stated_depths
from ..common.state import choose_state
from .info import Feature

_INSTRUCTIONS = (
    "language_instruction",
    "natural_language_instruction",
    "instruction",
    "language_instruction_2",
    "language_instruction_3",
    "task_description",
    "task",
)
_STATES = ("observation/state", "observation/robot_state", "observation/proprio", "state", "observation")


def assign_roles(dataset: Dataset, features: Mapping[str, Feature], stated: Stated) -> None:
    depths = stated_depths(stated, ())
    roles = {
        name: "depth" if name in depths and len(feature.shape) > 1 else _role(name, feature)
        for name, feature in features.items()
        if feature.encoding != "text"
    }
    dataset.cameras, dataset.depth_cameras, dataset.columns = names_by_role(roles)
    fixed = {name: features[name].shape for name in dataset.columns if not features[name].shape_key}
    for stem in ("action", "actions", "action_dict"):
        dataset.action_columns = dataset.action_columns or tuple(n for n in fixed if n.split("/")[0] == stem)
    observed = {name: shape for name, shape in fixed.items() if name.startswith("observation/")}
    observed |= {name: fixed[name] for name in _STATES if name in fixed}
    choose_state(dataset, observed, *([name] for name in _STATES))
    for name in dataset.depth_cameras:  # RLDS has no place for a unit. These are the customary ones.
        unit = "metres" if features[name].dtype.kind == "f" else "millimetres"
        dataset.know("depth", UNITS_M[unit], name, "unknown")


def instructions_among(features: Sequence[Feature]) -> list[Feature]:
    """The features that may hold the instruction, the likeliest first."""
    return [
        feature
        for name in _INSTRUCTIONS
        for feature in features
        if feature.key.rpartition("/")[2] == name
        and (
            feature.encoding == "text"
            or (name == "instruction" and feature.dtype.kind in "iu" and len(feature.shape) == 1)
        )
    ]


def _role(name: str, feature: Feature) -> Role:
    if feature.nested:
        return "column"
    role = role_of(name, feature.dtype, [1 << 16 if side < 0 else side for side in feature.shape])
    if feature.encoding == "image" and role != "depth":
        return "column" if feature.dtype.kind == "f" else "camera"
    return role
