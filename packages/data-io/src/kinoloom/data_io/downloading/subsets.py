"""Which files make the first episodes of a dataset, such that they open as a dataset of their own."""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from kinoloom.runtime.errors import UsageError
from kinoloom.runtime.files import atomic_write, write_text

from ..formats.common.arrays import natural
from ..formats.videos.walking import is_video
from ..storage.reading import read_json, read_text
from ..storage.store import ListedFile
from .transfer import Transfer

Subset = tuple[list[ListedFile], Callable[[], None] | None]
"""The files to fetch, and any function to call once they are there."""

_EPISODE_LISTS = re.compile(r"meta/(info\.json|episodes\.jsonl|episodes_stats\.jsonl|episodes/.*\.parquet)")
_DROID_ANNOTATIONS = re.compile(r"([\d.]+/)?[^/]*\.json")


def first_episodes(files: Sequence[ListedFile], count: int, transfer: Transfer) -> Subset:
    names = {file.name for file in files}
    if "meta/info.json" in names:
        return _lerobot(files, count, transfer)
    if infos := [name for name in names if re.fullmatch(r"(\d+\.\d+\.\d+/)?dataset_info\.json", name)]:
        chosen = _rlds(files, count, transfer, max(infos, key=natural))
    elif folders := [name.removesuffix("trajectory.h5") for name in names if name.endswith("/trajectory.h5")]:
        successes_first = sorted(folders, key=lambda folder: ("failure/" in folder, folder))
        kept = tuple(successes_first[:count])
        chosen = [
            file for file in files if file.name.startswith(kept) or _DROID_ANNOTATIONS.fullmatch(file.name)
        ]
    else:
        chosen = _separate_files(files, count)
    return chosen, None


def _metadata(files: Sequence[ListedFile], transfer: Transfer) -> Path:
    """A folder with the source's own metadata, apart from the copy that is cut down to the subset."""
    transfer.fetch(files, folder := transfer.state / "metadata")
    return folder


def _rlds(files: Sequence[ListedFile], count: int, transfer: Transfer, info: str) -> list[ListedFile]:
    """The first shards that hold `count` episodes. The reader takes whichever shards are there."""
    from ..formats.rlds.info import read_shards

    prefix = info.removesuffix("dataset_info.json")
    root = _metadata([file for file in files if file.name == info], transfer)
    kept = set()
    for shard in read_shards(root / prefix, allow_outside=False)[2]:
        if count > 0:
            kept.add(str(Path(shard.path).relative_to(root)))
        count -= shard.episodes
    return [f for f in files if f.name in kept or (f.name.startswith(prefix) and ".tfrecord" not in f.name)]


def _lerobot(files: Sequence[ListedFile], count: int, transfer: Transfer) -> Subset:
    from ..formats.lerobot.reader import LeRobotDataset

    lists = [file for file in files if _EPISODE_LISTS.fullmatch(file.name)]
    dataset = LeRobotDataset(root := _metadata(lists, transfer))
    if (transfer.folder / "meta/info.json").exists():  # An earlier, larger download is never cut down.
        count = max(count, int(read_json(transfer.folder / "meta/info.json").get("total_episodes", 0)))
    if count >= len(dataset):
        return list(files), None
    paths = {dataset.files.rows(index).path for index in range(count)}
    paths |= {
        dataset.files.video_path(index, camera)
        for index in range(count)
        for camera in dataset.files.info.videos
    }
    kept = {str(Path(path).relative_to(root)) for path in paths}
    bulk = ("data/", "videos/", "images/", *(name.partition("/")[0] + "/" for name in kept))
    per_episode = {file.name for file in files if file.name.startswith(bulk)} | {file.name for file in lists}
    chosen = [file for file in files if file.name in kept or file.name not in per_episode]

    def cut_lists() -> None:
        last = int(dataset.files.listing.numbers["episode_index"][count - 1])
        for file in lists:
            if file.name != "meta/info.json":
                _cut(root / file.name, transfer.folder / file.name, last)
        info = read_json(root / "meta/info.json")
        totals = {"total_episodes": count, "total_frames": int(dataset.lengths[:count].sum())}
        if "total_videos" in info:
            totals["total_videos"] = len(paths) - count
        info |= totals | {"splits": {"train": f"0:{count}"}}
        write_text(transfer.folder / "meta/info.json", json.dumps(info, indent=4))

    return chosen, cut_lists


def _cut(source: Path, target: Path, last: int) -> None:
    """Copy a list of episodes up to the number `last`."""
    if source.suffix == ".jsonl":
        lines = [line for line in read_text(source).split("\n") if line.strip()]
        write_text(
            target, "".join(f"{line}\n" for line in lines if json.loads(line)["episode_index"] <= last)
        )
        return
    import pyarrow.parquet as pq

    if len(table := pq.read_table(source, filters=[("episode_index", "<=", last)])):
        with atomic_write(target) as partial:
            pq.write_table(table, partial)


def _separate_files(files: Sequence[ListedFile], count: int) -> list[ListedFile]:
    """Videos or HDF5 files that no table lists, each with the files of the same name."""
    names = [file.name for file in files]
    episodes = [name for name in names if is_video(name) or name.endswith((".h5", ".hdf5"))]
    if not episodes or any(name.endswith((".csv", ".tsv", ".jsonl", ".tar", ".npy")) for name in names):
        raise UsageError(
            "--episodes cannot tell which files of this dataset make an episode; choose files with --include "
            "(--dry-run lists them)"
        )
    kept = tuple(name.rpartition(".")[0] + "." for name in sorted(episodes, key=natural)[:count])
    return [file for file in files if file.name.startswith(kept)]
