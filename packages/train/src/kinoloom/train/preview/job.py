"""Opens a run's data as training would, and writes the preview. No model is built."""

from collections.abc import Iterator

from kinoloom.data_io.storage import is_remote
from kinoloom.runtime.errors import UsageError
from kinoloom.runtime.files import write_text
from kinoloom.runtime.terminal import progress, say

from ..assets import Assets
from ..checkpoint.run_folder import RunFolder
from ..checkpoint.stored import first_model
from ..config import Config
from ..data.run_data import DatasetRecipe
from ..distributed.world import local_device
from ..jobs import explaining_pytorch
from ..report.page import render
from .accounts import Accounts
from .folder import FILES, PreviewFolder, write_index, write_rows
from .samples import SampleWriter


@explaining_pytorch()
def preview(config: Config, folder: PreviewFolder, count: int, *, whole: bool, round_trip: bool) -> None:
    recipe = config.build()
    if not isinstance(recipe, DatasetRecipe):
        raise UsageError(f"the recipe {config.recipe} trains on no episodes, so there are none to preview")
    recipe.open_data(slice(0, None, 1))
    views = [source.view for source in recipe.data.sources.named.values()]
    folder.require_outside(p for view in views for p in view.source_paths or [view.path] if not is_remote(p))
    assets, notes = _follow_the_run(config, recipe)
    accounts = Accounts(recipe.data)
    codec = recipe.round_trip(assets, local_device(), whole=whole) if round_trip and count else None
    with folder.new_files() as files, progress("previewing", count) as advance:
        writer, samples = SampleWriter(files, recipe.data.fps, codec, whole=whole), []
        for position in range(count):
            sample = recipe.sample_at(position)
            samples.append(writer.write(position, sample, accounts.episode(sample.source, sample.episode)))
            advance(position + 1, "")
        write_index(files, (each.record for each in samples))
        write_rows(files / "remarks.json", accounts.remark_rows())
    write_rows(folder.shares, accounts.share_rows())
    values = {"config": config, "accounts": accounts, "samples": samples, "files": FILES}
    notes += [*_sampling_notes(config, recipe), *writer.notes()]
    write_text(folder.page, render("preview.html", notes=notes, fps=recipe.data.fps, **values))
    say(f"wrote {folder.page}")


def _follow_the_run(config: Config, recipe: DatasetRecipe) -> tuple[Assets, list[str]]:
    """Take the episodes of the run that `train` would resume or start from. Returns assets and notes."""
    notes = []
    try:
        if checkpoint := RunFolder(config.run.dir).latest():
            checkpoint.require_same(config, resuming=True)
    except UsageError as error:
        checkpoint, notes = None, [f"This is a new run, which `train` would not start yet: {error}."]
    if checkpoint:
        recipe.check_data(assets := checkpoint.assets(), resuming=True)
        return assets, [
            f"The run has begun, and keeps the episodes of its checkpoint of step {checkpoint.step:,}."
        ]
    if first := first_model(config):
        recipe.start_from(assets := first.assets())
        return assets, notes
    return {}, notes


def _sampling_notes(config: Config, recipe: DatasetRecipe) -> Iterator[str]:
    if changes := [f"{key} = {value:g}" for key, value in recipe.augmentations().items() if value]:
        yield f"Within its step, a sample is then changed at random by {', '.join(changes)}."
    if recipe.cache_folder() is not None:
        yield "The run trains from the latent cache, so no clip is cut or cropped at random."
