"""hf:// through the Hub's own library, against a server on loopback that answers as the Hub does."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

from kinoloom.data_io import DatasetError, open_dataset


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, root = unquote(urlsplit(self.path).path), self.server.root
        self.server.asked.append(path)
        kind, _, name = path.partition("/lab/set/")[2].partition("/main")
        if "/lab/set" not in path:
            self.reply(b"{}", 404, "RepoNotFound")
        elif kind == "tree" and (folder := root / name.lstrip("/")).is_dir():
            self.reply(json.dumps([self.about(each) for each in folder.iterdir()]).encode())
        elif kind == "tree":
            self.reply(b"{}", 404, "EntryNotFound")
        elif kind == "resolve":
            start, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            self.reply((root / name[1:]).read_bytes()[start : last + 1], 206)
        else:
            self.reply(b'{"id": "lab/set"}')

    def about(self, path):
        data, kind = (path.read_bytes(), "file") if path.is_file() else (b"", "directory")
        name = str(path.relative_to(self.server.root))
        return {"type": kind, "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}

    def reply(self, data, status=200, error=""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("X-Error-Code", error)
        self.end_headers()
        self.wfile.write(data[:-1] if len(self.server.asked) in (4, 8) else data)

    def log_message(self, *_):
        pass


def test_a_repository_reads_like_its_folder(v3, assert_same, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.asked = v3, []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        options = {"endpoint": f"http://127.0.0.1:{server.server_port}", "token": False}
        files = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, options["endpoint"])
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr(constants, "ENDPOINT", options["endpoint"])
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        for url in ("hf://datasets/lab/set", "hf://datasets/lab/set@main"):
            assert_same(dataset := open_dataset(url, storage_options=options), open_dataset(v3))
        assert 8 < len(server.asked) < 40
        assert hashlib.sha1(next(v3.rglob("*.mp4")).read_bytes()).hexdigest() in dataset[0].fingerprint("top")
        with pytest.raises(DatasetError, match="does not exist"):
            open_dataset("hf://datasets/lab/other", storage_options=options)
        server.shutdown()
