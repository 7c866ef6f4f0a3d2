"""Something-Something V2: a WebM file for each clip, and a JSON array of labels for each split."""

from pathlib import Path

from ....episode import Dataset
from ....storage.reading import inside
from .. import cells
from ..listing import ListingBuilder, cached_listing, split_in
from ..spans import SpanDataset
from ..tables import columns_in
from ..walking import children, videos_by_stem

LOOKS_LIKE = "Something-Something's labels/train.json"

_FPS = 12
_COLUMNS = {"id": ["id"], "label": ["label"], "template": ["template"]}


def detect(path: Path) -> bool:
    return bool(_label_files(path))


def read(path: Path) -> Dataset:
    files, found = _label_files(path), videos_by_stem(path)

    def fill(builder: ListingBuilder) -> None:
        for file in files:
            for row in builder.read(file, _COLUMNS):
                clip = row.need("id", cells.text)
                video = found.get(clip) or inside(f"20bn-something-something-v2/{clip}.webm", row)
                builder.add(
                    video,
                    row.get("label", cells.caption) or "",
                    fps=_FPS,
                    name=clip,
                    split=split_in(file.stem),
                )

    listing = cached_listing("something_something", path, files, found.values(), fill)
    return SpanDataset("something_something", path, listing.downloaded(set(found.values())))


def _label_files(root: Path) -> list[Path]:
    """The test split is left out: its clips have no captions."""
    folders = [root, *children(root, "labels|annotations|20bn-something-something-download-package-labels")]
    for folder in [*folders, *(inner for outer in folders[1:] for inner in children(outer, "labels"))]:
        files = children(folder, r"(something-something-v2-)?(train|validation)\.json")
        if any(columns_in(file, _COLUMNS) == set(_COLUMNS) for file in files):
            return files
        if files and children(root, "20bn-something-something-v2"):
            return files
    return []
