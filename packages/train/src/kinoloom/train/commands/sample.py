import argparse
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kinoloom.runtime.arguments import path_only
from kinoloom.runtime.errors import UsageError
from kinoloom.runtime.files import require_new_file

from ..checkpoint.run_folder import RunFolder
from ..data.images import read_image
from ..errors import cause_of
from .settings import add_run, add_step, config_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    add_step(parser)
    parser.add_argument(
        "--image", type=path_only, metavar="FILE", help="the first frame, unless the run takes none"
    )
    parser.add_argument(
        "--instruction",
        action="append",
        required=True,
        metavar="TEXT",
        help="what should happen; repeat it for a longer video, with a window for each",
    )
    parser.add_argument(
        "--goal",
        action="append",
        default=[],
        type=path_only,
        metavar="FILE",
        help="the last frame of each window, for a run with flow.goal",
    )
    parser.add_argument(
        "--actions", type=path_only, metavar="FILE", help="for a world model, a .npy of [steps, D]"
    )
    parser.add_argument("--robot", metavar="NAME", help="the member of data.mix whose actions they are")
    parser.add_argument("--out", type=path_only, required=True, metavar="FILE", help="the MP4 file to write")
    parser.add_argument("--overwrite", action="store_true", help="replace the file if it exists")
    parser.add_argument("--seed", type=int, default=0, help="chooses the noise (default: %(default)s)")


def run(arguments: argparse.Namespace) -> None:
    config = config_of(arguments)
    if arguments.out.suffix.lower() != ".mp4":
        raise UsageError(f"--out {arguments.out}: the video is an MP4 file; end its name with .mp4")
    require_new_file(arguments.out, overwrite=arguments.overwrite)
    RunFolder(config.run.dir).trained_or_first(config, arguments.step, verify=False)
    image = None if arguments.image is None else read_image(arguments.image)
    goals = [read_image(path) for path in arguments.goal]
    actions = None if arguments.actions is None else _read_actions(arguments.actions)
    from .. import jobs
    from ..recipes.base import Prompt

    prompt = Prompt(arguments.instruction, arguments.seed, image, goals, actions, arguments.robot)
    jobs.sample(config, prompt, arguments.out, arguments.step)


def _read_actions(path: Path) -> NDArray[np.float32]:
    try:
        actions = np.asarray(np.load(path, mmap_mode="r"), np.float32)
        if not np.isfinite(actions).all():
            raise ValueError("it holds NaN or infinity")
    except (OSError, ValueError, TypeError, EOFError) as error:
        cause = cause_of(error)
        raise UsageError(f"{path} cannot be read as actions ({cause}); give a .npy file of numbers") from None
    return actions
