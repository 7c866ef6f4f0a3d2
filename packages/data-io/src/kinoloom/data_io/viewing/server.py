"""Serves the page and one dataset, to this machine only."""

import json
import re
import socketserver
import sys
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib.resources import files
from typing import Any
from urllib.parse import parse_qs

from kinoloom.runtime.listening import STALL_S, Listener

from ..episode import Dataset
from .content import Content, explain

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",  # The same address may serve another dataset tomorrow.
}
# Any port, since ssh may forward from another. By any other name, a web page could reach us (DNS rebinding).
_LOCAL_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 64
    socket: Listener

    def __init__(self, dataset: Dataset, port: int = 0) -> None:
        self.content = Content(dataset)
        self.page = {file.name: file.read_bytes() for file in (files(__package__) / "page").iterdir()}
        super().__init__(("127.0.0.1", port), _Handler)
        self.socket = Listener(self.socket)
        self.url = f"http://127.0.0.1:{self.server_address[1]}/"

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # The browser drops what it no longer needs.
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    server: Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = STALL_S  # A browser connects again by itself.

    def do_GET(self) -> None:
        self.server.socket.keep(self.connection, STALL_S)
        path, _, query = self.path.partition("?")
        name = path.removeprefix("/") or "index.html"
        if not _LOCAL_HOST.fullmatch(self.headers.get("Host", "")):
            self._send(HTTPStatus.FORBIDDEN, {"error": f"open {self.server.url}, not another name for it"})
        elif name in self.server.page:
            self._send(HTTPStatus.OK, self.server.page[name], _TYPES[name.rpartition(".")[2]])
        else:
            try:
                status, body = HTTPStatus.OK, self._answer(name, query)
            except IndexError as error:
                status, body = HTTPStatus.NOT_FOUND, {"error": str(error)}
            except Exception as error:
                status, body = HTTPStatus.UNPROCESSABLE_ENTITY, {"error": explain(error)}
            self._send(status, body)

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def _answer(self, name: str, query: str) -> dict[str, Any] | bytes:
        content = self.server.content
        match [int(part) if re.fullmatch(r"[0-9]{1,15}", part) else part for part in name.split("/")]:
            case ["dataset"]:
                return content.overview()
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
        self.end_headers()
        self.wfile.write(body)
        self.server.socket.keep(self.connection)
