"""Samples the missing videos of a table, on all ranks. Each holds the whole model, and works alone."""

import json
from collections.abc import Hashable, Mapping, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any

from xxhash import xxh3_64

from kinoloom.data_io import write_video
from kinoloom.runtime.errors import UsageError
from kinoloom.runtime.terminal import progress, say

from ..assets import Assets, digests_of
from ..checkpoint.metadata import CheckpointMetadata, is_within
from ..checkpoint.run_folder import RunFolder, Step
from ..config import Config
from ..data.images import read_actions, read_image
from ..distributed.consistency import require_one_config, require_one_folder
from ..distributed.parallel import evaluating
from ..distributed.world import World, join_world
from ..jobs import explaining_pytorch, sampling_recipe
from ..loop.model import set_up_model
from ..recipes.base import Prompt, Recipe
from .folder import VideoFolder
from .table import Row, Table

_OF_A_VIDEO = ("sampling", "ema.decay", "train.precision", "data.size", "data.frames", "data.buckets")
"""The keys and sections that bear on a video, besides those that the weights fix."""
_NAMED_COLUMNS = 10


@explaining_pytorch()
def sample_table(config: Config, table: Table, out: Path, step: Step, *, overwrite: bool) -> list[Path]:
    """Returns the video of each row."""
    with join_world(config.parallel.model_copy(update={"context": 1})) as world, ExitStack() as stack:
        require_one_config(config, world)
        checkpoint = world.on_main(lambda: RunFolder(config.run.dir).trained_or_first(config, step))
        alone = World(world.device)
        with world.synchronized_errors():
            recipe, assets = sampling_recipe(config, alone, checkpoint, quiet=not world.is_main)
        table = world.on_main(lambda: table.given(recipe.prompt_parts))
        rows, folder = table.rows, VideoFolder(out, table.rows)

        def start() -> tuple[set[int], list[list[int]]]:
            _announce(table)
            recipe.load_assets(assets, world.device)
            batches = _batches(recipe, rows)
            stack.enter_context(folder.claimed())
            missing = set(folder.start(_model_of(config, checkpoint, assets), overwrite=overwrite))
            folder.write_pages(config.run.dir.name, checkpoint.step if checkpoint else None)
            if missing:
                say(f"{len(missing):,} of {len(rows):,} videos to make; watch them in {folder.page()}")
            return missing, [batch for batch in batches if not missing.isdisjoint(batch)]

        missing, batches = world.on_main(start)
        require_one_folder(out, "--out", world)
        with world.synchronized_errors():
            if mine := batches[world.rank :: world.size]:
                model = set_up_model(config, recipe, assets, alone, checkpoint, ema=True, for_inference=True)
                numbers, label = list(chain(*mine)), "sampling on rank 0" if world.size > 1 else "sampling"
                advance = stack.enter_context(progress(label, len(numbers), show=world.is_main))
                with evaluating(model, config, world.device):
                    videos = recipe.sample_batches(model, ([_prompt_of(rows[n]) for n in it] for it in mine))
                    for done, (number, (video, fps)) in enumerate(zip(numbers, videos, strict=True), 1):
                        if number in missing:
                            write_video(folder.video(number), video, fps)
                        advance(done, "")
    if world.is_main:
        weights = f", with the weights of step {checkpoint.step}" if checkpoint else ""
        say(f"{out} has all {len(rows):,} videos{weights}; see {folder.page()}")
    return [folder.video(number) for number in range(len(rows))]


def _announce(table: Table) -> None:
    if table.unused:
        names = ", ".join(f"{name:.40}" for name in table.unused[:_NAMED_COLUMNS])
        say(f"note: this run has no use for the columns: {names}")
    if empty := [row for row in table.rows if not row.prompt]:
        say(f"note: rows with an empty prompt: {len(empty):,}, such as {empty[0].where}")


def _batches(recipe: Recipe, rows: Sequence[Row]) -> list[list[int]]:
    """Check every row, so that none fails after hours, and give each its place in a batch.

    That place depends on the rows before it alone, and so is the same on any ranks and after any resume.
    """
    batches: list[list[int]] = []
    newest: dict[Hashable, list[int]] = {}
    for number, row in enumerate(rows):
        try:
            recipe.check_prompt(prompt := _prompt_of(row))
        except UsageError as error:
            raise UsageError(f"{row.where}: {error}") from None
        kind, size = recipe.batching_of(prompt)
        if kind not in newest or len(newest[kind]) == size:
            newest[kind] = []
            batches.append(newest[kind])
        newest[kind].append(number)
    return batches


def _prompt_of(row: Row) -> Prompt:
    files = row.files
    image = read_image(files["image"]) if "image" in files else None
    goals = [read_image(files["goal"])] if "goal" in files else []
    actions = read_actions(files["actions"]) if "actions" in files else None
    return Prompt([row.prompt], row.seed, image, goals, actions, row.robot)


def _model_of(config: Config, checkpoint: CheckpointMetadata | None, assets: Assets) -> Mapping[str, Any]:
    """All that a video depends on, besides its row. A run may move, so its weights go by their checksums."""
    files = checkpoint and (checkpoint.files or checkpoint.config().to_toml())
    if checkpoint is None and (lora := config.train.lora_file):
        files = xxh3_64(lora.read_bytes()).hexdigest()
    weights = xxh3_64(json.dumps([files, digests_of(assets)], sort_keys=True).encode()).hexdigest()
    keys = (*_OF_A_VIDEO, *config.model_keys)
    settings = {key: value for key, value in config.flat().items() if is_within(key, keys)}
    return {"--step": checkpoint and checkpoint.step, "the weights' digest": weights} | settings
