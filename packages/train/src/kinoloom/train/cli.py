"""The `train` command. A subcommand is a module in `commands/` and a line in `_COMMANDS`.

Each imports torch only once the config and the paths are known to be good.
"""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from kinoloom.data_io.terminal import say

from . import launch
from .errors import EXPECTED, as_train_error

_COMMANDS = {
    "plan": "Work out a run's size and its memory on each GPU, with no weights or data.",
    "cache": "Encode a run's clips and instructions ahead of training; again, only what is missing.",
    "export": "Write a run's newest checkpoint as a model that other programs load.",
    "eval": "Evaluate a run's newest checkpoint, and write its eval.json, samples and report again.",
    "sample": "Make a video from an image and an instruction, with a run's newest checkpoint.",
    "serve": "Answer a robot's observations with a policy's actions, in openpi's websocket protocol.",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    command = words[0] if words and words[0] in _COMMANDS else None
    module = importlib.import_module(f"{__package__}.commands.{command or 'train'}")
    module.add_arguments(parser := _parser(command))
    arguments = parser.parse_args(words[1:] if command else words, argparse.Namespace(words=words))
    launch.follow_launcher()
    try:
        module.run(arguments)
    except EXPECTED as cause:
        error = as_train_error(cause)
        if not launch.hand_to_launcher(error):
            say(
                f"train (rank {os.environ['RANK']}): {error}"
                if launch.inside_torchrun()
                else f"train: {error}"
            )
        return error.status
    except KeyboardInterrupt:
        say("train: interrupted" + ("" if command else "; run the command again to resume"))
        return 130
    return 0


def _parser(command: str | None) -> argparse.ArgumentParser:
    if command is not None:
        return argparse.ArgumentParser(prog=f"train {command}", description=_COMMANDS[command])
    others = "".join(f"\n  train {name:<8}{summary}" for name, summary in _COMMANDS.items())
    return argparse.ArgumentParser(
        prog="train",
        description="Train a model, or resume the run in run.dir.",
        epilog=f"other commands:{others}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
