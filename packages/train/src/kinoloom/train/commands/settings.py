"""The options that give a command its config."""

import argparse
from collections.abc import Sequence

from kinoloom.runtime.arguments import path_only

from ..checkpoint.run_config import run_config
from ..checkpoint.run_folder import Step
from ..config import Config, load_config


def add_run(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--run-dir", type=path_only, metavar="DIR", help="the run folder")
    source.add_argument("--config", type=path_only, metavar="FILE", help="or the run's TOML config")
    add_overrides(parser)


def add_step(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--step",
        type=_step,
        metavar="N|best",
        help="the checkpoint of that step, or that with the lowest held-out loss (default: the newest)",
    )


def _step(text: str) -> Step:
    if text.lower() == "best":
        return "best"
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither the number of a step nor best")
    return int(text)


def add_overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="override a setting; repeatable"
    )


def config_of(arguments: argparse.Namespace, more: Sequence[str] = ()) -> Config:
    if arguments.run_dir is None:
        return load_config(arguments.config, [*arguments.set, *more])
    return run_config(arguments.run_dir, [*arguments.set, *more])
