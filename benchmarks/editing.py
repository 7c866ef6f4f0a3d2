"""What an edit list costs, in processor time: to drop an episode beside LeRobot, and to read through it.

    uv run python benchmarks/editing.py FOLDER --python PYTHON

PYTHON is an interpreter that has `lerobot[dataset]`; without it, only reading is timed. The dataset is made
in FOLDER unless it is there: 1,000 episodes of 30 small, flat frames, with a video file for every 100.
LeRobot then has little to encode again, and little decoding hides what a list costs.

To drop, every turn is a new process with an empty cache. It drops episode 3, and reads a step of what is then
episode 3. To read, the list and its source take turns in one process, on the same samples.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from open_lerobot import CAMERA, make

EPISODES, DROPPED, STEP = 1000, 3, 7


def turn(who: str, root: str, work: str) -> None:
    """Print the seconds until the imports are done and until the end, and the sample."""
    if who == "LeRobot":
        import torchcodec.decoders  # noqa: F401
        from lerobot.datasets.lerobot_dataset import LeRobotDataset
        from lerobot.scripts import lerobot_edit_dataset

        imported = time.process_time()
        sys.argv[1:] = ["--repo_id=local/old", f"--root={root}", "--new_repo_id=local/new"]
        sys.argv += [f"--new_root={work}/new", "--operation.type=delete_episodes"]
        sys.argv += [f"--operation.episode_indices=[{DROPPED}]"]
        lerobot_edit_dataset.main()
        dataset = LeRobotDataset("local/new", f"{work}/new", return_uint8=True)
        item = dataset[dataset.meta.episodes[DROPPED]["dataset_from_index"] + STEP]
        sample = dataset.num_episodes, item["task"], item["action"].tolist(), item[CAMERA].numel()
    else:
        import kinoloom.data_io.formats.lerobot.reader  # noqa: F401
        from kinoloom.data_io import open_dataset

        imported = time.process_time()
        (edits := Path(work, "edits.toml")).write_text(f'[[source]]\npath = "{root}"\ndrop = [{DROPPED}]\n')
        episode = (dataset := open_dataset(edits))[DROPPED]
        sample = (
            len(dataset),
            episode.task,
            episode.actions[STEP].tolist(),
            episode.frames(CAMERA, [STEP]).size,
        )
    print(json.dumps([imported, time.process_time(), sample]))


def dropping(root: Path, python: str, rounds: int) -> None:
    def take(who: str) -> list:
        with tempfile.TemporaryDirectory(dir=root.parent) as work:
            command = [python if who == "LeRobot" else sys.executable, __file__, "turn", who, str(root), work]
            settings = os.environ | {"HF_HOME": work, "XDG_CACHE_HOME": work, "HF_HUB_OFFLINE": "1"}
            done = subprocess.run(command, env=settings, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(done.stderr[-2000:])
        return json.loads(done.stdout.splitlines()[-1])

    turns = [[take(who) for who in ("LeRobot", "kinoloom")] for _ in range(rounds)]
    if len({json.dumps(sample) for pair in turns for *_, sample in pair}) != 1:
        raise SystemExit(f"the samples differ: {turns}")
    for label, share in (("drop and read", 1), ("with start and imports", 0)):
        peer, ours = (
            statistics.median(end - share * start for start, end, _ in own)
            for own in zip(*turns, strict=True)
        )
        print(f"  {label:<34}LeRobot{peer:8.2f} s   kinoloom{ours:7.3f} s{peer / ours:7.0f} times as fast")


def reading(root: Path, rounds: int) -> None:
    import numpy as np

    from kinoloom.data_io import Clips, FrameCache, Windows, open_dataset

    source = open_dataset(root)
    kept = [index for index in range(len(source)) if index != DROPPED]
    cuts = "".join(f'episodes.{n} = {{ stop = {source.lengths[n]}, task = "go" }}\n' for n in kept[::10])
    (edits := root.with_suffix(".toml")).write_text(
        f'[[source]]\npath = "{root}"\ndrop = [{DROPPED}]\n{cuts}'
    )
    sides = [(source, kept), (open_dataset(edits), range(len(kept)))]

    def steps(dataset, chosen):
        def read(positions):
            for position in positions:
                episode, step = dataset[chosen[position * 7919 % len(chosen)]], position % 30
                result = (
                    episode.task,
                    episode.actions[step],
                    episode.state[step],
                    episode.frames(CAMERA, [step]),
                )
            return result[-1]

        return read

    def windows(dataset, chosen, cache=None):
        samples = Windows(dataset, actions=range(16), size=(64, 64), episodes=chosen, cache=cache)
        return lambda positions: samples.arrays(positions).frames[CAMERA]

    def clips(dataset, chosen):
        samples = Clips(dataset, 17, size=(64, 64), episodes=chosen)
        return lambda positions: samples.batch(positions)[-1].frames

    def cached(dataset, chosen):
        read = windows(dataset, chosen[:100], FrameCache(root.parent / "frames", 1 << 29))
        read(range(int(source.lengths[:100].sum())))
        return read

    kinds = {"a step: task, numbers and frame": steps, "a window": windows, "a clip of 17 frames": clips}
    for label, reader_of in (kinds | {"a window from the frame cache": cached}).items():
        readers, times = [reader_of(*side) for side in sides], np.zeros((rounds, 2))
        for number in range(rounds):
            positions, results = range(64 * number, 64 * number + 64), []
            for side in (number % 2, 1 - number % 2):  # Whichever is second finds the files warm.
                start = time.process_time()
                results.append(readers[side](positions))
                times[number, side] = time.process_time() - start
            if not np.array_equal(*results):
                raise SystemExit(f"{label}: the samples differ")
        pairs = times.reshape(-1, 2, 2).sum(1)
        plain, more = np.median(pairs[:, 0]) / 128, np.median(pairs[:, 1] / pairs[:, 0]) - 1
        print(f"  {label:<34}{1e6 * plain:7.1f} us from the source, {more:+.1%} through the list")


if __name__ == "__main__":
    if sys.argv[1:2] == ["turn"]:
        turn(*sys.argv[2:])
    else:
        parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
        parser.add_argument("folder", type=Path)
        parser.add_argument("--python")
        parser.add_argument("--rounds", type=int, default=3, help="of dropping; reading has 20 times as many")
        arguments = parser.parse_args()
        os.environ["XDG_CACHE_HOME"] = str(arguments.folder.absolute() / "cache")
        if not (root := arguments.folder.absolute() / "small").exists():
            make(root, EPISODES)
        if arguments.python:
            dropping(root, arguments.python, arguments.rounds)
        reading(root, 20 * arguments.rounds)
