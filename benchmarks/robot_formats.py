"""Frames per second from RLDS, HDF5 and zarr, beside each format's own library.

    uv run python benchmarks/robot_formats.py [--rlds FOLDER --python PYTHON] [--zarr FOLDER] [--hdf5 FILE]

PYTHON is an interpreter that has `tensorflow-datasets`. It reads every frame of every camera in a process of
its own, with each of its settings, and is credited with its best. It has no way to reach one frame, which
is what zarr and h5py are compared on. The HDF5 file is made, in LIBERO's layout, unless it is there.
"""

import argparse
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from turns import median_seconds

ROUNDS, PASSES, SAMPLES = 5, 4, 200
TFDS_SETTINGS = ("interleave", "map", "own decoding")


def serve_tfds(folder: str) -> None:
    """For each setting on standard input, read all frames `PASSES` times and answer with their number."""
    import tensorflow as tf
    import tensorflow_datasets as tfds

    builder = tfds.builder_from_directory(folder)
    observed = dict(builder.info.features["steps"]["observation"].items())
    cameras = {name: each for name, each in observed.items() if isinstance(each, tfds.features.Image)}
    # So that it parses nothing else: `PartialDecoding` cannot reach into the steps.
    builder.info._features = tfds.features.FeaturesDict(
        {"steps": tfds.features.Dataset({"observation": cameras})}
    )

    def load(decoders):
        return builder.as_dataset(split="all", decoders=decoders).repeat(PASSES)

    def whole(episode):
        return episode["steps"].batch(1 << 20).get_single_element()

    def decode(episode):
        def one(files):
            return tf.map_fn(tf.io.decode_jpeg, files, fn_output_signature=tf.uint8)

        return tf.nest.map_structure(one, episode["steps"])

    episodes, parallel = load(None), tf.data.AUTOTUNE
    pipelines = {
        "interleave": episodes.interleave(lambda each: each["steps"], num_parallel_calls=parallel).batch(250),
        "map": episodes.map(whole, num_parallel_calls=parallel),
        "own decoding": load({"steps": tfds.decode.SkipDecoding()}).map(decode, num_parallel_calls=parallel),
    }
    pipelines = {name: pipeline.prefetch(parallel) for name, pipeline in pipelines.items()}
    for line in sys.stdin:
        batches = pipelines[line.strip()].as_numpy_iterator()
        print(sum(len(frames) for batch in batches for frames in batch["observation"].values()), flush=True)


def report(
    title: str, count: int, peers: dict[str, Callable[[], object]], ours: dict[str, Callable[[], object]]
) -> None:
    contenders = peers | ours
    median_seconds(list(contenders.values()), 1)
    rates = [count / seconds for seconds in median_seconds(list(contenders.values()), ROUNDS)]
    print(title)
    for name, rate in zip(contenders, rates, strict=True):
        print(f"  {name:<34}{rate:9,.0f} frames/s{rate / max(rates[: len(peers)]):7.2f}x")


def compare_rlds(folder: str, python: str) -> None:
    from kinoloom.data_io import open_dataset

    dataset = open_dataset(folder)
    count = PASSES * int(dataset.lengths.sum()) * len(dataset.cameras)

    def read(episode) -> int:
        return sum(len(episode.frames(camera, np.arange(len(episode)))) for camera in episode.cameras)

    command = [python, __file__, "serve", str(dataset.path)]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer,
        ThreadPoolExecutor(2) as pool,
    ):

        def ask(setting: str) -> None:
            print(setting, file=peer.stdin, flush=True)
            if peer.stdout.readline().strip() != str(count):
                raise SystemExit(f"{command} did not read {count} frames")

        peers = {f"tensorflow-datasets, {each}": lambda each=each: ask(each) for each in TFDS_SETTINGS}
        ours = {
            "kinoloom, 1 thread": lambda: sum(map(read, list(dataset) * PASSES)),
            "kinoloom, 2 threads": lambda: sum(pool.map(read, list(dataset) * PASSES)),
        }
        report(f"{folder}: every frame", count, peers, ours)


def compare_single_frames(path: str, library: str, read: Callable[..., np.ndarray]) -> None:
    """`read` takes an episode and a step, and gives the library's frame."""
    from kinoloom.data_io import open_dataset

    dataset, random = open_dataset(path), np.random.default_rng(0)
    episodes = [dataset[index] for index in random.integers(len(dataset), size=SAMPLES)]
    samples = [(episode, int(random.integers(len(episode)))) for episode in episodes]

    def ours(episode, step):
        return episode.frames(dataset.cameras[0], [step])[0]

    if not all(np.array_equal(ours(*sample), read(*sample)) for sample in samples[:20]):
        raise SystemExit(f"the frames of {path} differ")
    peers = {library: lambda: [read(*sample) for sample in samples]}
    report(
        f"{path}: random frames", SAMPLES, peers, {"kinoloom": lambda: [ours(*sample) for sample in samples]}
    )


def compare_zarr(path: str) -> None:
    import zarr

    root = zarr.open_group(path, mode="r")
    starts, pictures = [0, *root["meta/episode_ends"][:].tolist()], root["data/img"]
    compare_single_frames(
        path, "zarr", lambda each, step: pictures[starts[each.index] + step].astype(np.uint8)
    )


def compare_hdf5(path: str) -> None:
    import h5py

    if not Path(path).exists():
        with h5py.File(path, "w") as file:
            file.create_group("data").attrs["macros_image_convention"] = "opengl"
            for number in range(50):
                file[f"data/demo_{number}/actions"] = np.zeros((100, 7))
                pictures = np.random.default_rng(number).integers(
                    256, size=(100, 128, 128, 3), dtype=np.uint8
                )
                file[f"data/demo_{number}/obs/agentview_rgb"] = pictures
    with h5py.File(path) as file:
        compare_single_frames(
            path,
            "h5py, with the file kept open",
            lambda each, step: file[f"data/demo_{each.index}/obs/agentview_rgb"][step][::-1].copy(),
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:
        serve_tfds(sys.argv[2])
    else:
        parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
        for flag in ("--rlds", "--python", "--zarr", "--hdf5"):
            parser.add_argument(flag)
        arguments = parser.parse_args()
        if arguments.rlds:
            compare_rlds(arguments.rlds, arguments.python or sys.executable)
        if arguments.zarr:
            compare_zarr(arguments.zarr)
        if arguments.hdf5:
            compare_hdf5(arguments.hdf5)
