"""`train sample --prompts` on 100 prompts, beside one `train sample` command for each.

    uv run python benchmarks/prompts.py [--commands N]

The model is that of the default run, after two steps. Times are processor times of whole commands, in turns.
With `--commands` below 100, that many single commands are timed, and their median is scaled up.
The exit status is 1 if the table is not ten times as fast.
"""

import argparse
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

from kinoloom.data_io import open_dataset, tabletop

PROMPTS, LEAST_GAIN, ROUNDS = 100, 10, 3
CONFIG = Path(__file__).parents[1] / "wan_i2v.toml"


def train(*words: object) -> float:
    """Run a command, and return its processor time."""

    def used() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before, command = used(), [sys.executable, "-m", "kinoloom.train", *map(str, words)]
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise SystemExit(done.stderr)
    return used() - before


def prepare(folder: Path) -> list[tuple[str, Path]]:
    """Train the run, and write the table. Each prompt has a scene of its own."""
    tabletop.generate(folder / "data", PROMPTS)
    rows = []
    for number, episode in enumerate(open_dataset(folder / "data")):
        rows.append((episode.task, folder / f"{number}.png"))
        Image.fromarray(episode.frames(episode.cameras[0], [0])[0]).save(rows[-1][1])
    lines = [f"{prompt},{image.name}\n" for prompt, image in rows]
    (folder / "prompts.csv").write_text("".join(["prompt,image\n", *lines]))
    settings = [f"data.path={folder / 'data'}", f"run.dir={folder / 'run'}", f"cache.dir={folder / 'cache'}"]
    settings += ["train.steps=2", "optim.warmup_steps=0", "codec.clips=32", "eval.clips=1", "eval.videos=0"]
    train("--config", CONFIG, *(f"--set={each}" for each in settings))
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--commands", type=int, default=PROMPTS, help="how many single commands to time")
    count, tables, singles = min(max(parser.parse_args().commands, 1), PROMPTS), [], []
    with tempfile.TemporaryDirectory() as name:
        rows, sample = prepare(folder := Path(name)), ["sample", "--run-dir", folder / "run", "--nproc=1"]
        for turn in range(ROUNDS):
            tables.append(
                train(*sample, "--prompts", folder / "prompts.csv", "--out", folder / f"all-{turn}")
            )
            assert len(list(folder.glob(f"all-{turn}/*.mp4"))) == PROMPTS
            for prompt, image in rows[turn:count:ROUNDS]:
                out = image.with_suffix(".mp4")
                singles.append(train(*sample, "--instruction", prompt, "--image", image, "--out", out))
    table, single = statistics.median(tables), statistics.median(singles)
    commands = sum(singles) if count == PROMPTS else PROMPTS * single
    scaled = f", scaled from the median of {count}" if count < PROMPTS else ""
    print(f"{PROMPTS} commands: {commands:.0f} s ({single:.2f} s each{scaled})")
    print(f"one table of {PROMPTS} prompts: {table:.2f} s, {commands / table:.0f} times as fast")
    raise SystemExit(commands / table < LEAST_GAIN)
