"""The config that `train init --from visuomotor` makes for a small LeRobot dataset, against holding still.

uv run python benchmarks/real_robot.py DATASET [--seeds 0 1 2] [--episodes 0 1] [--set KEY=VALUE]

Each episode is held out in turn, and the error is taken at every one of its steps.
"""

import argparse
import contextlib
import io
import json
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from kinoloom.data_io import open_dataset
from kinoloom.train.cli import main as train

TARGET = 0.8


def holding_out(dataset: Path, episode: int, copy: Path) -> Path:
    """The dataset, with that episode as its validation part."""
    shutil.copytree(dataset, copy)
    info = json.loads((copy / "meta/info.json").read_bytes())
    info["splits"] = {"train": f"0:{info['total_episodes']}", "val": f"{episode}:{episode + 1}"}
    (copy / "meta/info.json").chmod(0o644)
    (copy / "meta/info.json").write_text(json.dumps(info))
    return copy


def quietly(*words: object) -> None:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(said := io.StringIO()):
        status = train(list(map(str, words)))
    if status:
        raise SystemExit(said.getvalue())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--episodes", type=int, nargs="+", help="the episodes to hold out (default: each)")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    lengths = open_dataset(args.dataset).lengths
    ratios: dict[int, list[float]] = {seed: [] for seed in args.seeds}
    print("held out  seed   error  holding still  ratio  processor s")
    for episode in args.episodes or range(len(lengths)):
        with tempfile.TemporaryDirectory() as name:
            work = Path(name)
            data = holding_out(args.dataset, episode, work / "data")
            quietly("init", data, "--from", "visuomotor", "--out", work / "policy.toml")
            for seed in args.seeds:
                run, began = work / f"run-{seed}", time.process_time()
                own = [f"run.dir={run}", f"run.seed={seed}", f"cache.dir={work / 'cache'}"]
                settings = [*own, f"eval.clips={lengths[episode]}", *args.set]
                quietly("--config", work / "policy.toml", *(f"--set={each}" for each in settings))
                figures = json.loads((run / "eval.json").read_bytes())
                error, still = figures["action_error"], figures["action_error_hold_still"]
                ratios[seed].append(error / still)
                spent = time.process_time() - began
                print(f"{episode:8}{seed:6}{error:8.4f}{still:15.4f}{error / still:7.2f}{spent:13.0f}")
    for seed, each in ratios.items():
        print(f"seed {seed}: mean ratio {statistics.mean(each):.3f} (target: at most {TARGET})")


if __name__ == "__main__":
    main()
