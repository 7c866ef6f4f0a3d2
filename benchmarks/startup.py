"""How long `episodes inspect` and the commands' help take, beside importing numpy and pyarrow.

    uv run python benchmarks/startup.py DATASET... [--rounds N]

Each is a new process, timed in turns after one run that fills the caches of bytecode and of indexes.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from turns import median_seconds

TARGET = 2.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="+", type=Path, metavar="DATASET")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()

    train, episodes = (Path(sys.executable).with_name(name) for name in ("train", "episodes"))
    commands = {
        "import numpy, pyarrow": [sys.executable, "-c", "import numpy, pyarrow"],
        "train --help": [train, "--help"],
        "episodes --help": [episodes, "--help"],
    } | {f"inspect {path.name}": [episodes, "inspect", path] for path in arguments.datasets}

    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"XDG_CACHE_HOME": cache, "PYTHONDONTWRITEBYTECODE": ""}
        run = partial(subprocess.run, env=environment, stdout=subprocess.DEVNULL, check=True)
        runs = [partial(run, command) for command in commands.values()]
        first = median_seconds(runs, 1)
        times = median_seconds(runs, arguments.rounds)

    print("| Command | First run, ms | Median, ms | Times the imports |\n|---|---|---|---|")
    for name, once, seconds in zip(commands, first, times, strict=True):
        print(f"| `{name}` | {once * 1e3:.0f} | {seconds * 1e3:.0f} | {seconds / times[0]:.2f} |")
    slowest = max(times[-len(arguments.datasets) :]) / times[0]
    verdict = "met" if slowest <= TARGET else "missed"
    print(f"\nThe slowest `inspect`: {slowest:.2f} times the imports. The target of {TARGET:g} is {verdict}.")


if __name__ == "__main__":
    main()
