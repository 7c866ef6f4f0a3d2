"""A listening socket for servers that give each connection a thread, which stalled clients cannot exhaust."""

import errno
import socket
import struct
import threading
import time
from contextlib import suppress
from typing import Any

MOST_CONNECTIONS = 128
"""A websocket takes four of the usual 1,024 open files."""
STALL_S = 30
"""How long a client may leave an answer unread."""

_PASSING = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


class Listener(socket.socket):
    """Takes over a `listening` socket, and keeps at most `MOST_CONNECTIONS` of those that it accepts open.

    One more takes the place of the one that has been silent longest. If all are kept, it is closed at once.
    """

    def __init__(self, listening: socket.socket) -> None:
        super().__init__(fileno=listening.detach())
        self._lock = threading.Lock()
        self._kept_until: dict[socket.socket, float] = {}

    @property
    def is_crowded(self) -> bool:
        """Whether over half of the places were taken when the last client came."""
        return 2 * len(self._kept_until) > MOST_CONNECTIONS

    def keep(self, connection: socket.socket, seconds: float = 0) -> None:
        """Note that a connection is in use, and let no newcomer take its place for that long."""
        with self._lock:
            if connection in self._kept_until:
                self._kept_until[connection] = time.monotonic() + seconds

    def accept(self) -> tuple[socket.socket, Any]:
        connection, address = self._accept_once_there_is_room()
        with suppress(OSError):  # The client may have left already.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", STALL_S, 0))
        with self._lock:
            kept = {each: until for each, until in self._kept_until.items() if each.fileno() >= 0}
            kept[connection] = time.monotonic()
            if len(kept) > MOST_CONNECTIONS:
                del kept[idlest := min(kept, key=kept.__getitem__)]
                _hang_up(idlest)
            self._kept_until = kept
        return connection, address

    def close(self) -> None:
        """Also end the connections that are not kept, so that their threads do not hold up an exit."""
        super().close()
        with self._lock:
            for connection, until in self._kept_until.items():
                if until <= time.monotonic():
                    _hang_up(connection)

    def _accept_once_there_is_room(self) -> tuple[socket.socket, Any]:
        while True:
            try:
                return super().accept()
            except OSError as error:
                if error.errno not in _PASSING:
                    raise
                time.sleep(0.05)


def _hang_up(connection: socket.socket) -> None:
    """Its own thread then meets the end of the stream, and closes it."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
