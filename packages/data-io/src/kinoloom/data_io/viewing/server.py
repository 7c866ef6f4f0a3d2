"""Serves the page and one dataset, or the sources of the list that it edits, to this machine only."""

import json
import re
import secrets
import socketserver
import sys
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib.resources import files
from typing import Any
from urllib.parse import parse_qs

from kinoloom.runtime.listening import STALL_S, Listener

from ..episode import Dataset
from .content import Content, explain
from .editor import Editor

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",  # The same address may serve another dataset tomorrow.
}
# Any port, since ssh may forward from another. By any other name, a web page could reach us (DNS rebinding).
_LOCAL_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)
_ADDRESS = re.compile(r"/?(?:([0-9]{1,4})/)?([^?]*)\??(.*)", re.DOTALL)
"""The number of a source, the name and the query."""
_MOST_BYTES = 1 << 20


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 64
    socket: Listener

    def __init__(self, shown: Dataset | Editor, port: int = 0) -> None:
        self.editor = shown if isinstance(shown, Editor) else None
        datasets = [each.dataset for each in shown.file.sources] if isinstance(shown, Editor) else [shown]
        self.contents = list(map(Content, datasets))
        self.key = secrets.token_urlsafe(16)
        """Any user of this machine can load the page, so a write needs this, which only `url` tells."""
        self.page = {file.name: file.read_bytes() for file in (files(__package__) / "page").iterdir()}
        super().__init__(("127.0.0.1", port), _Handler)
        self.socket = Listener(self.socket)
        self.home = f"http://127.0.0.1:{self.server_address[1]}/"
        self.url = self.home + (f"{self.editor.file.first}/?key={self.key}" if self.editor else "")

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # The browser drops what it no longer needs.
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    server: Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = STALL_S  # A browser connects again by itself.

    def do_GET(self) -> None:
        source, name, query = self._begin()
        if not _LOCAL_HOST.fullmatch(self.headers.get("Host", "")):
            self._send(HTTPStatus.FORBIDDEN, {"error": f"open {self.server.home}, not another name for it"})
        elif name in self.server.page:
            self._send(HTTPStatus.OK, self.server.page[name], _TYPES[name.rpartition(".")[2]])
        else:
            self._respond(lambda: self._answer(source, name, query))

    def do_POST(self) -> None:
        (source, name, query), editor = self._begin(), self.server.editor
        self.close_connection = True  # A body that is refused stays unread.
        host, size = self.headers.get("Host", ""), self.headers.get("Content-Length", "")
        is_our_page = _LOCAL_HOST.fullmatch(host) and self.headers.get("Origin") == f"http://{host}"
        has_key = secrets.compare_digest(
            parse_qs(query).get("key", [""])[0].encode(), self.server.key.encode()
        )
        if not (editor and is_our_page and has_key):
            error = "only the page at the address that `episodes view --edit` printed, with its key, can edit"
            self._send(HTTPStatus.FORBIDDEN, {"error": error})
        elif not re.fullmatch(r"[0-9]{1,9}", size) or int(size) > _MOST_BYTES:
            self._send(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, {"error": "an edit is at most 1 MiB; shorten it"})
        else:
            body = self.rfile.read(int(size))
            self._respond(lambda: _write(editor, source, name, body))

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def _begin(self) -> tuple[int, str, str]:
        self.server.socket.keep(self.connection, STALL_S)
        address = _ADDRESS.fullmatch(self.path)
        assert address is not None
        return int(address[1] or 0), address[2] or "index.html", address[3]

    def _respond(self, answer: Callable[[], dict[str, Any] | bytes]) -> None:
        try:
            status, body = HTTPStatus.OK, answer()
        except IndexError as error:
            status, body = HTTPStatus.NOT_FOUND, {"error": str(error)}
        except Exception as error:
            status, body = HTTPStatus.UNPROCESSABLE_ENTITY, {"error": explain(error)}
        self._send(status, body)

    def _answer(self, source: int, name: str, query: str) -> dict[str, Any] | bytes:
        content, editor = self.server.contents[source], self.server.editor
        match [int(part) if re.fullmatch(r"[0-9]{1,15}", part) else part for part in name.split("/")]:
            case ["dataset"]:
                return content.overview() | {"isEdited": editor is not None}
            case ["edits"] if editor:
                return editor.state(source)
            case ["proposals"] if editor:
                return editor.proposals(source)
            case ["list", int(start)]:
                return content.listing(start, parse_qs(query).get("search", [""])[0])
            case ["episodes", int(index)]:
                return content.episode(index)
            case ["episodes", int(index), "columns", int(number)]:
                return content.column(index, number)
            case ["episodes", int(index), "streams", int(number), int(batch)]:
                return content.pictures(index, number, batch)
        raise IndexError("there is no such page")

    def _send(
        self, status: HTTPStatus, body: dict[str, Any] | bytes, kind: str = "application/octet-stream"
    ) -> None:
        if isinstance(body, dict):
            body, kind = json.dumps(body).encode(), "application/json"
        self.send_response(status)
        if kind.startswith("text/"):
            kind += "; charset=utf-8"
        for header, value in (_HEADERS | {"Content-Type": kind, "Content-Length": str(len(body))}).items():
            self.send_header(header, value)
        if self.close_connection:
            self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body)
        self.server.socket.keep(self.connection)


def _write(editor: Editor, source: int, name: str, body: bytes) -> dict[str, Any]:
    if name == "edits":
        return editor.change(source, json.loads(body))
    if name in ("undo", "redo"):
        return editor.step(source, back=name == "undo")
    raise IndexError("there is no such page")
