"""What it costs to know episodes by what they hold, in processor time.

    uv run python benchmarks/identity.py FOLDER

The datasets are made in FOLDER unless they are there. Every turn is a new process, with its imports done.
"By position" is how a run that stores only a digest opens its data: it reads eight episodes, and hashes the
numbers of all. The HTTP server runs on this machine, in another process, and counts what it sends.
"""

import argparse
import io
import multiprocessing
import os
import re
import shutil
import statistics
import time
from collections.abc import Callable
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec.implementations.http  # noqa: F401
import numpy as np
import open_lerobot
import pyarrow as pa
import pyarrow.parquet as pq

import kinoloom.data_io.formats.lerobot.reader
import kinoloom.data_io.formats.videos  # noqa: F401
from kinoloom.data_io import LeRobotWriter, open_dataset, split_dataset, write_video
from kinoloom.train import load_config
from kinoloom.train.data.first_release import first_sides
from kinoloom.train.data.sources import Sources

CONFIG = Path(__file__).parents[1] / "wan_i2v.toml"
SHARE = 0.1
FORK = multiprocessing.get_context("fork")


def make_lerobot(root: Path, episodes: int) -> None:
    """The dataset of `open_lerobot.py`, with other actions in every episode."""
    open_lerobot.make(root, episodes)
    for path in root.glob("data/*/*.parquet"):
        table = pq.read_table(path)
        values = np.random.default_rng(table["index"][0].as_py()).random(7 * len(table), np.float32)
        actions = pa.FixedSizeListArray.from_arrays(values, 7).cast(table["action"].type)
        table = table.set_column(table.column_names.index("action"), "action", [actions])
        pq.write_table(table, path, row_group_size=open_lerobot.LENGTH)


def make_videos(root: Path, count: int, frames: np.ndarray) -> None:
    """Copies of one video, which differ in the text that the encoder leaves in the first frame."""
    write_video(first := root / "first.mp4", frames, 30)
    content = first.read_bytes()
    first.unlink()
    for number in range(count):
        (root / f"{number:06}.mp4").write_bytes(content.replace(b"x264 - core", b"%011d" % number, 1))


def footage() -> np.ndarray:
    """Five seconds of drifting noise, which take over half a megabyte."""
    noise = np.random.default_rng(0).integers(256, size=(150, 30, 40, 3), dtype=np.uint8)
    return noise.repeat(4, 1).repeat(4, 2)


def make_robot(root: Path, episodes: int) -> None:
    frames, random = footage(), np.random.default_rng(0)
    with LeRobotWriter(root, 30) as writer:
        for number in range(episodes):
            actions = random.random((len(frames), 7), np.float32)
            writer.add_episode("go", {"action": actions}, {"top": np.roll(frames, number, 0)})


def by_position(path: str) -> None:
    dataset = open_dataset(path)
    first_sides(dataset, np.arange(len(dataset)), SHARE, by_files=True)
    for episode in dataset[:: max(len(dataset) // 8, 1)]:
        episode.task, episode.actions  # noqa: B018


def start(path: str) -> Sources:
    return Sources(
        load_config(CONFIG, [f"data.path={path}", f"data.held_out={SHARE}", "data.statistics=false"])
    )


def new_run(path: str) -> dict[str, bytes]:
    return start(path).assets()


def seconds(work: Callable[[], object]) -> float:
    def timed() -> None:
        began = time.process_time()
        work()
        taken.value = time.process_time() - began

    taken = FORK.Value("d")
    (process := FORK.Process(target=timed)).start()
    process.join()
    if process.exitcode:
        raise SystemExit("a turn failed")
    return taken.value


def bytes_read(work: Callable[[], object]) -> tuple[float, int]:
    """The seconds, and the bytes that the process asked the system for."""

    def counted() -> None:
        before = int(Path("/proc/self/io").read_text().split()[1])
        work()
        count.value = int(Path("/proc/self/io").read_text().split()[1]) - before

    count = FORK.Value("q")
    return seconds(counted), count.value


def second_time(path: Path, rounds: int) -> None:
    place = str(path)
    seconds(lambda: open_dataset(place))
    record = path.with_suffix(".json")
    first = seconds(lambda: record.write_bytes(new_run(place)["data.json"]))
    assets = {"data.json": record.read_bytes()}
    turns = {
        "open": lambda: open_dataset(place),
        "open and split, by position": lambda: by_position(place),
        "open and split, by content": lambda: split_dataset(open_dataset(place), SHARE),
        "a new run": lambda: new_run(place),
        "a resume": lambda: start(place).check_against(assets, resuming=True),
    }
    times = [[seconds(turn) for turn in turns.values()] for _ in range(rounds)]
    medians = [statistics.median(own) for own in zip(*times, strict=True)]
    print(f"{path.name}: the first run takes {first:.1f} s, and stores {record.stat().st_size / 1e6:.1f} MB")
    for name, median in zip(turns, medians, strict=True):
        print(f"  {name:<30}{median:8.3f} s{median / medians[1]:7.2f}x")


class Ranges(SimpleHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    sent = FORK.Value("q")

    def send_head(self):
        if not (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            return super().send_head()
        path = Path(self.translate_path(self.path))
        with path.open("rb") as file:
            content = os.pread(file.fileno(), int(asked[2]) + 1 - int(asked[1]), int(asked[1]))
        self.send_response(206)
        self.send_header(
            "Content-Range", f"bytes {asked[1]}-{int(asked[1]) + len(content) - 1}/{path.stat().st_size}"
        )
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return io.BytesIO(content)

    def copyfile(self, source, outputfile):
        with self.sent.get_lock():
            self.sent.value += len(content := source.read())
        outputfile.write(content)

    def log_message(self, *_):
        pass


def first_time(path: Path, url: str, cache: Path) -> None:
    count, size = len(open_dataset(path)), sum(each.stat().st_size for each in path.rglob("*"))
    print(f"{path.name}: {count} episodes in {size / 1e6:.0f} MB")
    for where, place in (("on disk", str(path)), ("over HTTP", f"{url}/{path.name}")):
        for name, work in (("open", open_dataset), ("a new run", new_run)):
            shutil.rmtree(cache, ignore_errors=True)
            Ranges.sent.value = 0
            taken, read = bytes_read(partial(work, place))
            read = Ranges.sent.value or read
            print(f"  {f'{name}, {where}':<30}{taken:8.3f} s{read / 1e6:8.1f} MB{read / size:7.1%}")


def main(folder: Path, episodes: int, rounds: int) -> None:
    os.environ["XDG_CACHE_HOME"] = str(cache := folder / "cache")
    makers = {
        "lerobot": partial(make_lerobot, episodes=episodes),
        "videos": partial(make_videos, count=episodes, frames=np.zeros((8, 16, 16, 3), np.uint8)),
        "long-lerobot": partial(make_robot, episodes=20),
        "long-videos": lambda root: make_videos(root, 200, footage()),
    }
    for name, make in makers.items():
        if not (folder / name).exists():
            seconds(partial(make, folder / name))
    new_run(str(folder / "long-videos"))  # For the imports.
    shutil.rmtree(cache)
    for name in ("lerobot", "videos"):
        second_time(folder / name, rounds)
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Ranges, directory=folder))
    FORK.Process(target=server.serve_forever, daemon=True).start()
    for name in ("long-lerobot", "long-videos"):
        first_time(folder / name, f"http://127.0.0.1:{server.server_port}", cache)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--episodes", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    main(arguments.folder.absolute(), arguments.episodes, arguments.rounds)
