"""A bucket or a host: its fsspec driver, and what this process has learnt of its folders and objects."""

import os
import re
import secrets
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from ..errors import DatasetError, StorageError
from . import retries
from .retries import RequestRefused, with_retries

_DRIVERS = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}
_VERSIONS = ("ETag", "etag", "generation", "blob_id", "LastModified", "Last-Modified", "mtime", "created")
_LOOKUPS = 16
"""After this many lookups of single objects in a folder, listing it is taken to be cheaper."""
_UNRANGED_BYTES = 16 << 20
"""The largest file that is taken from a server which sends all of it for every range."""
_STREAM_BYTES = 16 << 20
"""How much of a file `stream` asks for in one request."""
TIMEOUT_S = 30


class ObjectInfo(NamedTuple):
    """What a store knows of an object or a folder."""

    is_folder: bool
    size: int = 0
    version: str = ""
    """Text that changes with the object's contents, if the store has any."""


_FOLDER = ObjectInfo(is_folder=True)


class ListedFile(NamedTuple):
    """A file that `ObjectStore.walk` found."""

    key: str
    name: str
    """The file's path from the folder that was walked."""
    size: int
    version: str
    """Text that changes with the file's contents. As "md5:…", "sha256:…" or "git:…", it is a checksum too."""


class ObjectStore:
    """The objects at or under the URL `origin`, by keys such as "/a/b", or "" for the origin itself.

    Lookups and listings are kept until `refresh`, and outlive a fork.
    """

    def __init__(self, origin: str, options: Mapping[str, Any] | None = None) -> None:
        self.origin, self.scheme = origin, origin.partition("://")[0]
        self.options = dict(options or {})
        """The options of the fsspec driver."""
        self.generation = 0
        """A random number that stands for the last `refresh`, in whichever process it was."""
        self._generations = {0}
        self._drivers: dict[int, Any] = {}
        """The driver of each process. A child must neither use nor close the connections of its parent."""
        self._entries: dict[str, ObjectInfo | None] = {}
        self._listings: dict[str, dict[str, ObjectInfo]] = {}
        self._lookups: Counter[str] = Counter()

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.origin, self.options, self.generation)

    def configure(self, options: Mapping[str, Any]) -> None:
        if options != self.options:
            self.options, self._entries, self._listings = dict(options), {}, {}
            self._drivers.pop(os.getpid(), None)

    def refresh(self, key: str, options: Mapping[str, Any] | None) -> None:
        """Forget what may have changed, and find out quickly whether `key` can be reached at all."""
        self.configure(self.options if options is None else options)
        self._begin(secrets.randbits(64))
        try:
            entry = self._look_up(key, retries.FIRST_PAUSES_S)
            is_file = entry is not None and not entry.is_folder
            self._forget(key.rpartition("/")[0] if is_file else key)  # A file may name those beside it.
            self._entries[key] = entry
            if entry is None:
                self._listings[key] = {}  # So nothing below it is asked for.
            elif entry.is_folder:
                self.listing(key)
        except StorageError as error:
            self._drivers.pop(os.getpid(), None)  # The next try may have other credentials.
            raise DatasetError(str(error)) if isinstance(error, RequestRefused) else error from None

    def follow(self, options: Mapping[str, Any], generation: int) -> None:
        """Catch up with the process that sent a store, since an executor's workers outlive a dataset."""
        self.configure(options or self.options)
        if generation not in self._generations:
            self._begin(generation)
            self._forget("")

    def entry(self, key: str) -> ObjectInfo | None:
        """What is at `key`, or None if nothing is."""
        with suppress(KeyError):
            return self._entries[key]
        folder, _, name = key.rpartition("/")
        if key and self._is_listed(folder):
            return self.listing(folder).get(name) if self.entry(folder) == _FOLDER else None
        self._lookups[folder] += 1
        with suppress(RequestRefused):
            if key and self._lookups[folder] == _LOOKUPS and self.entry(folder) == _FOLDER:
                return self.listing(folder).get(name)
        self._entries[key] = entry = self._look_up(key)
        return entry

    def listing(self, key: str) -> dict[str, ObjectInfo]:
        """What the folder `key` holds, in order of name."""
        if (found := self._listings.get(key)) is None:
            self._listings[key] = found = dict(sorted(self._list(key).items()))
        return found

    def fetch(self, key: str, start: int, stop: int, size: int) -> bytes:
        """A range of an object of `size` bytes. Some servers give the whole object in its place."""
        url, driver = self.origin + key, self._driver()
        options = self._range_options(url, stop - start, size)

        def request() -> bytes:
            data: bytes = driver.cat_file(self._address(key), start=start, end=stop, **options)
            if len(data) == size > max(stop - start, _UNRANGED_BYTES):
                raise _unranged(url)
            if len(data) not in (stop - start, size):
                raise ConnectionError(f"{len(data)} bytes came for {stop - start}, so it may have changed")
            return data

        if (data := with_retries(url, request)) is None:
            raise StorageError(f"{url} is gone since the dataset was opened; open the dataset again")
        return data

    def walk(self) -> Iterator[ListedFile]:
        """Every file at or under the origin. Nothing is kept, since there can be millions."""
        driver = self._driver()
        root = driver._strip_protocol(self.origin).rstrip("/")
        for path, about in (with_retries(self.origin, lambda: driver.find(root, detail=True)) or {}).items():
            if not path.endswith("/"):  # A folder's marker, as in `_list`.
                key = path.removeprefix(root)
                yield self._listed(key, key[1:] or root.rpartition("/")[2], about)

    def stream(self, file: ListedFile, start: int) -> Iterator[bytes]:
        """A file's bytes from `start` on. After a failure it goes on from the last block that arrived."""
        url = self.origin + file.key
        blocks: Iterator[bytes] = iter(())

        def next_block() -> bytes:
            nonlocal blocks
            block = next(blocks, b"")
            if not block and start < file.size:  # Nothing was asked for yet, or the request has failed.
                blocks = self._blocks(file, start)
                if not (block := next(blocks, b"")):
                    raise ConnectionError(f"it ended after {start} of {file.size} bytes")
            return block

        while block := with_retries(url, next_block):
            yield block
            start += len(block)
        if start < file.size:
            raise RequestRefused(f"{url} is listed, but was not found; check the address")

    def _blocks(self, file: ListedFile, start: int) -> Iterator[bytes]:
        """One try at a file's bytes from `start` on, in blocks that are not empty."""
        while start < file.size:
            stop = min(start + _STREAM_BYTES, file.size)
            block = self._driver().cat_file(self._address(file.key), start=start, end=stop)
            if len(block) == file.size:  # Some servers ignore the range.
                block = block[start:]
            if not block:
                return
            yield block
            start += len(block)

    def _listed(self, key: str, name: str, about: Mapping[str, Any]) -> ListedFile:
        if about.get("size") is None:
            raise RequestRefused(
                f"{self.origin}{key} does not say how large it is; fetch it with another tool"
            )
        # The journals of downloads hold digests of this text, so it cannot change.
        marks = [about.get(mark) for mark in ("ETag", "etag", "mtime", "LastModified", "Last-Modified")]
        return ListedFile(key, name, about["size"], str(marks))

    def _range_options(self, url: str, wanted: int, size: int) -> dict[str, Any]:
        """The driver's options for one range. Without them the Hub's would read megabytes ahead."""
        return {"cache_type": "none", "size": size} if self.scheme == "hf" else {}

    def _begin(self, generation: int) -> None:
        self.generation = generation
        self._generations.add(generation)
        if self.scheme == "hf":  # Its driver needs its own listings, and keeps them.
            self._drivers.pop(os.getpid(), None)

    def _forget(self, folder: str) -> None:
        """Forget all in `folder`, and the folders above it, which may have been listed before it was made."""
        for known in (self._entries, self._listings, self._lookups):
            for key in list(known):
                if f"{key}/".startswith(f"{folder}/") or folder.startswith(f"{key}/"):
                    known.pop(key, None)

    def _is_listed(self, folder: str) -> bool:
        """Whether `folder` or one above it was listed. In such a tree, listings answer all lookups."""
        while folder not in self._listings:
            if not folder:
                return False
            folder = folder.rpartition("/")[0]
        return True

    def _look_up(self, key: str, pauses: Sequence[float] | None = None) -> ObjectInfo | None:
        driver = self._driver()
        if not key:  # Drivers take a bucket's existence on trust.
            there = with_retries(self.origin, lambda: driver.ls(self._address(key), detail=True), pauses)
            return None if there is None else _FOLDER
        about = with_retries(self.origin + key, lambda: driver.info(self._address(key)), pauses)
        return None if about is None else _object_info(about)

    def _list(self, key: str) -> dict[str, ObjectInfo]:
        driver, address = self._driver(), self._address(key)
        itself = driver._strip_protocol(address).strip("/")
        found: dict[str, ObjectInfo] = {}
        for about in with_retries(self.origin + key, lambda: driver.ls(address, detail=True)) or ():
            path = about["name"].strip("/")
            # Consoles mark a folder with an empty object of its name.
            if path != itself and (name := path.rpartition("/")[2]) not in ("", ".", ".."):
                entry = _object_info(about)
                if entry.size or name not in found or not found[name].is_folder:
                    found[name] = _FOLDER if about["name"].endswith("/") else entry
        return found

    def _address(self, key: str) -> str:
        return self.origin + key

    def _driver(self) -> Any:
        if (driver := self._drivers.get(os.getpid())) is None:
            driver = self._drivers.setdefault(os.getpid(), self._connect())
        return driver

    def _connect(self) -> Any:
        import fsspec

        try:
            kind = fsspec.get_filesystem_class(self.scheme)
        except ValueError:
            raise RequestRefused(
                f"fsspec knows no {self.scheme}://; use s3://, gs://, hf:// or https://"
            ) from None
        except ImportError as error:
            remedy = f"install {_DRIVERS[self.scheme]}" if self.scheme in _DRIVERS else error
            raise RequestRefused(f"{self.scheme}:// needs a driver that is not installed; {remedy}") from None
        given = {**fsspec.config.conf.get(self.scheme, {}), **self.options}
        options = {**kind._get_kwargs_from_urls(self.origin), **self._tuned(given)}
        options |= {"skip_instance_cache": True, "use_listings_cache": self.scheme == "hf"}
        try:
            driver = kind(**options)
        except Exception as error:  # Its message could quote a secret.
            raise RequestRefused(
                f"the driver for {self.origin} does not start ({type(error).__name__}); check its options"
            ) from None
        if self.scheme in ("s3", "s3a"):
            driver.retries = 1
        return driver

    def _tuned(self, options: dict[str, Any]) -> dict[str, Any]:
        """`options` over our defaults. The retries of s3fs and botocore would multiply with our own."""
        if self.scheme not in ("s3", "s3a"):
            return options
        ours = {"retries": {"total_max_attempts": 1}, "max_pool_connections": 32}
        return options | {"config_kwargs": ours | (options.get("config_kwargs") or {})}


class WebStore(ObjectStore):
    """A web server. Index pages give no sizes, and a server may have none, so each file is looked up."""

    def entry(self, key: str) -> ObjectInfo | None:
        with suppress(KeyError):
            return self._entries[key]
        folder, _, name = key.rpartition("/")
        listed = self._listings.get(folder, {}).get(name)
        self._entries[key] = entry = listed if listed and listed.is_folder else self._look_up(key)
        return entry

    def walk(self) -> Iterator[ListedFile]:
        about = self._head("", retries.FIRST_PAUSES_S)
        if about and about.get("mimetype") != "text/html":
            yield self._listed("", unquote(self.origin.partition("?")[0].rpartition("/")[2]), about)
            return
        folders, seen = [""], set()
        for folder in folders:
            for link in self._links(folder):
                if (key := f"{folder}/{link.rstrip('/')}") in seen:
                    continue
                seen.add(key)
                if link.endswith("/"):
                    folders.append(key)
                elif about := self._head(key):
                    yield self._listed(key, unquote(key[1:]), about)
                else:
                    raise RequestRefused(
                        f"{self.origin}{key} is listed, but was not found; check the address"
                    )

    def _head(self, key: str, pauses: Sequence[float] | None = None) -> Any:
        """What the server's headers say of `key`, or None if it has no such page or file."""
        driver = self._driver()

        def request() -> Any:
            try:
                return driver.info(self._address(key))
            except FileNotFoundError as error:
                # nginx and Apache redirect to a folder's address, and deny it where index pages are off.
                reply: Any = error.__cause__
                if getattr(reply, "status", 0) == 403 and reply.request_info.url.path.endswith("/"):
                    return None
                raise

        return with_retries(self.origin + key, request, pauses)

    def _look_up(self, key: str, pauses: Sequence[float] | None = None) -> ObjectInfo | None:
        if (about := self._head(key, pauses)) is None:
            return None
        if about.get("mimetype") == "text/html":
            is_page = "." in key.rpartition("/")[2] and not about.get("url", "").endswith("/")
            return None if is_page else _FOLDER
        if about.get("size") is None:
            raise RequestRefused(
                f"the server does not tell the size of {self.origin}{key}; download the dataset"
            )
        return _object_info(about)

    def _list(self, key: str) -> dict[str, ObjectInfo]:
        children = [link for link in self._links(key) if "/" not in link.rstrip("/")]
        return {_name_of(link.rstrip("/")): ObjectInfo(is_folder=link.endswith("/")) for link in children}

    def _links(self, key: str) -> list[str]:
        """The links on a folder's index page that lead into it, from there. Those to folders end in "/"."""
        driver, address = self._driver(), self._address(key) + "/"
        links = with_retries(self.origin + key, lambda: driver.ls(address, detail=False)) or ()
        below = [link.removeprefix(address).removeprefix("./") for link in links if link.startswith(address)]
        return [
            link
            for link in below
            if not re.search("[?#]", link) and {"", ".", ".."}.isdisjoint(link.removesuffix("/").split("/"))
        ]

    def _address(self, key: str) -> str:
        return self.origin + quote(unquote(key))

    def _range_options(self, url: str, wanted: int, size: int) -> dict[str, Any]:
        """Hang up on a large file that comes whole, before it fills the memory."""

        async def refuse_whole_file(reply: Any) -> None:
            if reply.status == 200:
                reply.close()
                raise _unranged(url)

        return {"raise_for_status": refuse_whole_file} if size > max(wanted, _UNRANGED_BYTES) else {}

    def _tuned(self, options: dict[str, Any]) -> dict[str, Any]:
        import aiohttp

        timeout = aiohttp.ClientTimeout(sock_connect=TIMEOUT_S, sock_read=TIMEOUT_S)
        return options | {
            "client_kwargs": {"timeout": timeout, "trust_env": True} | (options.get("client_kwargs") or {}),
            "headers": {"Accept-Encoding": "identity"} | (options.get("headers") or {}),
        }


_STORES: dict[str, ObjectStore] = {}


def store_at(origin: str) -> ObjectStore:
    """The one store that this process has for a bucket or a host."""
    if (store := _STORES.get(origin)) is None:
        kind = WebStore if origin.startswith(("http://", "https://")) else ObjectStore
        store = _STORES.setdefault(origin, kind(origin))
    return store


def _unpickle(origin: str, options: dict[str, Any], generation: int) -> ObjectStore:
    store = store_at(origin)
    store.follow(options, generation)
    return store


def _unranged(url: str) -> RequestRefused:
    return RequestRefused(f"the server of {url} ignores ranges; get the dataset with `episodes download`")


def _name_of(link: str) -> str:
    """The name of the file that a link leads to, or the link if that name reads as an escape or a query."""
    name = unquote(link)
    return link if "?" in name or unquote(name) != name else name


def _object_info(about: Mapping[str, Any]) -> ObjectInfo:
    if about["type"] == "directory":
        return _FOLDER
    version = next((str(about[name]).strip('"') for name in _VERSIONS if about.get(name)), "")
    return ObjectInfo(False, int(about["size"]), version)
