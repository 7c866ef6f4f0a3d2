"""A bucket or a host: its fsspec driver, and what this process has learnt of its folders and objects."""

import os
import re
import secrets
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from ..errors import DatasetError, StorageError
from . import failures
from .failures import Refused, with_retries

_DRIVERS = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}
_VERSIONS = ("ETag", "etag", "generation", "blob_id", "LastModified", "Last-Modified", "mtime", "created")
_LOOKUPS = 16
"""After this many questions about single objects in a folder, listing it is taken to be cheaper."""
_UNRANGED_BYTES = 16 << 20
"""The largest file that is taken from a server which sends all of it for every range."""
_TIMEOUT_S = 30


class Entry(NamedTuple):
    is_folder: bool
    size: int = 0
    version: str = ""


class Store:
    """Keys are "/a/b", or "" for the whole. Answers are kept until `refresh`, and outlive a fork."""

    def __init__(self, origin: str) -> None:
        self.origin, self.scheme = origin, origin.partition("://")[0]
        self.options: dict[str, Any] = {}
        self.opened = 0
        """Names the last `refresh`, in whichever process it was."""
        self._openings = {0}
        self._drivers: dict[int, Any] = {}
        """By process. A child must neither use nor close the connections of its parent."""
        self._entries: dict[str, Entry | None] = {}
        self._listings: dict[str, dict[str, Entry]] = {}
        self._lookups: Counter[str] = Counter()

    def configure(self, options: Mapping[str, Any]) -> None:
        if options != self.options:
            self.options, self._entries, self._listings = dict(options), {}, {}
            self._drivers.pop(os.getpid(), None)

    def refresh(self, key: str, options: Mapping[str, Any] | None) -> None:
        """Forget what may have changed, and find out quickly whether `key` can be reached at all."""
        self.configure(self.options if options is None else options)
        self._begin(secrets.randbits(64))
        try:
            entry = self._ask(key, failures.HASTY)
            is_file = entry is not None and not entry.is_folder
            self._forget(key.rpartition("/")[0] if is_file else key)  # A file may name those beside it.
            self._entries[key] = entry
            if entry is None:
                self._listings[key] = {}  # So nothing below it is asked for.
            elif entry.is_folder:
                self.listing(key)
        except StorageError as error:
            self._drivers.pop(os.getpid(), None)  # The next try may have other credentials.
            raise DatasetError(str(error)) if isinstance(error, Refused) else error from None

    def follow(self, options: Mapping[str, Any], opened: int) -> None:
        """Catch up with the process that sent a path, since an executor's workers outlive a dataset."""
        self.configure(options or self.options)
        if opened not in self._openings:
            self._begin(opened)
            self._forget("")

    def entry(self, key: str) -> Entry | None:
        with suppress(KeyError):
            return self._entries[key]
        folder, _, name = key.rpartition("/")
        if key and self._is_listed(folder):
            return self.listing(folder).get(name) if self.entry(folder) == Entry(True) else None
        self._lookups[folder] += 1
        with suppress(Refused):
            if key and self._lookups[folder] == _LOOKUPS and self.entry(folder) == Entry(True):
                return self.listing(folder).get(name)
        self._entries[key] = entry = self._ask(key)
        return entry

    def listing(self, key: str) -> dict[str, Entry]:
        """In order of name."""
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

    def _range_options(self, url: str, wanted: int, size: int) -> dict[str, Any]:
        """The Hub's driver opens a file for each range, which would read megabytes ahead."""
        return {"cache_type": "none", "size": size} if self.scheme == "hf" else {}

    def _begin(self, opened: int) -> None:
        self.opened = opened
        self._openings.add(opened)
        if self.scheme == "hf":  # Its driver needs its own listings, and keeps them.
            self._drivers.pop(os.getpid(), None)

    def _forget(self, folder: str) -> None:
        """All within it, and the folders above it, which may have been listed before it was made."""
        for known in (self._entries, self._listings, self._lookups):
            for key in list(known):
                if f"{key}/".startswith(f"{folder}/") or folder.startswith(f"{key}/"):
                    known.pop(key, None)

    def _is_listed(self, folder: str) -> bool:
        """Within a tree that is being listed, one request for a folder answers all questions about it."""
        while folder not in self._listings:
            if not folder:
                return False
            folder = folder.rpartition("/")[0]
        return True

    def _ask(self, key: str, pauses: Sequence[float] | None = None) -> Entry | None:
        driver = self._driver()
        if not key:  # Drivers take a bucket's existence on trust.
            there = with_retries(self.origin, lambda: driver.ls(self._address(key), detail=True), pauses)
            return None if there is None else Entry(True)
        about = with_retries(self.origin + key, lambda: driver.info(self._address(key)), pauses)
        return None if about is None else _entry(about)

    def _list(self, key: str) -> dict[str, Entry]:
        driver, address = self._driver(), self._address(key)
        itself, found = driver._strip_protocol(address).strip("/"), dict[str, Entry]()
        for about in with_retries(self.origin + key, lambda: driver.ls(address, detail=True)) or ():
            path = about["name"].strip("/")
            # Consoles mark a folder with an empty object of its name.
            if path != itself and (name := path.rpartition("/")[2]) not in ("", ".", ".."):
                entry = _entry(about)
                if entry.size or name not in found or not found[name].is_folder:
                    found[name] = Entry(True) if about["name"].endswith("/") else entry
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
            raise Refused(f"fsspec knows no {self.scheme}://; use s3://, gs://, hf:// or https://") from None
        except ImportError as error:
            remedy = f"install {_DRIVERS[self.scheme]}" if self.scheme in _DRIVERS else error
            raise Refused(f"{self.scheme}:// needs a driver that is not installed; {remedy}") from None
        given = {**fsspec.config.conf.get(self.scheme, {}), **self.options}
        options = {**kind._get_kwargs_from_urls(self.origin), **self._tuned(given)}
        try:
            driver = kind(
                **options | {"skip_instance_cache": True, "use_listings_cache": self.scheme == "hf"}
            )
        except Exception as error:  # Its message could quote a secret.
            raise Refused(
                f"the driver for {self.origin} does not start ({type(error).__name__}); check its options"
            ) from None
        if self.scheme in ("s3", "s3a"):
            driver.retries = 1
        return driver

    def _tuned(self, options: dict[str, Any]) -> dict[str, Any]:
        """s3fs and botocore each try five times, which would multiply with our own tries."""
        if self.scheme not in ("s3", "s3a"):
            return options
        ours = {"retries": {"total_max_attempts": 1}, "max_pool_connections": 32}
        return options | {"config_kwargs": ours | (options.get("config_kwargs") or {})}


class WebStore(Store):
    """Index pages give names but no sizes, and a server may have none, so each file is asked about."""

    def entry(self, key: str) -> Entry | None:
        with suppress(KeyError):
            return self._entries[key]
        folder, _, name = key.rpartition("/")
        listed = self._listings.get(folder, {}).get(name)
        self._entries[key] = entry = listed if listed and listed.is_folder else self._ask(key)
        return entry

    def _ask(self, key: str, pauses: Sequence[float] | None = None) -> Entry | None:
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

        if (about := with_retries(self.origin + key, request, pauses)) is None:
            return None
        if about.get("mimetype") == "text/html":
            is_page = "." in key.rpartition("/")[2] and not about.get("url", "").endswith("/")
            return None if is_page else Entry(True)
        if about.get("size") is None:
            raise Refused(f"the server does not tell the size of {self.origin}{key}; download the dataset")
        return _entry(about)

    def _list(self, key: str) -> dict[str, Entry]:
        driver, address = self._driver(), self._address(key) + "/"
        links = with_retries(self.origin + key, lambda: driver.ls(address, detail=False)) or ()
        below = (link.removeprefix(address).removeprefix("./") for link in links if link.startswith(address))
        return {
            _name_of(name.rstrip("/")): Entry(name.endswith("/"))
            for name in below
            if re.fullmatch(r"(?!\.\.?/?$)[^/?#]+/?", name)
        }

    def _address(self, key: str) -> str:
        return self.origin + quote(unquote(key))

    def _range_options(self, url: str, wanted: int, size: int) -> dict[str, Any]:
        """Hang up on a large file that comes whole, before it fills the memory."""

        async def judge(reply: Any) -> None:
            if reply.status == 200:
                reply.close()
                raise _unranged(url)

        return {"raise_for_status": judge} if size > max(wanted, _UNRANGED_BYTES) else {}

    def _tuned(self, options: dict[str, Any]) -> dict[str, Any]:
        import aiohttp

        timeout = aiohttp.ClientTimeout(sock_connect=_TIMEOUT_S, sock_read=_TIMEOUT_S)
        return options | {
            "client_kwargs": {"timeout": timeout, "trust_env": True} | (options.get("client_kwargs") or {}),
            "headers": {"Accept-Encoding": "identity"} | (options.get("headers") or {}),
        }


_STORES: dict[str, Store] = {}


def store_at(origin: str) -> Store:
    if (store := _STORES.get(origin)) is None:
        kind = WebStore if origin.startswith(("http://", "https://")) else Store
        store = _STORES.setdefault(origin, kind(origin))
    return store


def _unranged(url: str) -> Refused:
    return Refused(f"the server of {url} ignores ranges; get the dataset with `episodes download`")


def _name_of(link: str) -> str:
    """The file's own name, unless that would read as an escape or a query."""
    name = unquote(link)
    return link if "?" in name or unquote(name) != name else name


def _entry(about: Mapping[str, Any]) -> Entry:
    if about["type"] == "directory":
        return Entry(True)
    version = next((str(about[name]).strip('"') for name in _VERSIONS if about.get(name)), "")
    return Entry(False, int(about["size"]), version)
