"""Outages, refusals, changes, other processes, and the kinds of URL besides s3://."""

import json
import multiprocessing
import pickle
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from operator import methodcaller
from pathlib import Path

import av
import fsspec
import h5py
import numpy as np
import pytest
import zarr

from kinoloom.data_io import (
    Clips,
    DatasetError,
    LeRobotWriter,
    StorageError,
    check_dataset,
    open_dataset,
)
from kinoloom.data_io.cli import main
from kinoloom.data_io.media.remuxing import VideoSource
from kinoloom.data_io.storage import as_path, retries, store

ZOO = Path(__file__).parents[1] / "tfds/zoo"


def serve(folder, pages=True):
    """Python's own server has index pages, and ignores ranges. Without them it answers as nginx does."""

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def list_directory(self, path):
            return super().list_directory(path) if pages else self.send_error(403)

    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    return server


def unused_address():
    """The socket keeps the port ours, and never listens."""
    (held := socket.socket()).bind(("127.0.0.1", 0))
    return held, f"http://127.0.0.1:{held.getsockname()[1]}"


def test_memory_and_file_urls(v2, assert_same, tmp_path):
    memory = fsspec.filesystem("memory")
    memory.put(str(v2), f"/{tmp_path.name}", recursive=True)
    for url in (f"memory://{tmp_path.name}", f"memory:///{tmp_path.name}/", v2.as_uri(), f"file://{v2}"):
        assert_same(open_dataset(url), open_dataset(v2))
    memory.rm(f"/{tmp_path.name}", recursive=True)


def test_a_web_server_with_index_pages(v2, numbered, tmp_path, assert_same, monkeypatch):
    numbered.encode(tmp_path / "clips/one more/é #1.mp4", range(5), 10)
    shutil.copytree(ZOO, tmp_path / "zoo")
    for name in ("a%20b.mp4", "why?.mp4"):
        numbered.encode(tmp_path / "odd" / name, range(5), 10)
    with serve(tmp_path) as server:
        for path in (v2, tmp_path / "clips", tmp_path / "zoo"):
            url = f"http://127.0.0.1:{server.server_port}/{path.name}"
            assert_same(open_dataset(url), open_dataset(path))
        assert open_dataset(f"http://127.0.0.1:{server.server_port}/odd").lengths.tolist() == [5, 5]
        monkeypatch.setattr(store, "_UNRANGED_BYTES", 0)
        monkeypatch.setattr("aiohttp.ClientResponse.read", None)  # The body is not even waited for.
        (tmp_path / "large.mp4").write_bytes(bytes(200_000))
        with pytest.raises(StorageError, match="ignores ranges"):
            open_dataset(f"http://127.0.0.1:{server.server_port}/large.mp4")
        server.shutdown()


def test_a_web_server_that_denies_its_folders(v3, assert_same):
    with serve(v3.parent, pages=False) as server:
        assert_same(open_dataset(f"http://127.0.0.1:{server.server_port}/{v3.name}"), open_dataset(v3))
        server.shutdown()


def test_a_web_server_that_lists_nothing_and_drops_connections(v3, upload, proxy, assert_same):
    url = upload(v3).replace("s3:/", proxy.url)
    proxy.fault = lambda head: "cut" if head.startswith("GET") and len(proxy.requests) % 2 else None
    assert_same(open_dataset(url), open_dataset(v3))
    assert proxy.spoilt


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.usefixtures("unconnected")
def test_workers_reach_the_bucket_with_the_given_options(method, v3, upload, proxy, monkeypatch, numbered):
    held, nowhere = unused_address()
    monkeypatch.setenv("AWS_ENDPOINT_URL", nowhere)
    dataset = open_dataset(upload(v3), storage_options={"endpoint_url": proxy.url})
    with held, ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        frames = pool.submit(methodcaller("frames", "top", [4]), dataset[2]).result(120)
    assert numbered.read(frames) == numbered.read(dataset[2].frames("top", [4])) == [104]


def test_opening_takes_few_requests_and_a_frame_is_fetched_once(v3, upload, proxy):
    dataset = open_dataset(upload(v3))
    assert len(proxy.requests) <= 16
    dataset[0].frames("top", [0])
    proxy.reset()
    dataset[1].frames("top", [0])
    assert not proxy.requests


def write_arrays(kind, folder):
    """Too large for the first block to hold all."""
    values = np.random.default_rng(0).random((200, 200))
    if kind == "hdf5":
        with h5py.File(folder / "a.hdf5", "w") as file:
            file["data/demo_0/actions"] = values
        return folder / "a.hdf5"
    root = zarr.open_group(folder / "a.zarr", mode="w")
    root.create_array("data/action", data=values)
    root.create_array("meta/episode_ends", data=np.array([200]))
    return folder / "a.zarr"


@pytest.mark.parametrize("kind", ["lerobot", "videos", "rlds", "hdf5", "zarr"])
def test_an_outage_at_any_moment_is_no_damage_and_leaves_no_trace(
    kind, v3, tmp_path, upload, proxy, assert_same, monkeypatch
):
    monkeypatch.setattr(retries, "PAUSES_S", ())
    known = {"lerobot": v3, "videos": next(v3.rglob("*.mp4")), "rlds": ZOO}
    path = known.get(kind) or write_arrays(kind, tmp_path)
    url, allowed = upload(path), set()

    def fault(head):
        """Each round gets one object or range further than the one before."""
        wanted = tuple(line for line in head.lower().splitlines() if line.startswith(("get", "range")))
        if len(wanted) < 2 or wanted in allowed:
            return None
        allowed.add(wanted)
        return "403"

    proxy.fault, findings = fault, None
    while findings is None:
        proxy.reset()
        try:
            findings = check_dataset(open_dataset(url), workers=1)
        except StorageError:
            assert proxy.spoilt
    assert allowed and not proxy.spoilt and not findings.faults
    proxy.fault = lambda head: None
    assert_same(open_dataset(url), open_dataset(path))


def test_an_outage_while_opening_hdf5_ends_with_status_1(tmp_path, upload, proxy):
    """HDF5 crashes at the exit if it still holds the file object."""
    url = upload(write_arrays("hdf5", tmp_path))
    proxy.fault = lambda head: "403" if "\nrange:" in head.lower() else None
    command = [sys.executable, "-m", "kinoloom.data_io", "inspect", url]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "403" in done.stderr) == (1, True), done.stderr


def test_skipping_bad_episodes_does_not_skip_an_outage(v2, upload, proxy):
    clips = Clips(open_dataset(upload(v2)), 2, size=(16, 16), skip_bad=True)
    proxy.reset()
    proxy.fault = lambda head: "503"
    with pytest.raises(StorageError, match=r"s3://.* cannot be reached \(HTTP 503\)"):
        clips[0]
    assert len(proxy.requests) == len(retries.PAUSES_S) + 1
    proxy.fault = lambda head: None
    assert len(clips[0].frames) == 2


def test_a_replaced_object_is_indexed_and_read_afresh(tmp_path, numbered, upload):
    seen = []
    for numbers in (range(5), range(10, 17)):
        numbered.encode(tmp_path / "clips/a.mp4", numbers, 10)
        episode = open_dataset(upload(tmp_path / "clips"))[0]
        assert numbered.read(episode.frames("video", range(len(episode)))) == list(numbers)
        seen.append(episode.fingerprint("video"))
    assert seen[0] != seen[1]


def test_a_worker_that_outlives_a_dataset_reads_the_replaced_object(tmp_path, numbered, upload):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        for numbers in ([1, 2, 3], [7, 8, 9]):
            numbered.encode(tmp_path / "clips/a.mp4", numbers, 10)
            episode = open_dataset(upload(tmp_path / "clips"))[0]
            frames = pool.submit(methodcaller("frames", "video", range(3)), episode).result(120)
            assert numbered.read(frames) == numbers


def test_a_folder_that_is_new_since_its_parent_was_opened(tmp_path, numbered, upload):
    numbered.encode(tmp_path / "clips/a.mp4", range(3), 10)
    open_dataset(upload(tmp_path / "clips"))
    numbered.encode(tmp_path / "clips/new/b.mp4", range(4), 10)
    (tmp_path / "clips/new/list.csv").write_text("video,caption\nb.mp4,go\n")
    assert open_dataset(f"{upload(tmp_path / 'clips')}/new/list.csv").lengths.tolist() == [4]


def test_a_worker_without_the_driver_finds_no_bad_episodes(v2, upload, monkeypatch):
    sent = pickle.dumps(open_dataset(upload(v2)))
    monkeypatch.setattr(store, "_STORES", {})
    monkeypatch.setattr(fsspec, "get_filesystem_class", lambda scheme: __import__("no_such_driver"))
    with pytest.raises(StorageError, match="needs a driver"):
        check_dataset(pickle.loads(sent))


def test_an_outage_while_copying_a_video_is_not_its_end(tmp_path, upload, proxy, monkeypatch):
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream("libx264", 10, {"qp": "0", "g": "2", "preset": "ultrafast"})
        stream.height, stream.width = 64, 64
        for pixels in np.random.default_rng(0).integers(0, 256, (60, 64, 64, 3), np.uint8):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode(None))
    source = VideoSource(as_path(upload(tmp_path / "a.mp4")))
    proxy.fault = lambda head: "503"
    with closing(source), pytest.raises(StorageError):
        source.cut(0, 60)


def test_keys_that_open_only_the_prefix_of_a_droid_recording(tmp_path, numbered, upload, proxy):
    numbered.encode(tmp_path / "day/recordings/MP4/1.mp4", range(4), 15)
    serials = {f"{camera}_cam_serial": "1" for camera in ("ext1", "ext2", "wrist")}
    (tmp_path / "day/metadata_a+b.json").write_text(
        json.dumps(serials | {"uuid": "a+b", "trajectory_length": 4})
    )
    url = upload(tmp_path / "day")
    proxy.fault = lambda head: None if "day" in head.partition("\n")[0] else "403"
    assert open_dataset(url).lengths.tolist() == [4] and proxy.spoilt


def test_a_missing_object_is_damage(v2, upload):
    next(v2.rglob("episode_000001.mp4")).unlink()
    with pytest.raises(DatasetError, match=r"s3://.*episode_000001.mp4, the video of episode 1, is missing"):
        open_dataset(upload(v2))[1].frames("top", [0])


def test_remote_metadata_cannot_name_a_local_file(v2, upload):
    info = json.loads((v2 / "meta/info.json").read_text())
    (v2 / "meta/info.json").write_text(json.dumps(info | {"data_path": f"{v2}/{info['data_path']}"}))
    assert len(open_dataset(v2, allow_outside=True)[0].actions) == 12
    with pytest.raises(DatasetError, match="s3://"):
        open_dataset(upload(v2), allow_outside=True)[0].actions  # noqa: B018


@pytest.mark.usefixtures("unconnected")
def test_what_cannot_be_opened_is_explained_at_once(v3, upload, proxy, monkeypatch, capsys):
    def inspect(url, status, text, requests):
        proxy.reset()
        assert main(["inspect", url]) == status
        message = capsys.readouterr().err
        assert text in message and "dummy-secret" not in message and len(proxy.requests) <= requests

    url = upload(v3)
    inspect("s3://no-such-bucket/set", 2, "s3://no-such-bucket/set does not exist", 3)
    inspect("s3://no-such-bucket", 2, "s3://no-such-bucket does not exist", 3)
    inspect(f"{url}-typo", 2, "v3-typo does not exist", 3)
    inspect(url.removesuffix("/v3"), 2, f"did you mean {url}?", 30)
    inspect("s4://bucket/set", 2, "knows no s4://", 0)
    proxy.fault = lambda head: "403"
    inspect(url, 2, "is denied (HTTP 403)", 2)
    assert main(["pack", f"{url}-raw", str(v3.parent / "out")]) == 2
    held, nowhere = unused_address()
    with held:
        monkeypatch.setenv("AWS_ENDPOINT_URL", nowhere)
        inspect(url, 1, "cannot be reached", 0)
        inspect(f"{nowhere}/set", 1, "cannot be reached", 0)
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
        inspect(url, 2, "FSSPEC_S3_ANON", 0)
    monkeypatch.setattr(fsspec, "get_filesystem_class", lambda scheme: __import__("no_such_driver"))
    inspect(url, 2, "install s3fs", 0)


@pytest.mark.parametrize(
    "url",
    ["http://me:hunter2@127.0.0.1/set", "http://127.0.0.1/set?token=hunter2", "s3://me:a/hunter2@robots/set"],
)
def test_a_secret_in_a_url_is_refused_and_not_repeated(url, proxy, capsys):
    with pytest.raises(SystemExit):
        main(["inspect", url])
    message = capsys.readouterr().err
    assert "a password or a query" in message and "hunter2" not in message


def test_an_output_cannot_be_a_url(v3, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for words in (["convert", v3], ["stats", v3, "--out"], ["pack", v3], ["generate"]):
        with pytest.raises(SystemExit):
            main([*map(str, words), "s3://bucket/out"])
        assert "s3://bucket/out is a URL" in capsys.readouterr().err
    with pytest.raises(DatasetError, match="is a URL"):
        LeRobotWriter("s3://bucket/out", 10)
    assert list(tmp_path.iterdir()) == [v3]


def test_globbing_agrees_with_pathlib(v2, upload):
    remote = as_path(upload(v2))
    for pattern in ("*", "**/*.mp4", "meta/[!i]*", "data/*/", "*/chunk-001/*/*", "meta/info.json", "no/*"):
        there = [str(path.relative_to(remote)) for path in sorted(remote.glob(pattern))]
        assert there == [str(path.relative_to(v2)) for path in sorted(v2.glob(pattern))], pattern


def test_an_object_reads_like_a_file(tmp_path, upload):
    (path := tmp_path / "lines").write_bytes(b"".join(b"%d\n" % number for number in range(60_000)))
    rng = np.random.default_rng(0)
    with as_path(upload(path)).open("rb") as there, path.open("rb") as here:
        for start, size in rng.integers(0, (400_000, 150_000), (30, 2)).tolist():
            assert there.seek(start) == here.seek(start)
            assert (there.peek(1)[:1], there.readline()) == (here.peek(1)[:1], here.readline())
            assert (there.read(size), there.tell()) == (here.read(size), here.tell())


def test_a_local_dataset_does_not_import_fsspec(v3):
    code = f"import sys, kinoloom.data_io as k; k.open_dataset({str(v3)!r})[0].frames('top', [0]); "
    subprocess.run([sys.executable, "-c", code + "assert 'fsspec' not in sys.modules"], check=True)


def test_a_public_bucket_is_downloaded_through_dropped_connections(v2, upload, proxy, tmp_path):
    def files_in(folder):
        return {path.relative_to(folder): path.read_bytes() for path in folder.glob("[!.]*/**/*.*")}

    url = upload(v2)
    proxy.spoil_now_and_then()
    assert main(["download", url, str(tmp_path / "out")]) == 0
    assert proxy.spoilt and files_in(tmp_path / "out") == files_in(v2)
