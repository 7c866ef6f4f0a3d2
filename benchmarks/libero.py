"""Opening `LiberoGoalDataset` beside loading every demo, on 500 demos of about 150 steps at 224x224.

python benchmarks/libero.py [--rounds 3]

The pictures would fill 22.6 GB, so the demos of one length are hard links to one pair of files. That keeps
them in the page cache, which favours loading. The loader also drops each demo at once, to fit in memory.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import torch
from turns import median_seconds

from kinoloom.data_io.pytorch import LiberoGoalDataset, TrajectorySlicerDataset

TASKS, DEMOS, SIDE, WINDOW = 10, 50, 224, 5
LENGTHS = range(90, 211, 15)
VIEWS = ("agentview_image", "robot0_eye_in_hand_image")
WIDTHS = {"robot0_joint_pos": 7, "robot0_eef": 7, "robot0_gripper_pos": 2, "object_states": 56, "actions": 7}


def write(root):
    rng, files = np.random.default_rng(0), {}
    for number in range(TASKS * DEMOS):
        length = LENGTHS[number % len(LENGTHS)]
        (folder := root / f"libero_goal/task_{number // DEMOS}/demo_{number % DEMOS}").mkdir(parents=True)
        for name, width in WIDTHS.items():
            np.save(folder / name, rng.normal(size=(length, width)))
        for view in VIEWS:
            path = folder / f"{view}.pth"
            if (first := files.setdefault((length, view), path)) == path:
                torch.save(torch.from_numpy(rng.integers(0, 256, (length, SIDE, SIDE, 3), np.uint8)), path)
            else:
                path.hardlink_to(first)


def load_all(root):
    for folder in root.glob("libero_goal/*/*"):
        for name in WIDTHS:
            np.load(folder / f"{name}.npy")
        for view in VIEWS:
            torch.load(folder / f"{view}.pth")


def peak_mb():
    """Of this program alone: `ru_maxrss` would start from the peak of the process that started it."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024 / 1e6


def measure_opening(root):
    """In a process of its own, so that nothing is remembered and the peak is its own."""
    figures, start = {"imports": peak_mb()}, time.perf_counter()
    dataset = LiberoGoalDataset(root)
    figures |= {"seconds": time.perf_counter() - start, "opened": peak_mb()}
    assert dataset.states.shape == (TASKS * DEMOS, LENGTHS[-1], 128)
    windows = TrajectorySlicerDataset(dataset, WINDOW, goal_conditional=True)
    for index in range(0, len(windows), len(windows) // 300):
        windows[index]
    print(json.dumps(figures | {"used": peak_mb()}))


def window_plainly(folder, **options):
    views = [torch.load(folder / f"{view}.pth", **options)[70 : 70 + WINDOW] for view in VIEWS]
    return (torch.stack(views, 1).permute(0, 1, 4, 2, 3) / 255).contiguous()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--open", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.open:
        return measure_opening(arguments.open)
    with tempfile.TemporaryDirectory() as name:
        write(root := Path(name))
        runs = []
        command = [sys.executable, __file__, "--open", name]
        contenders = [
            lambda: runs.append(json.loads(subprocess.check_output(command))),
            lambda: load_all(root),
        ]
        _, loading = median_seconds(contenders, arguments.rounds)
        ours = {key: median(run[key] for run in runs) for key in runs[0]}
        print(
            f"opening {ours['seconds']:.3f} s, loading all {loading:.2f} s: {loading / ours['seconds']:.0f}x"
        )
        print("peak MB: {imports:.0f} after imports, {opened:.0f} opened, {used:.0f} in use".format(**ours))

        dataset = LiberoGoalDataset(root)
        readers = {
            "get_frames": lambda: dataset.get_frames(4, range(70, 70 + WINDOW))[0],
            "torch.load, mmap": lambda: window_plainly(dataset.demos[4], mmap=True),
            "torch.load": lambda: window_plainly(dataset.demos[4]),
        }
        assert torch.equal(readers["get_frames"](), readers["torch.load"]())
        for name, seconds in zip(readers, median_seconds(list(readers.values()), 31), strict=True):
            print(f"a window by {name}: {1000 * seconds:.1f} ms")


if __name__ == "__main__":
    main()
