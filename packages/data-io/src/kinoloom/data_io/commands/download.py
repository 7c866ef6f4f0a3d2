import argparse
import re
from pathlib import Path

from kinoloom.runtime.arguments import path_only
from kinoloom.runtime.errors import UsageError
from kinoloom.runtime.terminal import say, show

from .. import catalogue
from ..downloading import DownloadSource, download, list_files, terms_of
from ..downloading.transfer import format_size

_GENERATED_EPISODES = 200


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "name",
        nargs="?",
        metavar="NAME",
        help="a name in the catalogue, OWNER/REPOSITORY on the Hub, or a URL",
    )
    parser.add_argument(
        "out", nargs="?", type=path_only, metavar="OUT", help="a folder (default: named after it)"
    )
    parser.add_argument("--list", action="store_true", help="show the catalogue")
    parser.add_argument("--episodes", type=int, metavar="N", help="only the files of the first N episodes")
    parser.add_argument(
        "--include",
        action="append",
        default=[],
        metavar="PATTERN",
        help="only the metadata and these files or folders; may be repeated",
    )
    parser.add_argument(
        "--dry-run", action="store_true", help="print the files and their sizes, and fetch none"
    )
    parser.add_argument(
        "--workers", type=int, default=8, metavar="N", help="how many files at once (default: %(default)s)"
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.list:
        show(_catalogue())
        return 0
    if arguments.name is None:
        raise UsageError("name a dataset to download; --list shows the catalogue")
    for option in ("episodes", "workers"):
        if (value := getattr(arguments, option)) is not None and value < 1:
            raise UsageError(f"--{option} must be at least 1, not {value}")
    if arguments.dry_run and arguments.episodes:
        raise UsageError("--episodes must fetch the metadata, so it cannot go with --dry-run; leave one out")
    source = DownloadSource.named(arguments.name)
    out = (arguments.out or _folder_for(source)).expanduser()
    if source.url == "generated":
        return _generate(out, arguments.episodes or _GENERATED_EPISODES, arguments.dry_run)
    if source.entry:
        say(terms_of(source.entry))
    if arguments.dry_run:
        files = list_files(source, arguments.include)
        for file in files:
            show(f"{format_size(file.size):>10}  {file.name}")
        say(f"{len(files)} files, {format_size(sum(file.size for file in files))}")
    else:
        download(
            source, out, episodes=arguments.episodes, include=arguments.include, workers=arguments.workers
        )
        say(f"downloaded to {out}")
    return 0


def _generate(out: Path, episodes: int, dry_run: bool) -> int:
    from ..tabletop import generate

    if not dry_run:
        generate(out, episodes, show_progress=True)
    say(f"{'would write' if dry_run else 'wrote'} {episodes} generated episodes to {out}")
    return 0


def _folder_for(source: DownloadSource) -> Path:
    """The name in the catalogue, or else the last part of the URL that is no version number."""
    if source.entry:
        return Path(source.entry.name)
    words = re.sub(r"(@|/tree/)[^/]*", "", source.url).split("/")
    return Path(next((word for word in reversed(words) if not re.fullmatch(r"[\d.]*", word)), "dataset"))


def _catalogue() -> str:
    rows = [("NAME", "FORMAT", "FPS", "DOWNLOAD", "DATASET")]
    for entry in catalogue.entries():
        how = "by hand"
        if entry.source:
            how = "gated" if entry.obtain else "yes"
        rows.append((entry.name, entry.format, f"{entry.fps:g}" if entry.fps else "varies", how, entry.title))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
