"""`blosc_decompress` and `blosc_compress` beside python-blosc, on real robot data.

uv run python benchmarks/blosc_frames.py SAMPLES               # decompression; exits 1 if it is the slower
uv run python benchmarks/blosc_frames.py SAMPLES --compress

SAMPLES holds the datasets zarr2-pusht and rlbench. Both sides decompress frames that the C library wrote.
"""

import argparse
import itertools
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import blosc
import numpy as np
from PIL import Image
from turns import median_seconds

import fastdecode

SHUFFLES = {"none": blosc.NOSHUFFLE, "byte": blosc.SHUFFLE, "bit": blosc.BITSHUFFLE}
CODECS = ["blosclz", "lz4", "lz4hc", "zlib", "zstd"]


def recipes(samples: Path) -> list[tuple[str, bytes, int, str, int, str]]:
    """Name, data, typesize, codec, level and shuffle."""

    def read(pattern: str) -> np.ndarray:
        return np.stack([Image.open(path) for path in sorted((samples / "rlbench").rglob(pattern))])

    # A keyframe package is mostly float32 colour and point clouds, under python-blosc's defaults.
    colour, depth = read("*_rgb/*.png"), read("*_depth/*.png") @ [65536, 256, 1] / 2**24
    y, x = np.mgrid[-1:1:480j, -1:1:640j]
    points = np.stack([x * depth, y * depth, depth], axis=1)
    package = np.stack([np.moveaxis(colour, -1, 1) / 127.5 - 1, points], axis=1).astype(np.float32).tobytes()
    pusht = blosc.decompress(next((samples / "zarr2-pusht").rglob("img/0.0.0.0")).read_bytes())
    return [
        ("RLBench package", package, 8, "blosclz", 9, "byte"),
        *(("RLBench depth", depth.astype(np.float32).tobytes(), 4, codec, 5, "byte") for codec in CODECS),
        ("RLBench colour", colour.tobytes(), 1, "lz4", 5, "none"),
        ("Push-T pictures", pusht, 4, "lz4", 5, "byte"),
        ("Push-T pictures", pusht, 4, "lz4", 5, "bit"),
    ]


def frames_to_read(samples: Path) -> dict[str, list[bytes]]:
    def stored(pattern: str) -> list[bytes]:
        return [path.read_bytes() for path in sorted((samples / "zarr2-pusht").rglob(pattern))]

    frames = {
        "Push-T pictures as published: zstd, bit": stored("img/[0-9]*"),
        "Push-T states as published: zstd, bit": 50 * stored("state/[0-9]*"),
    }
    for name, data, typesize, codec, level, shuffle in recipes(samples):
        frames[f"{name}: {codec}, {shuffle}"] = 5 * [
            blosc.compress(data, typesize, level, SHUFFLES[shuffle], codec)
        ]
    return frames


def read_all(decompress: Callable[[bytes], object], frames: list[bytes]) -> None:
    for frame in frames:
        decompress(frame)


def decompression(samples: Path, thread_counts: list[int], rounds: int) -> int:
    print("| Frames | Threads | fastdecode GB/s | python-blosc GB/s | Ratio |\n|---|---|---|---|---|")
    ratios = []
    for (name, frames), threads in itertools.product(frames_to_read(samples).items(), thread_counts):
        blosc.set_nthreads(threads)
        decompress = partial(fastdecode.blosc_decompress, threads=threads)
        assert bytes(decompress(frames[0])) == blosc.decompress(frames[0])
        gigabytes = sum(blosc.get_cbuffer_sizes(frame)[0] for frame in frames) / 1e9
        contenders = [partial(read_all, each, frames) for each in (decompress, blosc.decompress)]
        ours, theirs = (gigabytes / seconds for seconds in median_seconds(contenders, rounds))
        ratios.append(ours / theirs)
        print(f"| {name} | {threads} | {ours:.2f} | {theirs:.2f} | {ratios[-1]:.2f}x |", flush=True)
    return int(min(ratios) < 1)


def compression(samples: Path, thread_counts: list[int], rounds: int) -> int:
    print("| Data | Threads | fastdecode GB/s | python-blosc GB/s | fastdecode size | python-blosc size |")
    print("|---|---|---|---|---|---|")
    for (name, data, typesize, codec, level, shuffle), threads in itertools.product(
        recipes(samples), thread_counts
    ):
        blosc.set_nthreads(threads)
        contenders = [
            partial(
                fastdecode.blosc_compress,
                data,
                typesize,
                codec=codec,
                level=level,
                shuffle=shuffle,
                threads=threads,
            ),
            partial(blosc.compress, data, typesize, level, SHUFFLES[shuffle], codec),
        ]
        sizes = [f"{len(compress()) / len(data):.1%} |" for compress in contenders]
        speeds = [f"{len(data) / seconds / 1e9:.2f} |" for seconds in median_seconds(contenders, rounds)]
        print(f"| {name}: {codec}, {shuffle} | {threads} |", *speeds, *sizes, flush=True)
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("samples", type=Path)
    parser.add_argument("--compress", action="store_true")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=31)
    options = parser.parse_args()
    print(f"python-blosc {blosc.__version__}; medians, in uncompressed bytes\n")
    return (compression if options.compress else decompression)(
        options.samples, options.threads, options.rounds
    )


if __name__ == "__main__":
    sys.exit(main())
