import argparse

from kinoloom.runtime.arguments import path_only
from kinoloom.runtime.errors import UsageError
from kinoloom.runtime.files import require_new_file

from ..checkpoint.run_folder import RunFolder
from ..config import Config
from ..data.images import read_actions, read_image
from ..distributed.nodes import Nodes
from .ranks import add_ranks, relaunched
from .settings import add_run, add_step, config_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    add_step(parser)
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument(
        "--instruction",
        action="append",
        metavar="TEXT",
        help="what should happen; repeat it for a longer video, with a window for each",
    )
    what.add_argument(
        "--prompts",
        type=path_only,
        metavar="FILE",
        help="or a table with a row for each video: its `prompt`, and its `image` if the run takes one",
    )
    parser.add_argument(
        "--image", type=path_only, metavar="FILE", help="the first frame, unless the run takes none"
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
    parser.add_argument(
        "--out",
        type=path_only,
        required=True,
        metavar="PATH",
        help="the MP4 file to write, or with --prompts the folder, in which the same command resumes",
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="replace the file, or the folder's videos that would differ"
    )
    parser.add_argument("--seed", type=int, default=0, help="chooses the noise (default: %(default)s)")
    add_ranks(parser)


def run(arguments: argparse.Namespace) -> None:
    (_one_video if arguments.prompts is None else _table)(config_of(arguments), arguments)


def _table(config: Config, arguments: argparse.Namespace) -> None:
    from ..prompts.table import read_table

    for name in ("image", "goal", "actions", "robot"):
        if getattr(arguments, name):
            raise UsageError(f"--{name} does not go with --prompts; give the table a column named {name}")
    if arguments.out.suffix.lower() == ".mp4":
        raise UsageError(f"--out {arguments.out}: with --prompts, name a folder for the videos")
    table = read_table(arguments.prompts, arguments.seed)
    RunFolder(config.run.dir).trained_or_first(config, arguments.step, verify=False)
    if not relaunched(arguments):
        from ..prompts.job import sample_table

        sample_table(config, table, arguments.out, arguments.step, overwrite=arguments.overwrite)


def _one_video(config: Config, arguments: argparse.Namespace) -> None:
    if (arguments.nproc or 1) * Nodes.parse(arguments).count > 1:
        raise UsageError("one video takes one process; leave out --nproc and --nodes, or give --prompts")
    if arguments.out.suffix.lower() != ".mp4":
        raise UsageError(f"--out {arguments.out}: the video is an MP4 file; end its name with .mp4")
    require_new_file(arguments.out, overwrite=arguments.overwrite)
    RunFolder(config.run.dir).trained_or_first(config, arguments.step, verify=False)
    image = None if arguments.image is None else read_image(arguments.image)
    goals = [read_image(path) for path in arguments.goal]
    actions = None if arguments.actions is None else read_actions(arguments.actions)
    from .. import jobs
    from ..recipes.base import Prompt

    prompt = Prompt(arguments.instruction, arguments.seed, image, goals, actions, arguments.robot)
    jobs.sample(config, prompt, arguments.out, arguments.step)
