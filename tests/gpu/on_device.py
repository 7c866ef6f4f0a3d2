"""Runs `train` commands on the GPU, or where there is none on a pretend one, and reports on each.

A request is a line of JSON with `words`, and with `plant` any code to run first. The answer has the exit
`status` or the `error`, and for each training step the `waits`: the lines that made the host wait.
"""

import json
import os
import sys
import traceback
import warnings
from contextlib import ExitStack
from unittest import mock

import torch

from kinoloom.train import jobs
from kinoloom.train.cli import main
from kinoloom.train.distributed import world
from kinoloom.train.loop.train_step import TrainStep

steps, in_step = [], False


def note_wait(*_, **__):
    if in_step:
        frame = next(each for each in reversed(traceback.extract_stack()) if "/kinoloom/" in each.filename)
        steps[-1].append(f"{frame.filename.rpartition('/kinoloom/')[2]}: {frame.line}")


def watched(self, *arguments, step=TrainStep.__call__):
    global in_step
    steps.append([])
    with warnings.catch_warnings(), ExitStack() as stack:
        if torch.cuda.is_available():
            warnings.simplefilter("ignore")
            warnings.filterwarnings("always", "called a synchronizing CUDA operation")
            warnings.showwarning = note_wait
            torch.cuda.set_sync_debug_mode("warn")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        in_step = True
        try:
            return step(self, *arguments)
        finally:
            in_step = False


def serve():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    if not torch.cuda.is_available():
        import pretend

        device = pretend.install()
        pretend.Remote.on_wait = note_wait
        world.local_device = jobs.local_device = lambda: device
    TrainStep.__call__ = watched
    for request in map(json.loads, sys.stdin):
        steps.clear()
        try:
            exec(request["plant"], {"mock": mock, "torch": torch})
            answer = {"status": main(request["words"])}
        except Exception:
            answer = {"error": traceback.format_exc()}
        mock.patch.stopall()
        print(json.dumps(answer | {"waits": steps}), file=answers, flush=True)


if __name__ == "__main__":
    serve()
