"""Against a server on loopback that answers as the Hub, a Google bucket and a plain web server do."""

import base64
import hashlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

import pytest

from kinoloom.data_io import cli, open_dataset
from kinoloom.data_io.downloading import transfer
from kinoloom.data_io.storage import retries, store

COMMIT = "c0ffee" + "0" * 34


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, files = urlsplit(self.path), self.server.files
        path, query = unquote(url.path), {key: values[0] for key, values in parse_qs(url.query).items()}
        if path == "/api/datasets/lab/set":
            self.reply(json.dumps({"id": "lab/set", "sha": COMMIT}).encode())
        elif path == f"/api/datasets/lab/set/tree/{COMMIT}":
            self.reply(json.dumps([self.on_the_hub(*each) for each in files.items()]).encode())
        elif path.startswith(prefix := f"/datasets/lab/set/resolve/{COMMIT}/"):
            self.reply(b"", 302, Location="/web/" + quote(path.removeprefix(prefix)))
        elif path.startswith("/api/datasets/"):
            self.reply(b"{}", 403, **{"X-Error-Code": "GatedRepo"})
        elif path.endswith("/o"):
            at, self.server.prefix = int(query.get("pageToken", 0)), query.get("prefix", "")
            page = {"items": [self.in_a_bucket(*each) for each in list(files.items())[at : at + 2]]}
            self.reply(
                json.dumps(page | ({"nextPageToken": str(at + 2)} if at + 2 < len(files) else {})).encode()
            )
        elif query.get("alt") == "media":
            self.send_file(path.partition("/o/")[2].removeprefix(self.server.prefix))
        elif path.startswith("/web/") and path.endswith("/"):
            inner = [name.removeprefix(path[5:]) for name in files if name.startswith(path[5:])]
            links = {"".join(name.partition("/")[:2]) for name in inner} | {"../"}
            self.reply("".join(f'<a href="{quote(link)}">x</a>' for link in links).encode())
        else:
            self.send_file(path.removeprefix("/web/"))

    do_HEAD = do_GET

    def on_the_hub(self, name, data):
        blob = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
        lfs = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
        return {
            "type": "file",
            "path": name,
            "size": len(data),
            "oid": blob,
            "lfs": lfs if ".mp4" in name else None,
        }

    def in_a_bucket(self, name, data):
        md5 = base64.b64encode(hashlib.md5(data).digest()).decode()
        return {"name": self.server.prefix + name, "size": str(len(data)), "md5Hash": md5}

    def send_file(self, name):
        if name not in self.server.files:
            return self.reply(b"", 404)
        data = self.server.files[name]
        if not (self.server.ranges and "Range" in self.headers):
            return self.reply(data)
        start, end = self.headers["Range"].removeprefix("bytes=").split("-")
        self.server.asked.append((name, int(start)))
        data = data[int(start) : int(end) + 1 if end else None]
        self.reply(data, 206, sent=self.server.fault(name, int(start), data))

    def reply(self, data, status=200, sent=None, **headers):
        self.send_response(status)
        for key, value in {"Content-Length": len(data), **headers}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data if sent is None else sent)

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.asked, server.ranges, server.fault = {}, [], True, lambda *request: None
        server.url = f"http://127.0.0.1:{server.server_port}"
        for name in [
            name for name in os.environ if name.lower().endswith("_proxy") or name.startswith("HF_")
        ]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        monkeypatch.setattr(retries, "PAUSES_S", (0, 0))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def held_in(folder):
    files = [
        path for path in sorted(folder.rglob("*")) if path.is_file() and transfer.STATE not in path.parts
    ]
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def download(*words):
    return cli.main(["download", *map(str, words)])


def started(*words):
    """The Hub's library reads its address once, on import, so it gets a process of its own."""
    command = [sys.executable, "-m", "kinoloom.data_io", "download", *map(str, words)]
    hear = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A job in the background ignores Ctrl-C.
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=hear)


def test_a_killed_download_from_the_hub_resumes_within_the_file(server, v3, tmp_path):
    server.files, out = held_in(v3), tmp_path / "out"
    video, killed = next(name for name in server.files if name.endswith(".mp4")), threading.Event()

    def stall(name, start, data):
        if name == video and start == 0:
            return data[:1000]
        if name == video:
            killed.wait(60)

    server.fault = stall
    with started("lab/set", out) as process:
        while (video, 1000) not in server.asked and process.poll() is None:
            time.sleep(0.02)
        process.kill()
    killed.set()
    assert (video, 1000) in server.asked and video not in held_in(out)
    server.asked.clear()
    with started("hf://datasets/lab/set", out) as process:
        assert "downloaded to" in process.stderr.read()
    assert (video, 1000) in server.asked and (video, 0) not in server.asked
    assert held_in(out) == server.files


def test_ctrl_c_does_not_wait_for_a_slow_server(server, tmp_path):
    server.files, asked, ended, waited = {"a": b"a" * 100}, threading.Event(), threading.Event(), []

    def stall(*request):
        asked.set()
        waited.append(ended.wait(50))

    server.fault = stall
    with started(f"{server.url}/web/a", tmp_path / "out") as process:
        assert asked.wait(600)
        process.send_signal(signal.SIGINT)
        said = process.stderr.read()
    assert not waited and process.returncode == 130 and said.endswith("again to resume\n")
    ended.set()
    assert (
        download(f"{server.url}/web/a", tmp_path / "out") == 0 and held_in(tmp_path / "out") == server.files
    )


def test_a_gated_repository_says_where_to_accept_its_terms(tmp_path):
    with started("agibot_world", tmp_path / "out") as process:
        said = process.stderr.read()
    assert process.returncode == 2 and "Traceback" not in said and not (tmp_path / "out").exists()
    assert "agibot-world/AgiBotWorld-Alpha" in said and "is private, gated" in said and "task_info/" in said


def test_a_bucket_with_dropped_connections_and_wrong_bytes(server, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(store, "_STREAM_BYTES", 100)
    server.files, out = (
        {"a b/c+d:e#?%41.bin": bytes(range(250)), "empty": b"", "z": b"z" * 150},
        tmp_path / "out",
    )
    server.fault = lambda name, start, data: data[:10] if start == 200 else None
    assert download("gs://bucket/some/set", out, "--workers", 1) == 1
    assert "run the command again to resume" in capsys.readouterr().err and not held_in(out)

    server.asked.clear()
    server.fault = lambda name, start, data: b"!" * len(data) if name == "z" else None
    assert download("gs://bucket/some/set", out, "--workers", 1) == 1
    assert "wrong size or checksum" in capsys.readouterr().err and "z" not in held_in(out)
    assert [start for name, start in server.asked if name != "z"] == [200]

    server.fault = lambda *request: None
    assert download("gs://bucket/some/set", out) == 0 and held_in(out) == server.files
    server.asked.clear()
    server.files["z"] = b"y" * 150
    assert download("gs://bucket/some/set", out) == 0 and held_in(out) == server.files
    assert {name for name, _ in server.asked} == {"z"}
    assert (out / transfer.STATE / "replaced/z").read_bytes() == b"z" * 150
    assert (
        download("gs://bucket/other", out) == 2
        and "a download of gs://bucket/some/set" in capsys.readouterr().err
    )


def test_a_web_server_that_ignores_ranges(server, v2, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_STREAM_BYTES", 500)
    server.files, server.ranges = held_in(v2) | {"a é.txt": b"a"}, False
    assert download(f"{server.url}/web", tmp_path / "out") == 0 and held_in(tmp_path / "out") == server.files
    assert download(f"{server.url}/web/meta/info.json", tmp_path / "one") == 0
    assert held_in(tmp_path / "one") == {"info.json": server.files["meta/info.json"]}
    assert download(f"file://{v2}", tmp_path / "copy") == 0 and held_in(tmp_path / "copy") == held_in(v2)


def test_a_download_by_an_earlier_version_is_not_fetched_again(server, tmp_path):
    server.files, out = {"é": b"abcdef"}, tmp_path / "out"
    (state := out / transfer.STATE).mkdir(parents=True)
    (state / "source").write_text(f"{server.url}/web")
    described = r"RemoteFile(name='\xe9', size=6, version='[None, None, None, None, None]')"

    def digest(text):
        return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()

    (state / f"{digest(f'({described},)')}.part").write_bytes(b"abc")
    assert download(f"{server.url}/web", out) == 0 and held_in(out) == server.files
    assert server.asked == [("é", 3)]
    receipt = digest(f"({described}, 6, {(out / 'é').stat().st_mtime_ns})")
    assert (state / "whole").read_text().split() == [receipt]


def test_a_file_with_a_signed_address(server, tmp_path):
    server.files = {"a b.zip": b"abc"}
    assert download(f"{server.url}/web/a%20b.zip?signature=a%2Fb", tmp_path / "out") == 0
    assert held_in(tmp_path / "out") == server.files


@pytest.mark.parametrize(
    "name", ["../escaped", "a/../../escaped", "/escaped", "..\\x", f"{transfer.STATE}/source"]
)
def test_remote_names_cannot_leave_the_folder(server, tmp_path, capsys, name):
    server.files = {"good": b"1", name.replace("/escaped", f"{tmp_path}/x") if name[0] == "/" else name: b"2"}
    assert download("gs://bucket/set", tmp_path / "out") == 2
    assert "no plain path" in capsys.readouterr().err and not held_in(tmp_path)


@pytest.mark.parametrize("version", ["v2", "v3"])
def test_the_first_episodes_of_lerobot_are_a_whole_dataset(server, request, tmp_path, numbered, version):
    server.files, out = held_in(request.getfixturevalue(version)), tmp_path / "out"
    for asked, lengths in ((1, [12]), (2, [12, 3]), (1, [12, 3])):
        assert download("gs://bucket/set", out, "--episodes", asked) == 0
        dataset = open_dataset(out)
        assert dataset.lengths.tolist() == lengths and cli.main(["check", str(out)]) == 0
    assert numbered.read(dataset[1].frames("top", [2])) == [52]
    assert not any("000002" in name for name, _ in server.asked)
    assert download("gs://bucket/set", out) == 0 and held_in(out) == server.files


def test_the_first_episodes_of_other_layouts(server, tmp_path):
    def chosen(name, names, *words):
        server.files = dict.fromkeys(names, b"x") if isinstance(names, list) else names
        out = tmp_path / str(len(list(tmp_path.iterdir())))
        assert download(name, out, *words) == 0
        return sorted(held_in(out))

    info = {
        "name": "toto",
        "splits": [{"name": name, "shardLengths": ["2"] * 3} for name in ("test", "train")],
    }
    shards = [f"toto-{split}.tfrecord-0000{n}-of-00003" for split in ("train", "test") for n in range(3)]
    files = dict.fromkeys([*shards, "features.json"], b"x") | {"dataset_info.json": json.dumps(info).encode()}
    assert chosen("toto", files, "--episodes", 3) == ["dataset_info.json", "features.json", *shards[:2]]
    assert server.prefix == "robotics/toto/0.1.0/"
    assert chosen("toto", files, "--include", "*-test.*2-of-*") == [
        "dataset_info.json",
        "features.json",
        shards[5],
    ]

    parts = ["recordings/MP4/1.mp4", "trajectory.h5", "recordings/MP4/1-stereo.mp4", "recordings/SVO/1.svo"]
    names = [
        f"L/{folder}/{part}" for folder in ("success/d/1", "success/d/10", "failure/d/0") for part in parts
    ]
    assert chosen("droid", [*names, "aggregated.json"], "--episodes", 1) == [*names[:2], "aggregated.json"]
    assert chosen("gs://b/clips", ["10.mp4", "10.txt", "9.mp4", "9.txt"], "--episodes", 1) == [
        "9.mp4",
        "9.txt",
    ]


def test_names_that_are_not_fetched(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert download("dummy", "--episodes", 1) == 0 and len(open_dataset("dummy", name="dummy")) == 1
    assert download("--list") == 0 and "utaustin_mutex" in capsys.readouterr().out
    for name, message in (
        ("ego4d", "DIR/v2/clips/"),
        ("brigde", "did you mean bridge?"),
        ("gs://b/x", "no files"),
    ):
        assert download(name) == 2 and message in capsys.readouterr().err
    assert list(Path().iterdir()) == [Path("dummy")]
