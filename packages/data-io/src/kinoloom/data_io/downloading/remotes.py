"""Chooses the store to download from. The Hub and Google's buckets have their own, which give checksums."""

import base64
import json
import os
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, unquote, urlencode

from kinoloom.runtime.errors import UsageError

from ..storage import retries
from ..storage.retries import RequestRefused, with_retries
from ..storage.store import TIMEOUT_S, ListedFile, ObjectStore, WebStore

_REPOSITORY = re.compile(
    r"(?:hf://datasets/|https://(?:huggingface|hf)\.co/datasets/)?(?P<id>\w[\w.-]*/\w[\w.-]*)"
    r"(?:(?:@|/tree/)(?P<revision>[^/]+))?(?:/(?P<folder>.*?))?/*"
)


def store_for(url: str) -> ObjectStore:
    """A store of the files at `url`. Its `origin` is the same for every spelling and revision."""
    if repository := _REPOSITORY.fullmatch(url):
        return HubRepository(repository["id"], repository["revision"], repository["folder"])
    if url.startswith(("gs://", "gcs://")):
        return GoogleBucket(url)
    if "://" not in url or url.startswith("hf://"):
        raise UsageError(f"{url!r} is no dataset's address; give OWNER/REPOSITORY, or a URL such as gs://…")
    if url.startswith(("http://", "https://")):
        return WebStore(quote(url, safe=":/%?=&@[]"), {"encoded": True})  # A signed query must stay as it is.
    return ObjectStore(url)


def other_store_for(url: str) -> ObjectStore | None:
    """The other way into a bucket that denies `store_for`: S3 without keys, or Google's with them."""
    if url.startswith(("s3://", "s3a://")):
        return ObjectStore(url, {"anon": True})
    return ObjectStore(url) if url.startswith(("gs://", "gcs://")) else None


class HubRepository(ObjectStore):
    """A dataset on the Hub. `hf_hub_download` starts a file afresh after a kill, so files are streamed."""

    def __init__(self, repository: str, revision: str | None, folder: str | None) -> None:
        self._repository, self._revision = repository, revision and unquote(revision)
        self._prefix = f"{folder}/" if folder else ""
        super().__init__(f"hf://datasets/{repository}/{self._prefix}".rstrip("/"))

    def walk(self) -> Iterator[ListedFile]:
        return iter(with_retries(self.origin, lambda: list(self._files())) or ())

    def _files(self) -> Iterator[ListedFile]:
        from huggingface_hub import HfApi, RepoFile

        api = HfApi()
        # One commit serves the whole run, even if the branch moves on.
        self._revision = api.dataset_info(self._repository, revision=self._revision, expand=["sha"]).sha
        for each in api.list_repo_tree(
            self._repository, self._prefix[:-1], recursive=True, revision=self._revision, repo_type="dataset"
        ):
            if isinstance(each, RepoFile):
                kind, digest = ("sha256", each.lfs.sha256) if each.lfs else ("git", each.blob_id)
                # Of a gated repository the Hub may give the checksums as asterisks.
                version = each.blob_id if "*" in digest else f"{kind}:{digest}"
                name = each.path.removeprefix(self._prefix)
                yield ListedFile(f"/{name}", name, each.size, version)

    def _blocks(self, file: ListedFile, start: int) -> Iterator[bytes]:
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

        path = self._prefix + file.name
        url = hf_hub_url(self._repository, path, repo_type="dataset", revision=self._revision)
        headers = build_hf_headers() | {"Range": f"bytes={start}-", "Accept-Encoding": "identity"}
        session = get_session()
        with session.stream("GET", url, headers=headers, timeout=TIMEOUT_S, follow_redirects=True) as reply:
            hf_raise_for_status(reply)
            unwanted = 0 if reply.status_code == 206 else start  # Some servers ignore the range.
            for block in reply.iter_bytes():
                if len(block) > unwanted:
                    yield block[unwanted:]
                unwanted = max(unwanted - len(block), 0)


class GoogleBucket(WebStore):
    """A public bucket, by its JSON interface, which needs neither Google's libraries nor an account."""

    def __init__(self, url: str) -> None:
        super().__init__(url, {"encoded": True})
        host = os.environ.get("STORAGE_EMULATOR_HOST") or "https://storage.googleapis.com"
        host = host if "://" in host else f"http://{host}"
        bucket, _, folder = url.partition("://")[2].partition("/")
        self.scheme = host.partition("://")[0]
        self._objects_url = f"{host}/storage/v1/b/{quote(bucket)}/o"
        self._prefix = f"{folder.rstrip('/')}/".lstrip("/")

    def walk(self) -> Iterator[ListedFile]:
        query = {"prefix": self._prefix, "fields": "nextPageToken,items(name,size,md5Hash,generation)"}
        driver = self._driver()

        def next_page() -> Any:
            return json.loads(driver.cat_file(f"{self._objects_url}?{urlencode(query)}"))

        while True:
            pauses = None if "pageToken" in query else retries.FIRST_PAUSES_S
            if (page := with_retries(self.origin, next_page, pauses)) is None:
                raise RequestRefused(f"{self.origin} was not found; check the name")
            for item in page.get("items", ()):
                if not item["name"].endswith(("/", "_$folder$")):  # Tools leave these to stand for folders.
                    md5 = base64.b64decode(item.get("md5Hash", "")).hex()
                    version = f"md5:{md5}" if md5 else str(item.get("generation"))
                    name = item["name"].removeprefix(self._prefix)
                    yield ListedFile(f"/{name}", name, int(item["size"]), version)
            if not page.get("nextPageToken"):
                return
            query["pageToken"] = page["nextPageToken"]

    def _address(self, key: str) -> str:
        return f"{self._objects_url}/{quote(self._prefix + key[1:], safe='')}?alt=media"
