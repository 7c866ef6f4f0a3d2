"""The viewer outlasts clients that stall."""

import errno
import http.client
import socket
import threading
from contextlib import ExitStack, closing

import pytest

from kinoloom.data_io import open_dataset
from kinoloom.data_io.viewing import server as viewing
from kinoloom.runtime import listening


@pytest.fixture
def address(v3):
    with viewing.Server(open_dataset(v3)) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server.server_address
        server.shutdown()


def status(address):
    with closing(http.client.HTTPConnection(*address, timeout=10)) as connection:
        connection.request("GET", "/dataset")
        return connection.getresponse().status


def test_the_longest_stalled_make_room(address, monkeypatch):
    monkeypatch.setattr(listening, "MOST_CONNECTIONS", 8)
    with ExitStack() as stack:
        stalled = [stack.enter_context(socket.create_connection(address, 10)) for _ in range(30)]
        assert status(address) == 200
        assert [each.recv(1) for each in stalled[:22]] == [b""] * 22


def test_a_request_that_never_ends_times_out(address, monkeypatch):
    monkeypatch.setattr(viewing._Handler, "timeout", 0.05)
    with socket.create_connection(address, 10) as stalled:
        stalled.sendall(b"GET /data")
        assert stalled.recv(1) == b""


def test_a_listener_that_is_out_of_files_waits(monkeypatch):
    def accept(self):
        if faults:
            raise OSError(faults.pop(), "Too many open files")
        return plain(self)

    faults, plain = [errno.EMFILE] * 2, socket.socket.accept
    monkeypatch.setattr(socket.socket, "accept", accept)
    with (
        listening.Listener(socket.create_server(("127.0.0.1", 0))) as listener,
        socket.create_connection(listener.getsockname()) as client,
        listener.accept()[0] as connection,
    ):
        assert connection.getpeername() == client.getsockname() and not faults
