"""Which files make a bag, and what its metadata.yaml adds to them."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ...errors import DatasetError
from ...storage.fingerprints import fingerprint_or_absent
from ...storage.reading import read_text, well_formed
from ..common.arrays import natural
from ..common.folders import walk

_METADATA, _ROOT_KEY = "metadata.yaml", "rosbag2_bagfile_information"
_PACKED = ".zstd"
_STORAGE = re.compile(r".*\.(mcap|db3)(\.zstd)?", re.IGNORECASE | re.DOTALL)
_UNREAD = re.compile(r".*\.(bag|(bag|mcap|db3)\.\w+)", re.IGNORECASE)
_MOST_METADATA_BYTES = 4 << 20


@dataclass(frozen=True)
class Bag:
    """A folder that has a metadata.yaml, or else a single file."""

    path: Path
    files: tuple[Path, ...]

    @property
    def is_folder(self) -> bool:
        return self.files != (self.path,)

    def fingerprints(self) -> list[str]:
        logs = [f"{file}-wal" for file in self.files if file.suffix.lower() == ".db3"]
        metadata = [self.path / _METADATA] if self.is_folder else []
        return [fingerprint_or_absent(str(path)) for path in (*self.files, *logs, *metadata)]


def is_storage(name: str) -> bool:
    return bool(_STORAGE.fullmatch(name))


def find_bags(root: Path, unlisted: list[str], unread: list[Path]) -> list[Bag]:
    """The bags at or under `root`, by name. `unread` gets the files that only look like bags."""
    if root.is_file():
        return [Bag(root, (root,))]
    bags = []
    for folder, _, names in walk(root, unlisted):
        stored = sorted(filter(is_storage, names), key=natural)
        files = tuple(
            folder / n for n in stored if not (n.endswith(_PACKED) and n[: -len(_PACKED)] in stored)
        )
        unread += [folder / name for name in names if _UNREAD.fullmatch(name) and not is_storage(name)]
        # A lab's own metadata.yaml may lie beside many takes, and a damaged one beside a single file.
        if _METADATA in names and (len(files) == 1 or _is_rosbag2s(folder / _METADATA)):
            bags.append(Bag(folder, files))
        else:
            bags += [Bag(file, (file,)) for file in files]
    return sorted(bags, key=lambda bag: natural(str(bag.path)))


def read_metadata(bag: Bag, notes: list[str]) -> tuple[list[Path], dict[str, str]]:
    """The files that hold the bag's messages, and its `custom_data`."""
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    files, custom = list(bag.files), {}
    if bag.is_folder:
        try:
            if (path := bag.path / _METADATA).stat().st_size > _MOST_METADATA_BYTES:
                raise ValueError
            table = YAML(typ="safe").load(read_text(path))[_ROOT_KEY]
            listed = [name.replace("\\", "/").rpartition("/")[2] for name in table["relative_file_paths"]]
            given = table.get("custom_data") or {}
            custom = {
                k: well_formed(v) for k, v in given.items() if isinstance(k, str) and isinstance(v, str)
            }
        except (YAMLError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            notes.append(f"its {_METADATA} is not as rosbag2 writes it, and is not read")
        else:
            files = _listed_files(bag, listed, notes)
    if not files:
        raise DatasetError(f"{bag.path} has no .mcap or .db3 file; copy the bag again")
    for file in files:
        if file.name.lower().endswith(_PACKED):
            raise DatasetError(
                f"{file} is compressed whole, so it cannot be read in place; run `zstd -d` on it"
            )
    return files, custom


def _listed_files(bag: Bag, listed: list[str], notes: list[str]) -> list[Path]:
    present = {file.name.removesuffix(_PACKED): file for file in bag.files}
    names = dict.fromkeys(name.removesuffix(_PACKED) for name in listed)
    if len(names) == len(present) and not names.keys() & present.keys():  # They were renamed.
        return list(bag.files)
    for name in names:
        if name not in present:
            raise DatasetError(f"{bag.path} lacks {name}, which its {_METADATA} lists; copy the bag again")
    notes += [f"{name} is not read, as {_METADATA} does not list it" for name in present if name not in names]
    return [present[name] for name in names]


def _is_rosbag2s(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return _ROOT_KEY.encode() in file.read(4096)
    return False
