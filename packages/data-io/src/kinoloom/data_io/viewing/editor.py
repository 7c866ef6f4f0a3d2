"""What the page may do to an edit list: change one episode at a time, undo that, and ask for proposals."""

import threading
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ..editing.checksums import checksums_of
from ..editing.lists import named_episodes
from ..editing.rewriting import rewritten
from ..episode import Dataset
from ..errors import DatasetError
from ..storage.reading import well_formed
from .content import explain
from .listfile import ListFile

if TYPE_CHECKING:
    from ..curating import Curation

_Edit = dict[str, Any]
"""What a list says of one episode: `drop`, `failed`, and the `parts` that are kept, if not all is."""

_UNEDITED: _Edit = {"drop": False, "failed": False, "parts": []}
_MOST_UNDONE = 200


@dataclass(frozen=True)
class _Change:
    source: int
    episode: int
    edits: tuple[_Edit, _Edit]
    texts: tuple[str, str]
    """Each pair is before and after."""


class Editor:
    """Every change is saved at once. Methods take a source's number among `file.sources`."""

    def __init__(self, file: ListFile, propose: Callable[[Dataset], "Curation"]) -> None:
        self.file, self._propose = file, propose
        self._lock = threading.RLock()
        self._done, self._undone = deque[_Change](maxlen=_MOST_UNDONE), deque[_Change]()
        self._proposals: dict[int, dict[str, Any]] = {}

    def state(self, source: int) -> dict[str, Any]:
        with self._lock:
            self.file.refresh()
            return {
                "file": self.file.path.name,
                "sources": [each.place[0].name for each in self.file.sources],
                "source": source,
                "edits": self._edits(source),
                "canFail": not self.file.sources[source].dataset.source_paths,
                "canUndo": bool(self._done),
                "canRedo": bool(self._undone),
            }

    def proposals(self, source: int) -> dict[str, Any]:
        """Empty until they are found. The first call starts the search."""
        with self._lock:
            if source not in self._proposals:
                self._proposals[source] = {}
                threading.Thread(target=self._search, args=[source], daemon=True).start()
            return self._proposals[source]

    def change(self, source: int, request: Any) -> dict[str, Any]:
        """Give an `episode` the edit `after`, provided that the file still has the edit `before`."""
        dataset = self.file.sources[source].dataset
        match request:
            case {
                "episode": int(episode),
                "before": dict(before),
                "after": {"drop": bool(drop), "failed": bool(failed), "parts": list(parts)},
            } if 0 <= episode < len(dataset) and not (
                failed > before.get("failed", 0) and dataset.source_paths
            ):
                episode = int(episode)
            case _:
                raise DatasetError("that is no edit of an episode; load the page again")
        if parts != before.get("parts"):
            parts = [_tidied(part, int(dataset.lengths[episode])) for part in parts]
        after = {"drop": drop, "failed": failed, "parts": [] if parts == [{}] else parts}
        with self._lock:
            self.file.refresh()
            if after != before:
                text = self.file.text
                self.file.save(self._with_edit(source, episode, before, after))
                self._done.append(_Change(source, episode, (before, after), (text, self.file.text)))
                self._undone.clear()
            return self.state(source)

    def step(self, source: int, *, back: bool) -> dict[str, Any]:
        """Undo or redo. Where nobody else has saved the file since, its very text comes back."""
        with self._lock:
            taken, given = (self._done, self._undone) if back else (self._undone, self._done)
            self.file.refresh()
            if not taken:
                return self.state(source)
            last, (now, then) = taken.pop(), (1, 0) if back else (0, 1)
            if self.file.text == last.texts[now]:
                self.file.save(last.texts[then])
            else:
                self.file.save(self._with_edit(last.source, last.episode, last.edits[now], last.edits[then]))
            given.append(last)
            return self.state(source) | {"changed": [last.source, last.episode]}

    def _edits(self, source: int) -> dict[int, _Edit]:
        table = self.file.table_of(self.file.sources[source])[1]
        dropped, failed = set(table.get("drop", ())), set(table.get("failed", self._own_failures(source)))
        return {
            n: {"drop": n in dropped, "failed": n in failed, "parts": table["episodes"].get(n, [])}
            for n in sorted(named_episodes(table) | failed)
        }

    def _own_failures(self, source: int) -> list[int]:
        failed = self.file.sources[source].dataset.failed
        return [] if failed is None else np.flatnonzero(failed).tolist()

    def _with_edit(self, source: int, episode: int, before: _Edit, after: _Edit) -> str:
        opened, edits, text = self.file.sources[source], self._edits(source), self.file.text
        if edits.get(episode, _UNEDITED) != before:
            raise DatasetError(
                f"episode {episode} was changed in {self.file.path.name} meanwhile; that stands"
            )
        position, edits[episode] = self.file.table_of(opened)[0], after
        # The list's `failed` takes the place of what the dataset's files say, so it repeats theirs.
        for key, unsaid in (("drop", []), ("failed", self._own_failures(source))):
            if after[key] != before[key]:
                numbers = sorted(number for number, edit in edits.items() if edit[key])
                text = rewritten(text, position, (key,), None if numbers == unsaid else numbers)
        if (parts := after["parts"]) != before["parts"]:
            value = parts[0] if len(parts) == 1 else parts or None
            text = rewritten(text, position, ("episodes", str(episode)), value)
        named = named_episodes(self.file.tables_in(text)[1][opened.place])
        return rewritten(text, position, ("checksums",), checksums_of(opened.dataset, named) or None)

    def _search(self, source: int) -> None:
        try:
            found = self._propose(self.file.sources[source].dataset)
        except Exception as error:
            self._proposals[source] = {"episodes": {}, "notes": [f"no proposals: {explain(error)}"]}
            return
        dead = [
            f"camera {name} is {why}; leave it out with `cameras`" for name, why in found.dead_cameras.items()
        ]
        self._proposals[source] = {
            "episodes": {
                it.episode: {"reason": it.reason, "keep": it.keep and (it.keep.start, it.keep.stop)}
                for it in found.proposals
            },
            "notes": [*dead, *found.notes],
        }


def _tidied(part: Mapping[str, Any], length: int) -> dict[str, Any]:
    """A part as the list has it, without the bounds that are the episode's own."""
    whole = {"start": 0, "stop": length, "task": None}
    match isinstance(part, dict) and whole | part:
        case {"start": int(start), "stop": int(stop), "task": str() | None as task} if (
            0 <= start < stop <= length
        ):
            given = {"start": int(start), "stop": int(stop), "task": task and well_formed(task)}
            return {key: value for key, value in given.items() if value != whole[key]}
    raise DatasetError(
        f"a part must keep some of the episode's {length} steps; keep it whole, and trim again"
    )
