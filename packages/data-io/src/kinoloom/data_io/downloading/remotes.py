"""Places to download from. Each lists its files, and gives any of them from any byte on."""

import base64
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Protocol
from urllib.parse import quote, unquote, urlencode, urljoin

from ..errors import DatasetError

_BLOCK_BYTES = 16 << 20
_TIMEOUT_S = 60
_REPOSITORY = re.compile(
    r"(?:hf://datasets/|https://(?:huggingface|hf)\.co/datasets/)?(?P<id>\w[\w.-]*/\w[\w.-]*)"
    r"(?:(?:@|/tree/)(?P<revision>[^/]+))?(?:/(?P<folder>.*?))?/*"
)


@dataclass(frozen=True, slots=True)
class RemoteFile:
    name: str
    """Its path from the folder that is downloaded."""
    size: int
    version: str
    """Changes with its contents. As "md5:…", "sha256:…" or "git:…", it is a checksum too."""


class Remote(Protocol):
    url: str
    """The same however it was spelled, and for every revision."""

    def files(self) -> Iterator[RemoteFile]: ...

    def stream(self, file: RemoteFile, start: int) -> Iterator[bytes]:
        """Raises `ConnectionError` where another try may work, and `DatasetError` where none will."""


def remote_at(url: str) -> Remote:
    if repository := _REPOSITORY.fullmatch(url):
        return Hub(repository["id"], repository["revision"], repository["folder"])
    if url.startswith(("gs://", "gcs://")):
        return GoogleBucket(url)
    if "://" not in url or url.startswith("hf://"):
        raise DatasetError(f"{url!r} is no dataset's address; give OWNER/REPOSITORY, or a URL such as gs://…")
    if url.startswith(("http://", "https://")):
        return WebServer(url)
    return FileSystem(url, anon=True) if url.startswith("s3://") else FileSystem(url)


class Hub:
    """`hf_hub_download` starts a file afresh after a kill, so files come through the library's session."""

    def __init__(self, repository: str, revision: str | None, folder: str | None) -> None:
        self._repository, self._revision = repository, revision and unquote(revision)
        self._prefix = f"{folder}/" if folder else ""
        self.url = f"hf://datasets/{repository}/{self._prefix}".rstrip("/")

    def files(self) -> Iterator[RemoteFile]:
        from huggingface_hub import HfApi, RepoFile

        api = HfApi()
        with _reaching(f"{self._repository} on the Hub"):
            # One commit serves the whole run, even if the branch moves on.
            self._revision = api.dataset_info(self._repository, revision=self._revision, expand=["sha"]).sha
            for each in api.list_repo_tree(
                self._repository,
                self._prefix[:-1],
                recursive=True,
                revision=self._revision,
                repo_type="dataset",
            ):
                if isinstance(each, RepoFile):
                    # Of a gated repository the Hub may give the checksums as asterisks.
                    kind, digest = ("sha256", each.lfs.sha256) if each.lfs else ("git", each.blob_id)
                    version = each.blob_id if "*" in digest else f"{kind}:{digest}"
                    yield RemoteFile(each.path.removeprefix(self._prefix), each.size, version)

    def stream(self, file: RemoteFile, start: int) -> Iterator[bytes]:
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

        url = hf_hub_url(
            self._repository, self._prefix + file.name, repo_type="dataset", revision=self._revision
        )
        headers = build_hf_headers() | {"Range": f"bytes={start}-", "Accept-Encoding": "identity"}
        with (
            _reaching(f"{file.name} of {self._repository}"),
            get_session().stream(
                "GET", url, headers=headers, timeout=_TIMEOUT_S, follow_redirects=True
            ) as reply,
        ):
            hf_raise_for_status(reply)
            unwanted = 0 if reply.status_code == 206 else start
            for block in reply.iter_bytes():
                yield block[unwanted:]
                unwanted = max(unwanted - len(block), 0)


class FileSystem:
    """Whatever fsspec has a driver for, such as S3 with s3fs."""

    def __init__(self, url: str, **options: Any) -> None:
        import fsspec

        self.url = url
        try:
            self._files, root = fsspec.url_to_fs(url, **options)
        except (ImportError, ValueError) as error:
            raise DatasetError(
                f"fsspec cannot open {url} ({error}); check it, or install its driver"
            ) from None
        self._root: str = root.rstrip("/")
        self._paths: dict[str, str] = {}

    def files(self) -> Iterator[RemoteFile]:
        with _reaching(self.url):
            for path, about in self._find():
                name = path.removeprefix(f"{self._root}/") if path != self._root else path.rpartition("/")[2]
                self._paths[name := self._plain(name)] = path
                if about.get("size") is None:
                    raise DatasetError(f"{path} does not say how large it is; fetch it with another tool")
                marks = [about.get(key) for key in ("ETag", "etag", "mtime", "LastModified", "Last-Modified")]
                yield RemoteFile(name, about["size"], str(marks))

    def stream(self, file: RemoteFile, start: int) -> Iterator[bytes]:
        with _reaching(f"{file.name} of {self.url}"):
            while start < file.size:
                block = self._files.cat_file(self._path(file), start, min(start + _BLOCK_BYTES, file.size))
                if len(block) == file.size:  # Some servers ignore the range.
                    block = block[start:]
                if not block:
                    return
                yield block
                start += len(block)

    def _path(self, file: RemoteFile) -> str:
        return self._paths[file.name]

    def _find(self) -> Iterator[tuple[str, dict[str, Any]]]:
        return iter(self._files.find(self._root, detail=True).items())

    def _plain(self, name: str) -> str:
        return name


class WebServer(FileSystem):
    """One file, or a folder with index pages."""

    def __init__(self, url: str) -> None:
        import aiohttp

        timeout = aiohttp.ClientTimeout(sock_connect=_TIMEOUT_S, sock_read=_TIMEOUT_S)
        client = {"trust_env": True, "timeout": timeout}
        super().__init__(quote(url, safe=":/%?=&@[]"), client_kwargs=client, encoded=True)

    def _find(self) -> Iterator[tuple[str, dict[str, Any]]]:
        with suppress(FileNotFoundError):
            if (about := self._files.info(self._root)).get("mimetype") != "text/html":
                yield self._root, about
                return
        folders = [f"{self._root}/"]
        for folder in folders:
            for link in sorted({urljoin(folder, link) for link in self._files.ls(folder, detail=False)}):
                if link.startswith(folder) and link not in folders and not re.search("[?#]", link):
                    if link.endswith("/"):
                        folders.append(link)
                    else:
                        yield link, self._files.info(link)

    def _plain(self, name: str) -> str:
        return unquote(name.partition("?")[0])


class GoogleBucket(WebServer):
    """A public bucket, by its JSON interface, which needs neither Google's libraries nor an account."""

    def __init__(self, url: str) -> None:
        host = os.environ.get("STORAGE_EMULATOR_HOST") or "https://storage.googleapis.com"
        bucket, _, folder = url.partition("://")[2].partition("/")
        super().__init__(f"{host if '://' in host else f'http://{host}'}/storage/v1/b/{quote(bucket)}/o")
        self.url, self._prefix = url, f"{folder.rstrip('/')}/".lstrip("/")

    def files(self) -> Iterator[RemoteFile]:
        query = {"prefix": self._prefix, "fields": "nextPageToken,items(name,size,md5Hash,generation)"}
        with _reaching(self.url):
            while True:
                page = json.loads(self._files.cat_file(f"{self._root}?{urlencode(query)}"))
                for item in page.get("items", ()):
                    if not item["name"].endswith(
                        ("/", "_$folder$")
                    ):  # Tools leave these to stand for folders.
                        md5 = base64.b64decode(item.get("md5Hash", "")).hex()
                        version = f"md5:{md5}" if md5 else str(item.get("generation"))
                        yield RemoteFile(item["name"].removeprefix(self._prefix), int(item["size"]), version)
                if not (token := page.get("nextPageToken")):
                    return
                query["pageToken"] = token

    def _path(self, file: RemoteFile) -> str:
        return f"{self._root}/{quote(self._prefix + file.name, safe='')}?alt=media"


@contextmanager
def _reaching(what: str) -> Iterator[None]:
    """The libraries below raise errors of many families, and what matters is whether to try again."""
    try:
        yield
    except DatasetError:
        raise
    except Exception as error:
        status = getattr(error, "status", None) or getattr(
            getattr(error, "response", None), "status_code", None
        )
        if status in (401, 403) or isinstance(error, PermissionError):
            raise DatasetError(
                f"{what} is private, gated or not there; check the name, and on the Hub accept the terms "
                "on its page and log in with `hf auth login`"
            ) from None
        if status == 404 or isinstance(error, FileNotFoundError):
            raise DatasetError(f"{what} was not found; check the name") from None
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise ConnectionError(f"{what} could not be fetched ({cause})") from error
