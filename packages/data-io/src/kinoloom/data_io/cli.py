"""The `episodes` command. A subcommand is a module in `commands/` and a line in `COMMANDS`."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from .errors import DatasetError
from .terminal import describe_os_error, say

COMMANDS = {
    "inspect": "summarize a dataset",
    "check": "find what would stop or spoil a run",
    "view": "browse the episodes in a web page",
    "stats": "compute exact normalization statistics",
    "convert": "write a dataset of any format as LeRobot v3.0",
    "download": "fetch a dataset by its name, its Hub repository or its URL",
    "pack": "turn raw RLBench demonstrations into keyframe packages",
    "generate": "write simulated tabletop episodes as a LeRobot v3.0 dataset",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="episodes", description="Work with datasets of robot episodes.")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."
        )
        if words[:1] == [name]:  # Only the chosen command pays for its imports.
            module = importlib.import_module(f"{__package__}.commands.{name}")
            module.add_arguments(subparser)
            subparser.set_defaults(run=module.run)
    arguments = parser.parse_args(words)
    try:
        return int(arguments.run(arguments))
    except DatasetError as error:
        message, status = str(error), 2
    except BrokenPipeError:  # As in `episodes inspect PATH | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        message, status = describe_os_error(error)
    except KeyboardInterrupt:
        message, status = "interrupted", 130
    say(f"episodes: {message}")
    return status
