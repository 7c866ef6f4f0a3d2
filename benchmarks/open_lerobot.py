"""Time and memory to open a large LeRobot dataset and read one sample, beside LeRobot's own class.

    uv run python benchmarks/open_lerobot.py FOLDER --python PYTHON

PYTHON is an interpreter that has `lerobot`. The dataset is made in FOLDER unless it is there, laid out as
LeRobot records: a row group for each episode, and each episode's statistics in the list of episodes. Every
turn is a new process. LeRobot first copies the tables into FOLDER-cache, which is not timed.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

LENGTH, FPS, PER_VIDEO, PER_TABLE = 30, 30, 100, 10_000
CAMERA = "observation.images.top"


def make(root: Path, episodes: int) -> None:
    """Has our writer record a video's worth of episodes, and repeats them under new numbers."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    from kinoloom.data_io import LeRobotWriter

    random = np.random.default_rng(0)
    with LeRobotWriter(root, FPS) as writer:
        for number in range(PER_VIDEO):
            columns = {
                name: random.random((LENGTH, 7), np.float32) for name in ("action", "observation.state")
            }
            writer.add_episode(
                f"task {number}", columns, {CAMERA: np.full((LENGTH, 64, 64, 3), number, np.uint8)}
            )

    def repeated(table: pa.Table, count: int, changes: dict[str, np.ndarray]) -> pa.Table:
        table = table.take(np.arange(count) % len(table))
        for name, values in changes.items():
            table = table.set_column(table.column_names.index(name), name, [values])
        return table

    rows = pq.read_table(root / "data/chunk-000/file-000.parquet")
    for file, first in enumerate(range(0, episodes, PER_TABLE)):
        index = np.arange(first * LENGTH, min(first + PER_TABLE, episodes) * LENGTH)
        table = repeated(rows, len(index), {"index": index, "episode_index": index // LENGTH})
        pq.write_table(table, root / f"data/chunk-000/file-{file:03}.parquet", row_group_size=LENGTH)
    numbers, videos = np.arange(episodes), root / "videos" / CAMERA / "chunk-000"
    for file in range(1, numbers[-1] // PER_VIDEO + 1):
        os.link(videos / "file-000.mp4", videos / f"file-{file:03}.mp4")
    places = {"episode_index": numbers, "data/file_index": numbers // PER_TABLE}
    places |= {"dataset_from_index": numbers * LENGTH, "dataset_to_index": (numbers + 1) * LENGTH}
    places |= {f"videos/{CAMERA}/file_index": numbers // PER_VIDEO}
    listing = root / "meta/episodes/chunk-000/file-000.parquet"
    pq.write_table(repeated(pq.read_table(listing), episodes, places), listing)
    totals = {
        "total_episodes": episodes,
        "total_frames": episodes * LENGTH,
        "splits": {"train": f"0:{episodes}"},
    }
    info = root / "meta/info.json"
    info.write_text(json.dumps(json.loads(info.read_text()) | totals))


def turn(who: str, root: str) -> None:
    """Print the seconds of imports and of the work, the peak megabytes, and the sample."""
    start = time.perf_counter()
    if who == "LeRobot":
        import torchcodec.decoders  # noqa: F401
        from lerobot.datasets.lerobot_dataset import LeRobotDataset

        imported = time.perf_counter()
        dataset = LeRobotDataset("local/benchmark", root, return_uint8=True)
        item = dataset[(dataset.num_episodes * 2 // 3) * LENGTH + 7]
        sample = (
            item["task"],
            item["action"].tolist(),
            item["observation.state"].tolist(),
            item[CAMERA].numel(),
        )
    else:
        import kinoloom.data_io.formats.lerobot.reader  # noqa: F401
        from kinoloom.data_io import open_dataset

        imported = time.perf_counter()
        episodes = open_dataset(root)
        episode = episodes[len(episodes) * 2 // 3]
        frame = episode.frames(CAMERA, [7])
        sample = episode.task, episode.actions[7].tolist(), episode.state[7].tolist(), frame.size
    done = time.perf_counter()
    peak_kb = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    print(json.dumps([imported - start, done - imported, peak_kb / 1000, sample]))


def compare(root: Path, python: str, rounds: int) -> None:
    cache = Path(f"{root}-cache")

    def take(who: str) -> list:
        command = [python if who == "LeRobot" else sys.executable, __file__, "turn", who, str(root)]
        settings = os.environ | {"HF_HOME": str(cache), "HF_HUB_OFFLINE": "1"}
        done = subprocess.run(command, env=settings, stdout=subprocess.PIPE, text=True, check=True)
        return json.loads(done.stdout.splitlines()[-1])

    if not cache.exists():
        take("LeRobot")
    turns: dict[str, list] = {"LeRobot": [], "kinoloom": []}
    for _ in range(rounds):
        for who, own in turns.items():
            own.append(take(who))
    if len({json.dumps(one[3]) for own in turns.values() for one in own}) != 1:
        raise SystemExit(f"the samples differ: {turns}")
    medians = {
        who: [statistics.median(one[n] for one in own) for n in range(3)] for who, own in turns.items()
    }
    peer = medians["LeRobot"]
    print(f"{'':<22}{'open and read':>22}{'with imports':>22}{'peak':>10}")
    for who, (imports, work, peak) in medians.items():
        pairs = (work, peer[1]), (imports + work, peer[0] + peer[1])
        times = "".join(f"{seconds:12.3f} s{seconds / other:7.3f}x" for seconds, other in pairs)
        print(f"{who:<22}{times}{peak:7.0f} MB")


if __name__ == "__main__":
    if sys.argv[1:2] == ["turn"]:
        turn(*sys.argv[2:])
    else:
        parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
        parser.add_argument("folder", type=Path)
        parser.add_argument("--python", required=True)
        parser.add_argument("--episodes", type=int, default=100_000)
        parser.add_argument("--rounds", type=int, default=3)
        arguments = parser.parse_args()
        if not arguments.folder.exists():
            make(arguments.folder, arguments.episodes)
        compare(arguments.folder, arguments.python, arguments.rounds)
