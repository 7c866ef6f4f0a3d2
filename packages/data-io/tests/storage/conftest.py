"""moto's S3 server on loopback, behind a proxy that counts what passes and can spoil it."""

import logging
import os
import re
import socket
import socketserver
import struct
import threading
import uuid
from contextlib import suppress

import numpy as np
import pytest

from kinoloom.data_io.storage import retries, store


class Proxy(socketserver.ThreadingTCPServer):
    """One request for each connection. `fault` takes a request's head, and names what happens to it."""

    daemon_threads, request_queue_size = True, 128

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.upstream, self.url = upstream, f"http://127.0.0.1:{self.server_address[1]}"
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def reset(self):
        self.requests, self.sizes, self.spoilt = [], [], []

    def spoil_now_and_then(self):
        """Every third request fails, in each of the ways by turns."""
        ways = ("cut", "reset", "503", "cut", "drop", "500")
        self.fault = lambda head: None if len(self.requests) % 3 else ways[len(self.spoilt) % len(ways)]

    def stop(self):
        self.shutdown()
        self.server_close()


class _Relay(socketserver.StreamRequestHandler):
    def handle(self):
        proxy = self.server
        head = b"".join(iter(lambda: self.rfile.readline().replace(b"\r\n", b"\n").lstrip(b"\n"), b""))
        if not head:
            return
        proxy.requests.append(head.decode())
        if fault := proxy.fault(head.decode()):
            proxy.spoilt.append(fault)
        if fault == "drop":
            return
        if fault and fault.isdigit():
            self.wfile.write(
                f"HTTP/1.1 {fault} No\r\nContent-Length: 0\r\nConnection: close\r\n\r\n".encode()
            )
            return
        head = re.sub(rb"(?im)^connection:.*\n", b"", head) + b"Connection: close\n\n"
        with socket.create_connection(proxy.upstream) as upstream, upstream.makefile("rb") as answer:
            upstream.sendall(head.replace(b"\n", b"\r\n"))
            reply = answer.read()
        if fault:
            body = len(reply.partition(b"\r\n\r\n")[2])
            reply = reply[: len(reply) - (body + 1) // 2] if body else b""
        proxy.sizes.append(len(reply))
        with suppress(OSError):
            self.wfile.write(reply)
        if fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    def resolve(host, *others, real=socket.getaddrinfo, **options):
        assert host in ("127.0.0.1", "localhost"), f"a request is about to go to {host}"
        return real(host, *others, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    for name in [name for name in os.environ if re.match(r"(?i)AWS_|\w+_proxy$", name)]:
        monkeypatch.delenv(name)
    for name, value in {
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "BOTO_CONFIG": os.devnull,
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(retries, "PAUSES_S", (0,) * len(retries.PAUSES_S))
    monkeypatch.setattr(retries, "FIRST_PAUSES_S", (0,) * len(retries.FIRST_PAUSES_S))


@pytest.fixture(scope="session")
def moto():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield (proxy := Proxy(server.get_host_and_port()))
    proxy.stop()
    server.stop()


@pytest.fixture
def proxy(moto, only_loopback, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", moto.url)
    moto.fault = lambda head: None
    moto.reset()
    return moto


@pytest.fixture
def unconnected(monkeypatch):
    """The other tests share one client, which is slow to make."""
    monkeypatch.setattr(store, "_STORES", {})


@pytest.fixture
def upload(proxy):
    """Puts a file or a folder under the test's own prefix, past the proxy, and gives its URL."""
    from moto.core import DEFAULT_ACCOUNT_ID
    from moto.s3.models import get_canned_acl, s3_backends

    backend, bucket, prefix = s3_backends[DEFAULT_ACCOUNT_ID]["aws"], "robots", uuid.uuid4().hex
    if bucket not in backend.buckets:
        backend.create_bucket(bucket, "us-east-1")

    def put(path):
        for each in [path, *path.rglob("*")]:
            key = f"{prefix}/{each.relative_to(path.parent)}"
            if each.is_file():
                backend.put_object(bucket, key, each.read_bytes()).set_acl(get_canned_acl("public-read"))
            elif each.name in ("meta", "episodes", "data"):  # As a console marks a folder.
                backend.put_object(bucket, f"{key}/", b"")
        return f"s3://{bucket}/{prefix}/{path.name}"

    return put


@pytest.fixture
def assert_same():
    def check(remote, local):
        for name in ("format", "fps", "cameras", "columns", "action_columns", "state_columns", "notes"):
            assert getattr(remote, name) == getattr(local, name), name
        assert remote.lengths.tolist() == local.lengths.tolist()
        assert len(list(remote.problems())) == len(list(local.problems()))
        for there, here in ((remote[index], local[index]) for index in {0, len(local) - 1}):
            assert (there.name, there.task) == (here.name, here.task)
            steps = [len(here) - 1, 0]
            for name in local.columns:
                np.testing.assert_array_equal(there.column(name), here.column(name), strict=True)
            for camera in local.cameras:
                np.testing.assert_array_equal(there.frames(camera, steps), here.frames(camera, steps))
            for camera in here.depth_cameras:
                np.testing.assert_array_equal(there.depth(camera, steps), here.depth(camera, steps))

    return check
