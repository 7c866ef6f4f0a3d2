"""The `train` command. A subcommand is a module in `commands/` and a line in `_COMMANDS`.

Each imports torch only once the config and the paths are known to be good.
"""

import argparse
import os
import signal
from collections.abc import Sequence

from kinoloom.runtime.program import Program
from kinoloom.runtime.terminal import say

_COMMANDS = {
    "init": "Write a config to start from, and fill it in from a dataset.",
    "plan": "Work out a run's size and its memory on each GPU, with no weights or data.",
    "preview": "Write a page of what a run will be fed, and each episode's share. It builds no model.",
    "cache": "Encode a run's clips and instructions ahead of training; again, only what is missing.",
    "export": "Write a run's checkpoint as a model that other programs load.",
    "eval": "Evaluate a run's checkpoint. Earlier results stay in its evaluations.jsonl and its report.",
    "sample": "Make a video from an image and an instruction, or one for each row of a table of prompts.",
    "compare": "Write one page for several runs: the settings that differ, curves, and the same clips.",
    "serve": "Answer a robot's observations with a policy's actions, in openpi's websocket protocol.",
}


def _call(arguments: argparse.Namespace) -> int:
    from .distributed.launcher_link import hand_to_launcher, link_to_launcher
    from .distributed.ranks import inside_torchrun
    from .errors import EXPECTED, as_train_error

    link_to_launcher()
    try:
        arguments.run(arguments)
    except BrokenPipeError:
        raise
    except EXPECTED as cause:
        error = as_train_error(cause)
        if not hand_to_launcher(error):
            rank = f" (rank {os.environ['RANK']})" if inside_torchrun() else ""
            say(f"train{rank}: {error}")
        return error.status
    return 0


PROGRAM = Program(
    "train",
    "kinoloom-train",
    "Train a model, or resume the run in run.dir.",
    f"{__package__}.commands",
    _COMMANDS,
    default="train",
    resumable=("train", "cache"),
    call=_call,
)


def main(argv: Sequence[str] | None = None) -> int:
    # A rank may be waiting for others in native code, where only SIGTERM's own action can end it.
    return PROGRAM.main(argv, [signal.SIGINT]) if "RANK" in os.environ else PROGRAM.main(argv)
