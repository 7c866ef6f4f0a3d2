"""The names that columns and cameras get in a LeRobot dataset."""

import re


def legal(name: str) -> str:
    """A name that is fit for a folder and for LeRobot's metadata, whose keys slashes divide."""
    return re.sub(r'[\x00-\x1f:*?"<>|{}]', "_", re.sub(r"\.?[/\\]+", ".", name)).strip(". ") or "unnamed"


def claim(name: str, taken: set[str]) -> str:
    """A legal name that is not yet `taken`, to which it is added."""
    name = legal(name)
    while name in taken:
        name = f"source.{name}"
    taken.add(name)
    return name


def camera_name(camera: str) -> str:
    """A camera's name, with the prefix under which LeRobot's policies look for pictures."""
    name = legal(camera)
    if name == camera and name.startswith("observation.image"):
        return name
    return "observation.images." + re.sub(r"^((observations?|obs)\.)?(images\.)?", "", name)
