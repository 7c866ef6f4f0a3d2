"""Serves a policy in openpi's protocol.

The server first sends its metadata, and then answers each observation with `{"actions": ...}`. Messages are
msgpack, with each array as a map of its bytes, dtype and shape. An error is a text message. A connection is
one episode. A request may list under "past" the observations of the steps that led up to it.
"""

import ipaddress
import logging
import math
import re
import socket
import threading
import time
from contextlib import suppress
from http import HTTPStatus
from typing import TYPE_CHECKING, Any

import msgpack
import numpy as np
from websockets.exceptions import ConnectionClosed
from websockets.http11 import Request, Response
from websockets.sync.server import Server, ServerConnection, serve

from kinoloom.runtime.errors import UsageError
from kinoloom.runtime.listening import Listener
from kinoloom.runtime.terminal import say

from ..errors import cause_of

if TYPE_CHECKING:
    from .policy import EpisodeState, Policy

_MOST_ITEMS = 1 << 16
"""The most items in a request's lists and maps. Each costs far more memory than its bytes in the request."""
_KEPT_S = 600
"""How long a robot may be silent before a full server gives its place to another client."""


def open_server(policy: "Policy", host: str, port: int, max_bytes: int) -> Server:
    """A larger request closes its connection, with code 1009. Web pages are refused."""
    lock = threading.Lock()

    def answer(message: str | bytes, episode: "EpisodeState") -> str | bytes:
        try:
            observation = _unpack(message)
            if not isinstance(past := observation.pop("past", []), list):
                raise ValueError(f'"past" must be a list of observations, not {type(past).__name__}')
            with lock:
                began = time.perf_counter()
                for each in past[max(len(past) - policy.history_steps, 0) :]:
                    policy.observe(each, episode=episode)
                actions = policy.act(observation, episode=episode)
        except ValueError as error:
            say(f"refused a request: {error}")
            return str(error)
        except Exception as error:  # Such as a full GPU. The client learns why, and keeps its connection.
            say(failure := f"the policy failed on a request ({error!r:.300})")
            return failure
        return _pack(
            {"actions": actions, "server_timing": {"infer_ms": 1000 * (time.perf_counter() - began)}}
        )

    def converse(connection: ServerConnection) -> None:
        # A robot may wait long before its first request, but a crowd that asks nothing keeps nobody out.
        listener.keep(connection.socket, 0 if listener.is_crowded else _KEPT_S)
        with suppress(ConnectionClosed):
            connection.send(_pack(policy.metadata))
            episode = policy.new_episode()
            for message in connection:
                listener.keep(connection.socket, _KEPT_S)
                connection.send(answer(message, episode))

    def health(connection: ServerConnection, request: Request) -> Response | None:
        return connection.respond(HTTPStatus.OK, "OK\n") if request.path == "/healthz" else None

    logger = logging.getLogger(__name__)
    # A stray or stalled visitor is no fault of ours.
    logger.addFilter(lambda record: not re.search("handshake|keepalive", record.getMessage()))
    try:
        listener = Listener(socket.create_server((host, port)))
    except (OSError, OverflowError) as error:
        raise UsageError(
            f"cannot listen on {host}:{port} ({cause_of(error)}); choose another --host or --port"
        ) from None
    server = serve(
        converse,
        sock=listener,
        origins=[None],
        process_request=health,
        compression=None,
        max_size=max_bytes,
        max_queue=2,
        logger=logger,
    )
    address, port = server.socket.getsockname()[:2]
    say(f"serving on ws://{address}:{port}")
    if not ipaddress.ip_address(address).is_loopback:
        say("the protocol has no password: anyone who can reach this address can use the policy")
    return server


def _pack(message: dict[str, Any]) -> bytes:
    def array(values: Any) -> dict[bytes, Any]:
        return {
            b"__ndarray__": True,
            b"data": values.tobytes(),
            b"dtype": values.dtype.str,
            b"shape": values.shape,
        }

    return bytes(msgpack.packb(message, default=array))


def _unpack(message: str | bytes) -> dict[Any, Any]:
    left = _MOST_ITEMS

    def within_limit(items: Any) -> Any:
        nonlocal left
        if (left := left - len(items) - 1) < 0:
            raise ValueError("it has too many items; send pictures as arrays")
        return _array(items) if isinstance(items, dict) else items

    try:
        observation = msgpack.unpackb(
            message,
            object_hook=within_limit,
            list_hook=within_limit,
            max_array_len=_MOST_ITEMS,
            max_map_len=_MOST_ITEMS,
        )
    except (ValueError, TypeError, LookupError, OverflowError, SyntaxError) as error:
        raise ValueError(
            f"the request is not an observation in msgpack ({str(error)[:200] or type(error).__name__})"
        ) from None
    if not isinstance(observation, dict):
        raise ValueError(f"the request is a {type(observation).__name__}; send a dict")
    return observation


def _array(fields: dict[Any, Any]) -> Any:
    if b"__npgeneric__" in fields:
        return fields[b"data"]
    if b"__ndarray__" not in fields:
        return fields
    dtype = np.dtype(str(fields[b"dtype"][:16]))  # A long one could describe millions of fields.
    if dtype.kind not in "biufSU" or math.prod(map(int, fields[b"shape"][:32])) * dtype.itemsize != len(
        fields[b"data"]
    ):
        raise ValueError(f"an array of {dtype} does not fit its bytes, or holds no numbers")
    return np.frombuffer(fields[b"data"], dtype).reshape(fields[b"shape"])
