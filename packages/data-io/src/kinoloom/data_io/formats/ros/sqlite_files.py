"""Goes through a .db3 file of rosbag2 once, and later fetches single messages by their row."""

import os
import sqlite3
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import lru_cache
from pathlib import Path

from ...errors import DatasetError
from ...storage import is_remote
from ...storage.fingerprints import file_fingerprint
from ...storage.lfs import refuse_lfs_pointer
from .topics import Receive, Subscribe, Topic

_Row = tuple[int, int, int, bytes]


def scan(path: Path, subscribe: Subscribe) -> list[str]:
    """Deliver every message, and return notes. A file that is cut off is read as far as it is sound."""
    with path.open("rb") as file:
        header = file.read(32)
    page_bytes = int.from_bytes(header[16:18]) if header[16:18] != b"\0\1" else 1 << 16
    is_cut = path.stat().st_size < page_bytes * int.from_bytes(header[28:32])
    with _reading(path), closing(_connect(path)) as database:
        if (log := path.with_name(f"{path.name}-wal")).exists() and log.stat().st_size:
            raise DatasetError(
                f"{path} was not closed, and some of it is still in {log.name}; once nothing records to it, "
                "join them with `sqlite3 FILE 'PRAGMA wal_checkpoint'`"
            )
        receivers = _subscribe_all(database, subscribe)
        rows = database.execute("SELECT rowid, topic_id, timestamp, data FROM messages ORDER BY rowid")
        for row, topic, time_ns, data in _sound_rows(rows, page_bytes) if is_cut else rows:
            if topic not in receivers or type(time_ns) is not int or type(data) is not bytes:
                raise sqlite3.DatabaseError(f"row {row} is no message")
            receivers[topic](time_ns, memoryview(data), 0, row)
    return [f"{path.name} is cut off, and is read as far as it goes"] if is_cut else []


def fetch(path: Path, places: list[tuple[int, int]]) -> Iterator[memoryview]:
    with _reading(path):
        database = _kept_open(path, file_fingerprint(path), os.getpid(), threading.get_ident())
        for _, row in places:
            with database.blobopen("messages", "data", row, readonly=True) as blob:
                data = blob.read()
            yield memoryview(data)


@lru_cache(32)
def _kept_open(path: Path, *owner: object) -> sqlite3.Connection:
    """Connecting costs as much as decoding a picture. `owner` tells files, processes and threads apart."""
    return _connect(path)


def _connect(path: Path) -> sqlite3.Connection:
    if is_remote(path):
        raise DatasetError(f"{path} is sqlite3, which cannot be read at a URL; download it, or use MCAP")
    # "immutable" takes no lock and leaves no file beside the bag.
    uri = f"{path.absolute().as_uri()}?mode=ro&immutable=1"
    database = sqlite3.connect(uri, uri=True, check_same_thread=False)
    database.execute("PRAGMA writable_schema = ON")  # Only so does SQLite open a file that is cut off.
    return database


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, UnicodeDecodeError) as error:
        refuse_lfs_pointer(path)
        raise DatasetError(f"{path} is damaged, or no bag ({error}); copy it again") from None


def _subscribe_all(database: sqlite3.Connection, subscribe: Subscribe) -> dict[int, Receive]:
    # A view in the place of a table would be a program of the file's.
    tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE rootpage > 0")}
    if not {"topics", "messages"} <= tables:
        raise sqlite3.DatabaseError("it has no tables of topics and messages")
    definitions = {}
    if "message_definitions" in tables:
        query = "SELECT topic_type, encoded_message_definition FROM message_definitions"
        definitions = dict(database.execute(query).fetchall())
    topics = database.execute("SELECT id, name, type, serialization_format FROM topics").fetchall()
    return {
        number: subscribe(Topic(*map(str, (name, kind, serialization, definitions.get(kind) or ""))))
        for number, name, kind, serialization in topics
    }


def _sound_rows(rows: Iterator[_Row], page_bytes: int) -> Iterator[_Row]:
    """The rows of a file that is cut off, but for the last ones: SQLite fills up half a page with zeros."""
    waiting: deque[_Row] = deque()
    size = 0
    try:
        for row in rows:
            if type(row[3]) is not bytes:
                return
            waiting.append(row)
            size += len(row[3])
            while size - len(waiting[0][3]) > page_bytes:
                size -= len(waiting[0][3])
                yield waiting.popleft()
    except sqlite3.DatabaseError:
        return
