"""The one encoding that all video of a camera gets.

LeRobot's tools join the files of a camera end to end, and edit only codecs that they can write.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import cache
from typing import Any

from ..episode import Episode, Size
from ..errors import DatasetError
from ..media.encoding import Encoding, can_encode, encoding_for
from ..media.remuxing import UNREADABLE, VideoSource

_EDITABLE = ("h264", "hevc", "av1")
_SELF_DESCRIBING = ("h264", "av1")
"""When files of these are joined, each brings its own header along. Others must all have the same."""


def choose_encoding(
    probed: Sequence[Episode], camera: str, size: Size, declared: Mapping[str, Any] | None
) -> Encoding:
    """The encoding that most of the `probed` episodes can be copied in, or else our own.

    `declared` is the camera's feature in a LeRobot source. Such a camera keeps its encoding even where it
    must be encoded anew, so that the two can be merged.
    """
    votes: Counter[tuple[str, str] | None] = Counter()
    delays, headers = Counter[tuple[str, str]](), set[bytes | None]()
    with ExitStack() as stack:
        opened = cache(lambda path: stack.enter_context(closing(VideoSource(path))))
        for episode in probed:
            with suppress(DatasetError, *UNREADABLE):  # The conversion meets it again, and reports it.
                if (span := episode.video(camera)) is None:
                    votes[None] += 1
                    continue
                source = opened(span.path)
                cut, kind = source.cut(span.first_frame, len(episode)), (source.codec, source.pixel_format)
                votes[kind if source.size == size and (cut or declared) else None] += 1
                delays[kind] = max(delays[kind], source.delay, cut.delay if cut else 0)
                headers.add(source.header if cut else None)
    ours = encoding_for("auto", size)
    if not votes or (usual := votes.most_common(1)[0][0]) is None or not can_encode(*usual, size):
        return ours
    details = (declared or {}).get("info")
    names_no_codec = declared and not (isinstance(details, dict) and details.get("video.codec"))
    if usual[0] not in _EDITABLE and not names_no_codec:  # LeRobot goes by that name.
        return ours
    if usual[0] not in _SELF_DESCRIBING and (len(headers) > 1 or None in headers or len(votes) > 1):
        return ours
    return replace(ours, codec=usual[0], pixel_format=usual[1], delay=delays[usual])
