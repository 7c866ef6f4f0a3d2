import argparse
from pathlib import Path

from kinoloom.runtime.arguments import path_only
from kinoloom.runtime.errors import UsageError
from kinoloom.runtime.files import require_new_file, write_text
from kinoloom.runtime.terminal import say

from ..checkpoint.run_config import require_run_folder
from ..report.compare import MARK, MOST_RUNS, comparison_page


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
    require_new_file(out, overwrite=arguments.overwrite or _is_comparison(out))
    write_text(out, comparison_page(arguments.runs))
    say(f"wrote {out}")


def _is_comparison(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return MARK.encode() in file.read(1000)
