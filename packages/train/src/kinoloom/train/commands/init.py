import argparse
import os
import pkgutil
import re
import shlex
from pathlib import Path

from kinoloom.data_io import DatasetError, EditedDataset, open_dataset
from kinoloom.data_io.commands import add_dataset_options
from kinoloom.data_io.curating import Curation
from kinoloom.runtime.arguments import path_only
from kinoloom.runtime.errors import UsageError
from kinoloom.runtime.files import write_text
from kinoloom.runtime.terminal import say, show

from ..config import load_config, templates
from ..data.filling import Filling
from ..policy.config import WindowConfig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", nargs="?", metavar="PATH", help="a dataset to fill the config in from")
    add_dataset_options(parser)
    parser.add_argument(
        "--from",
        dest="template",
        default=templates.DEFAULT,
        metavar="CONFIG",
        help="the shipped config to start from (default: %(default)s)",
    )
    parser.add_argument("--list", action="store_true", help="show the shipped configs")
    parser.add_argument(
        "--out", type=path_only, metavar="FILE", help="the file to write (default: CONFIG.toml)"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace it if it exists")


def run(arguments: argparse.Namespace) -> None:
    if arguments.list:
        for name, path in templates.shipped().items():
            show(f"{name:<20}" + f"\n{'':<20}".join(templates.heading(path)))
        return
    source = templates.find(arguments.template)
    out = arguments.out or Path(source.name)
    if out.is_dir():
        raise UsageError(f"--out {out} is a folder; give the name of a file, such as {out / source.name}")
    template = templates.read(source)
    advice = None
    if arguments.path is not None:
        advice = _advice(_use_dataset(template, source, arguments).curation, arguments)
    elif arguments.name or arguments.allow_outside:
        raise UsageError("--name and --allow-outside describe a dataset; give its PATH too")
    if os.path.lexists(out) and not arguments.overwrite:
        raise UsageError(f"{out} exists; choose another name with --out, or replace it with --overwrite")
    write_text(out, template.text())
    say(f"wrote {out}; start the run with: train --config {shlex.quote(str(out))}")
    if advice:
        say(advice)


def _advice(curation: Curation, arguments: argparse.Namespace) -> str | None:
    """Points to `episodes curate`, if it would find something."""
    found = [f"episode {each.episode}: {each.reason}" for each in curation.proposals]
    found += [f"camera {camera} is {reason}" for camera, reason in curation.dead_cameras.items()]
    if not (found := found + curation.notes):
        return None
    options = ["--name", arguments.name] if arguments.name else []
    options += ["--allow-outside"] * arguments.allow_outside
    command = shlex.join(["episodes", "curate", arguments.path, *options, "--out", "curated.toml"])
    return f"note: the data may have flaws ({found[0]}); to leave them out, first run: {command}"


def _use_dataset(template: templates.Template, source: Path, arguments: argparse.Namespace) -> Filling:
    given: str = arguments.path
    if not given.strip():
        raise UsageError("PATH is empty; give a dataset, or leave it out")
    if given.removesuffix(".toml") in templates.shipped() and not Path(given).is_dir():
        raise UsageError(f"{given} is a shipped config, not a dataset; choose it with --from {given}")
    config = load_config(source)
    if config.fill_function is None:
        raise UsageError(f"{source.stem} reads no dataset; leave out PATH, or choose another with --from")
    place = given if "://" in given else os.path.abspath(os.path.expanduser(given))  # noqa: PTH100, PTH111
    if re.search("[\ud800-\udfff]", place):
        raise UsageError(f"{place} is not UTF-8, as a config must be; rename it, or give a link to it")
    dataset = open_dataset(place, name=arguments.name, allow_outside=arguments.allow_outside)
    dataset = EditedDataset(dataset, state=config.data.state, action=config.data.action)
    if isinstance(config, WindowConfig) and not dataset.action_columns:
        dataset.require_known_action()
        raise DatasetError(f"{dataset.path} has no actions; use a dataset that has, or --from wan_i2v")

    own, template.settings = template.settings, {}
    label = re.sub(r"[^\w.-]+", "_", place.partition("?")[0].rstrip("/").rpartition("/")[2])
    template.set("run.dir", f"runs/{source.stem}-{label}")
    template.set("data.path", place)
    if arguments.name:
        template.set("data.name", arguments.name)
    if arguments.allow_outside:
        template.set("data.allow_outside", True)
    template.settings |= own
    template.drop("data.tabletop", "data.demonstrations", "data.mix", "data.weighting")
    # A fine-tune's heading names its weights and its hardware. Any other is about the shipped data.
    shipped, template.heading = template.heading if config.is_pretrained else [], []
    pkgutil.resolve_name(config.fill_function)(filling := Filling(template, dataset), config)
    template.heading += ["", f"It started as the shipped {source.name}{':' if shipped else '.'}"]
    template.heading += [f"  {line}" for line in shipped]
    return filling
