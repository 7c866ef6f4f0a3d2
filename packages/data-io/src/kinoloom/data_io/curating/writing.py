"""The text of the edit list that holds a curation, with each reason as a comment."""

from collections.abc import Mapping

from kinoloom.runtime.terminal import printable

from ..editing.checksums import checksums_of
from ..episode import Dataset
from ..meaning import as_toml
from .proposals import Curation


def edit_list_text(dataset: Dataset, curation: Curation, source: Mapping[str, str]) -> str:
    """`source` holds the `path`, and any `name`, by which the list opens the dataset."""
    lines = [_comment("Proposed by `episodes curate`. Remove a line to keep what it leaves out.")]
    lines += [*(_comment(f"Note: {note}") for note in curation.notes), "version = 1"]
    if dead := curation.dead_cameras:
        kept = as_toml([camera for camera in dataset.cameras if camera not in dead])
        lines.append(
            f"cameras = {kept}  " + _comment("; ".join(f"{it} is {why}" for it, why in dead.items()))
        )
    lines += ["", "[[source]]", *(f"{key} = {as_toml(value)}" for key, value in source.items())]
    if drops := [f"  {it.episode},  {_comment(it.reason)}" for it in curation.proposals if it.keep is None]:
        lines += ["drop = [", *drops, "]"]
    for it in curation.proposals:
        if it.keep is not None:
            bounds = [f"start = {it.keep.start}"] * (it.keep.start > 0)
            bounds += [f"stop = {it.keep.stop}"] * (it.keep.stop < int(dataset.lengths[it.episode]))
            lines.append(f"episodes.{it.episode} = {{ {', '.join(bounds)} }}  {_comment(it.reason)}")
    if checksums := checksums_of(dataset, [it.episode for it in curation.proposals]):
        lines.append(f"checksums = {as_toml(checksums)}  # Tells if the numbers come to mean other episodes.")
    return "\n".join(lines) + "\n"


def _comment(text: str) -> str:
    return f"# {printable(' '.join(text.split()))}"
