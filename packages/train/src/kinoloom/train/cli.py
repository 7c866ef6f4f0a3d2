"""The `train` command. It imports torch only once the config and the paths are known to be good."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tomli_w
from numpy.typing import NDArray

from kinoloom.data_io import open_dataset
from kinoloom.data_io.terminal import say

from . import launch
from .config import Config, load_config
from .errors import EXPECTED, UsageError, as_train_error
from .nodes import Nodes
from .plan.cluster import Cluster
from .policy import command as serving
from .run_folder import RunFolder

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
    arguments = _parser(command).parse_args(words[1:] if command else words)
    launch.follow_launcher()
    try:
        if command == "serve":
            return serving.run(arguments)
        config = _config(arguments)
        if command == "sample":
            _sample(config, arguments)
        elif command == "plan":
            _plan(arguments)
        elif command == "export":
            _export(config, arguments)
        else:
            _run_in_ranks(config, words, arguments, command)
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
    if command == "serve":
        return serving.parser(_COMMANDS[command])
    if command is None:
        others = "".join(f"\n  train {name:<8}{summary}" for name, summary in _COMMANDS.items())
        parser = argparse.ArgumentParser(
            prog="train",
            description="Train a model, or resume the run in run.dir.",
            epilog=f"other commands:{others}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        parser.add_argument("--config", type=Path, required=True, metavar="FILE", help="a TOML config")
        parser.set_defaults(run_dir=None)
    else:
        parser = argparse.ArgumentParser(prog=f"train {command}", description=_COMMANDS[command])
        source = parser.add_mutually_exclusive_group(required=True)
        source.add_argument("--run-dir", type=Path, metavar="DIR", help="the run folder")
        source.add_argument(
            "--config", type=Path, metavar="FILE", help="or the config that it was trained with"
        )
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="override a setting; repeatable"
    )
    if command == "sample":
        parser.add_argument(
            "--image", type=Path, metavar="FILE", help="the first frame, unless the run takes none"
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
            type=Path,
            metavar="FILE",
            help="the last frame of each window, for a run with flow.goal",
        )
        parser.add_argument(
            "--actions", type=Path, metavar="FILE", help="for a world model, a .npy of [steps, D]"
        )
        parser.add_argument("--robot", metavar="NAME", help="the member of data.mix whose actions they are")
        parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="the MP4 file to write")
        parser.add_argument("--seed", type=int, default=0, help="chooses the noise (default: %(default)s)")
    elif command == "plan":
        Cluster.add_options(parser)
    elif command == "export":
        parser.add_argument(
            "--out", type=Path, required=True, metavar="PATH", help="a new folder, or for lora a new file"
        )
        parser.add_argument(
            "--to",
            type=str.lower,
            choices=("diffusers", "official", "lora", "policy"),
            help="a pipeline (the default), Wan's own layout, adapters for diffusers and ComfyUI, "
            "or (the default for a policy) a folder for load_policy and `train serve`",
        )
        parser.add_argument(
            "--dtype",
            choices=("float32", "bfloat16"),
            default="float32",
            help="of the weights (default: %(default)s)",
        )
    else:
        parser.add_argument(
            "--nproc", type=_positive, metavar="N", help="ranks to start (default: one per GPU, or one)"
        )
        Nodes.add_options(parser)
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _config(arguments: argparse.Namespace, more: Sequence[str] = ()) -> Config:
    if arguments.run_dir is None:
        return load_config(arguments.config, [*arguments.set, *more])
    if not (arguments.run_dir / "config.toml").is_file():
        raise UsageError(
            f"{arguments.run_dir} is not a run folder, as it has no config.toml; give the run.dir of a run"
        )
    here = "run." + tomli_w.dumps({"dir": str(arguments.run_dir)})  # The folder may have been moved.
    return load_config(arguments.run_dir / "config.toml", [here, *arguments.set, *more])


def _run_in_ranks(
    config: Config, words: list[str], arguments: argparse.Namespace, command: str | None
) -> None:
    if not launch.inside_torchrun():  # Ranks check these together, since their machines may differ.
        if config.data.path is not None:
            open_dataset(config.data.path, name=config.data.name, allow_outside=config.data.allow_outside)
        if command == "eval":
            RunFolder(config.run.dir).trained(config)
    nodes = Nodes() if launch.inside_torchrun() else Nodes.parse(arguments)
    ranks = launch.count_ranks(arguments.nproc)
    launch.check_ranks(config, ranks * nodes.count, training=command is None)
    if ranks * nodes.count > 1 and not launch.inside_torchrun():
        launch.launch(words, ranks, nodes)
    else:
        from . import jobs

        {None: jobs.train, "eval": jobs.evaluate, "cache": jobs.cache}[command](config)


def _plan(arguments: argparse.Namespace) -> None:
    cluster = Cluster.parse(arguments)
    from .plan.command import show_plan

    show_plan(lambda more: _config(arguments, more), cluster, as_json=arguments.json)


def _sample(config: Config, arguments: argparse.Namespace) -> None:
    if arguments.out.suffix.lower() != ".mp4":
        raise UsageError(f"--out {arguments.out}: the video is an MP4 file; end its name with .mp4")
    RunFolder(config.run.dir).trained(config)
    image = None if arguments.image is None else _read_image(arguments.image)
    goals = [_read_image(path) for path in arguments.goal]
    actions = None if arguments.actions is None else _read_actions(arguments.actions)
    from . import jobs
    from .recipes.base import Prompt

    prompt = Prompt(arguments.instruction, arguments.seed, image, goals, actions, arguments.robot)
    jobs.sample(config, prompt, arguments.out)


def _export(config: Config, arguments: argparse.Namespace) -> None:
    out, one_file = arguments.out, arguments.to == "lora"
    if one_file != (out.suffix == ".safetensors"):
        remedy = "is one file; end its name with" if one_file else "is a folder; choose a name without"
        raise UsageError(f"--out {out}: this export {remedy} .safetensors")
    if out.exists() and (one_file or not out.is_dir() or any(out.iterdir())):
        raise UsageError(f"--out {out} exists; remove it, or choose another name")
    RunFolder(config.run.dir).trained(config)
    from . import jobs

    jobs.export(config, out, arguments.to, arguments.dtype)


def _read_actions(path: Path) -> NDArray[np.float32]:
    try:
        actions = np.asarray(np.load(path, mmap_mode="r"), np.float32)
        if not np.isfinite(actions).all():
            raise ValueError("it holds NaN or infinity")
    except (OSError, ValueError, TypeError, EOFError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(f"{path} cannot be read as actions ({cause}); give a .npy file of numbers") from None
    return actions


def _read_image(path: Path) -> NDArray[np.uint8]:
    from PIL import Image, ImageOps

    try:
        with Image.open(path, formats=("PNG", "JPEG", "WEBP", "BMP", "TIFF", "GIF", "PPM")) as image:
            upright = ImageOps.exif_transpose(image)
            if upright.mode.startswith("I;16"):  # Pillow would clip these to white rather than scale them.
                upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
            return np.asarray(upright.convert("RGB"))
    except (OSError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(f"{path} cannot be read as an image ({cause}); give a PNG or JPEG file") from None
