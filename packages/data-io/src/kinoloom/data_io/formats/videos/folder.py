"""A folder of videos that has no manifest. Its other files hold captions, or are named as not read."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from ...errors import DatasetError
from ...meaning import unstated
from ..common.arrays import natural
from ..common.folders import split_named
from . import cells
from .captions import read_lines
from .columns import is_prose
from .listing import ListingBuilder, VideoListing
from .locating import locate, path_from
from .manifest import refuse_unread_table
from .tables import SUFFIXES, head_of
from .walking import is_picture, is_video, stem, walk

_VIDEO_LISTS = ("videos.txt", "video.txt")
_CAPTION_LISTS = tuple(f"{name}{s}.txt" for name in ("prompt", "caption", "instruction") for s in ("", "s"))
PICTURE_CAPTIONS = (".txt", ".caption")
_CAPTION_SUFFIXES = (*PICTURE_CAPTIONS, ".json")
_PARALLEL = re.compile(r"(?<![^/])(videos?|clips|images|pictures|captions?|prompts?|metas|texts?|txt)/")
"""Folders that keep the videos apart from their captions."""
_KEY = re.compile(
    r"""(?:^|(?<="))([^\s",;:|]{1,255}+)(?:"?\s*[\t,;:|]\s*[\["]*|(?<=\.\w{3}) )[^\W\d]""", re.MULTILINE
)
"""What stands before a text, at the start of a line or as a key of JSON."""
_OTHER_TABLE = re.compile(
    r"(?<![^/])(meta\w*|manifest|captions?|prompts?|labels|annotations)\.(xlsx?|ods|ya?ml|pkl|parquet)$",
    re.IGNORECASE,
)
_PROBED_FILES = 8


def read_folder(root: Path, stated: Mapping[str, str], allow_outside: bool, pictures: bool) -> VideoListing:
    """`stated` is the user's `manifest`, in which "" says that no file holds captions, or lists videos."""
    if column := stated.get("caption"):
        raise DatasetError(f"{root} has no manifest, and so no column {column!r}; name no caption")
    videos, others = [], {}
    for prefix, _, names in walk(root):
        for name in names:
            if is_video(name):
                videos.append(prefix + name)
            else:
                others[(prefix + name).lower()] = prefix + name
    videos.sort(key=lambda path: (natural(path), path))
    bare = _claim_beside(videos, others) if others else []
    builder, asks = ListingBuilder(), "" not in stated.values()

    listed = tuple(_add_lists(root, others, allow_outside, builder)) if asks else ()
    bare = [video for video in bare if not video.startswith(listed)]
    files = dict(_caption_files(root, bare, others)) if asks and others else {}
    for video in videos:
        if not video.startswith(listed):
            split = split_named(video.partition("/")[0]) if "/" in video else ""
            builder.add(video, files.get(video, ""), caption_is_file=video in files, split=split)
    for picture, caption in _captioned_pictures(videos, others, listed) if pictures else ():
        builder.add(picture, caption, caption_is_file=True, split=split_named(picture.partition("/")[0]))

    if asks and others and not listed:
        _refuse_unread(root, list(others.values()), [video for video in bare if video not in files])
    if others:
        builder.notes.append(_not_read(sorted(others.values())))
    return locate(root, builder.listing(), set(videos)) if listed else builder.listing()


def _claim_beside(videos: list[str], others: dict[str, str]) -> list[str]:
    """Take the text files that are named after a video out of `others`. Returns the videos without one."""
    names = [(f"{video.rpartition('.')[0]}.txt".lower(), f"{video}.txt".lower()) for video in videos]
    bare = [video for video, (a, b) in zip(videos, names, strict=True) if a not in others and b not in others]
    for pair in names:
        for name in pair:
            others.pop(name, None)
    return bare


def _add_lists(
    root: Path, others: dict[str, str], allow_outside: bool, builder: ListingBuilder
) -> Iterator[str]:
    """Add the videos of each videos.txt, with the lines of the prompt.txt beside it. Yields their folders."""
    for path in [path for path in others if path.rpartition("/")[2] in _VIDEO_LISTS]:
        folder = path[: path.rfind("/") + 1]
        if not (found := [folder + name for name in _CAPTION_LISTS if folder + name in others]):
            continue
        prefix = others[path][: others[path].rfind("/") + 1]
        names, texts, *more = (root / others.pop(each) for each in (path, *found))
        if more:
            raise DatasetError(
                f"{texts} and {more[0].name} could both caption {names.name}; keep one of them"
            )
        paths, captions = read_lines(names), read_lines(texts)
        if len(paths) != len(captions) or any(
            caption and not path for path, caption in zip(paths, captions, strict=True)
        ):
            paths, captions = list(filter(None, paths)), list(filter(None, captions))
        if len(paths) != len(captions):
            raise DatasetError(
                f"{texts} has {len(captions)} captions for the {len(paths)} videos of {names.name}; "
                "give each video one line"
            )
        for video, caption in zip(paths, captions, strict=True):
            if video:
                builder.add(path_from(root, prefix, video, names, allow_outside), cells.caption(caption))
        yield prefix


def _caption_files(root: Path, videos: list[str], others: dict[str, str]) -> Iterator[tuple[str, str]]:
    """Each video that has a caption elsewhere, with that file, which is taken out of `others`."""
    places = {_PARALLEL.sub("", path): path for path in others if path.endswith(_CAPTION_SUFFIXES)}
    used, by_folder = set(), defaultdict(list)
    for video in videos if places else ():
        place = _PARALLEL.sub("", video.lower())
        names = (stem + suffix for suffix in _CAPTION_SUFFIXES for stem in (place.rpartition(".")[0], place))
        if own := next((places[name] for name in names if name in places), None):
            used.add(own)
            yield video, others[own]
        else:
            by_folder[place[: place.rfind("/") + 1]].append(video)
    for folder, sharing in by_folder.items():
        if shared := next(
            (places[folder + name] for name in _CAPTION_LISTS if folder + name in places), None
        ):
            if len(sharing) > 1 and len(read_lines(root / others[shared])) > 1:
                cause = f"no videos.txt says which video each line of {others[shared]} is for (write one)"
                raise unstated(root, cause, "manifest", {"caption": ""})
            used.add(shared)
            yield from ((video, others[shared]) for video in sharing)
    for path in used:
        del others[path]


def _captioned_pictures(
    videos: list[str], others: dict[str, str], listed: tuple[str, ...]
) -> list[tuple[str, str]]:
    """Each picture that has a text file of its own, with it. Both are taken out of `others`.

    One that is named after a video is its thumbnail or its first frame.
    """
    if not (pictures := [path for path in others.values() if is_picture(path)]):
        return []
    taken = {_PARALLEL.sub("", video.lower()).rpartition(".")[0] for video in videos}
    texts = {_PARALLEL.sub("", path): path for path in others if path.endswith(PICTURE_CAPTIONS)}
    found = []
    for picture in sorted(pictures, key=lambda path: (natural(path), path)):
        bare = (place := _PARALLEL.sub("", picture.lower())).rpartition(".")[0]
        names = [each + suffix for suffix in PICTURE_CAPTIONS for each in (bare, place)]
        caption = next((texts[name] for name in names if name in texts), None)
        if caption and bare not in taken and not picture.startswith(listed):
            found.append((picture, others[caption]))
    for path in {path.lower() for pair in found for path in pair}:
        del others[path]
    return found


def _refuse_unread(root: Path, others: list[str], uncaptioned: list[str]) -> None:
    """Raise if one of the other files seems to hold what the videos lack."""
    for table in [path for path in others if path.lower().endswith(SUFFIXES)][:_PROBED_FILES]:
        refuse_unread_table(root, table, uncaptioned)
    if not uncaptioned:
        return
    stems = {stem(video) for video in uncaptioned}
    texts = [path for path in others if path.lower().endswith((".txt", *SUFFIXES))][:_PROBED_FILES]
    found = [path for path in texts if _has_captions_for(stems, root / path)]
    if found := found or list(filter(_OTHER_TABLE.search, others)):
        cause = (
            f"{found[0]} is not read (put each caption in a .txt file named as its video, or in a manifest)"
        )
        raise unstated(root, cause, "manifest", {"caption": ""})


def _has_captions_for(stems: set[str], path: Path) -> bool:
    """Whether a file has sentences, and is named after one of the videos or has one of them as a key."""
    names = [path.stem, re.split("[._-](?=[^._-]*$)", path.stem)[0], *_KEY.findall(head := head_of(path))]
    return not stems.isdisjoint(map(stem, names)) and is_prose(head + " ")


def _not_read(paths: list[str]) -> str:
    suffixes = [Path(path).suffix.lower() for path in paths]
    kinds = Counter(suffixes).most_common()
    named = [
        paths[suffixes.index(kind)] + (f" and {n - 1} like it" if n > 1 else "") for kind, n in kinds[:8]
    ]
    others = " and others" if kinds[8:] else ""
    return f"not read, as neither videos, captioned pictures nor captions: {', '.join(named)}{others}"
