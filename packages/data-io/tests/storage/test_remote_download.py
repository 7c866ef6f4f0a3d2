"""Downloads from buckets with and without keys, and servers that ask for a wait. All are on loopback."""

import json
import threading
import time
from email.utils import formatdate
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from huggingface_hub import constants

from kinoloom.data_io.cli import main
from kinoloom.data_io.storage import retries, store

PAUSES_S = retries.PAUSES_S


def held_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and ".kinoloom" not in str(path))
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def test_a_private_bucket_is_fetched_with_the_keys(v3, upload, proxy, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(store, "_STREAM_BYTES", 8000)
    url = upload(v3)
    proxy.fault = lambda head: None if "Credential=dummy/" in head else "403"
    assert main(["download", url, str(tmp_path / "out")]) == 0 and held_in(tmp_path / "out") == held_in(v3)
    assert not proxy.spoilt

    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "another")
    assert main(["download", url, str(tmp_path / "denied")]) == 2
    assert "check AWS_ACCESS_KEY_ID" in capsys.readouterr().err


def test_a_public_bucket_needs_none(v3, upload, tmp_path, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert main(["download", upload(v3) + "/meta/info.json", str(tmp_path / "out")]) == 0
    assert held_in(tmp_path / "out") == {"info.json": (v3 / "meta/info.json").read_bytes()}


class Limiting(BaseHTTPRequestHandler):
    """One file, as the Hub and as a web server have it. It refuses until the test's clock says `opens_s`."""

    def do_GET(self):
        server, headers, status, data = self.server, {}, 200, b"abc"
        if "/tree/" in self.path:
            blob = "f2ba8f84ab5c1bce84a7b441cb1959cfc7093b7f"
            data = json.dumps([{"type": "file", "path": "a.txt", "size": 3, "oid": blob}]).encode()
        elif self.path.startswith("/api/"):
            data = json.dumps({"id": "lab/set", "sha": "c" * 40}).encode()
        if server.limited in self.path and sum(server.slept) < server.opens_s:
            status, headers, data = server.status, server.told, b""
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Limiting) as server:
        server.url, server.slept = f"http://127.0.0.1:{server.server_port}", []
        server.limited, server.status, server.told, server.opens_s = "", 429, {}, 25
        files = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(retries, "time", SimpleNamespace(sleep=server.slept.append, time=time.time))
        # The Hub's library has its own few tries for a listing, which would take minutes.
        monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=lambda _: None))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("limited", ["/api/datasets/lab/set?", "/tree/", "/resolve/"])
def test_the_hub_is_waited_for_as_it_asks(server, tmp_path, capsys, limited):
    server.limited, server.told = limited, {"RateLimit": '"resolvers";r=0;t=25'}
    assert main(["download", "lab/set", str(tmp_path / "out")]) == 0
    assert server.slept == [26] and held_in(tmp_path / "out") == {"a.txt": b"abc"}
    assert "waiting 26 s" in capsys.readouterr().err


@pytest.mark.parametrize("status", [429, 503])
def test_retry_after_is_seconds_or_a_date(server, tmp_path, status):
    for number, told in enumerate(["40", formatdate(time.time() + 40, usegmt=True)]):
        server.slept.clear()
        server.status, server.told = status, {"Retry-After": told}
        assert main(["download", f"{server.url}/a.txt", str(tmp_path / str(number))]) == 0
        assert len(server.slept) == 1 and 25 < server.slept[0] <= 41


def test_a_quota_of_five_minutes_is_outlasted_untold_but_no_wait_is_endless(server, tmp_path, monkeypatch):
    monkeypatch.setattr(retries, "PAUSES_S", PAUSES_S)
    server.opens_s = 300
    assert main(["download", f"{server.url}/a.txt", str(tmp_path / "a")]) == 0
    for told, waits in (("86400", 0), ("0", 12)):
        server.slept.clear()
        server.told = {"Retry-After": told}
        assert main(["download", f"{server.url}/a.txt", str(tmp_path / "b")]) == 1
        assert len(server.slept) == waits


def test_a_private_google_bucket_goes_through_its_driver(server, tmp_path, monkeypatch):
    class SignedIn(MemoryFileSystem):
        store, pseudo_dirs = {}, [""]

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("gs://"))

    SignedIn().pipe("gs://lab/set/a.txt", b"abc")
    monkeypatch.setattr(
        fsspec, "get_filesystem_class", partial(driver, fsspec.get_filesystem_class, SignedIn)
    )
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
    server.status = 401
    assert main(["download", "gs://lab/set", str(tmp_path / "out")]) == 0
    assert held_in(tmp_path / "out") == {"a.txt": b"abc"}


def driver(real, of_google, scheme):
    return of_google if scheme == "gs" else real(scheme)
