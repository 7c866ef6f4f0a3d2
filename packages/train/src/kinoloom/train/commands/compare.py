import argparse
from pathlib import Path

from kinoloom.runtime.arguments import path_only
from kinoloom.runtime.errors import UsageError
from kinoloom.runtime.files import write_text
from kinoloom.runtime.terminal import say

from ..report.compare import MARK, MOST_RUNS, comparison_page
from .settings import require_run_folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", nargs="+", type=path_only, metavar="RUN", help=f"up to {MOST_RUNS} run folders"
    )
    parser.add_argument(
        "--out",
        type=path_only,
        default=Path("compare.html"),
        metavar="FILE",
        help="the page (default: %(default)s)",
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="replace a file that is not an earlier comparison"
    )


def run(arguments: argparse.Namespace) -> None:
    out: Path = arguments.out
    if len(arguments.runs) > MOST_RUNS:
        raise UsageError(f"{len(arguments.runs)} runs are too many to tell apart; name at most {MOST_RUNS}")
    for folder in arguments.runs:
        require_run_folder(folder)
    if out.is_dir():
        raise UsageError(f"--out {out} is a folder; name the file to write, such as {out / 'compare.html'}")
    if out.is_file() and not arguments.overwrite:
        with out.open("rb") as file:
            if MARK.encode() not in file.read(1000):
                raise UsageError(
                    f"{out} exists; choose another name with --out, or replace it with --overwrite"
                )
    write_text(out, comparison_page(arguments.runs))
    say(f"wrote {out}")
