"""Memory and open files over 100,000 random reads across 1,000 files. Linux only.

uv run python benchmarks/video_memory.py
"""

import argparse
import io
import os
import random
import tempfile
from pathlib import Path

import av
import numpy as np

import fastdecode

KINDS = [("libx264", "mp4"), ("libsvtav1", "mp4"), ("libx265", "mp4"), ("libvpx-vp9", "webm")]
SIZES = [(64, 64), (66, 96), (96, 128)]
OPTIONS = {"libx265": {"x265-params": "log-level=none"}}
FRAMES = 12


def encode(codec: str, container: str, height: int, width: int) -> bytes:
    ramp = np.indices((height, width, 3)).sum(axis=0)
    with av.open(buffer := io.BytesIO(), "w", container) as writer:
        stream = writer.add_stream(codec, 30, {"g": "4"} | OPTIONS.get(codec, {}), height=height, width=width)
        for number in range(FRAMES):
            writer.mux(stream.encode(av.VideoFrame.from_ndarray((ramp + 9 * number).astype(np.uint8))))
        writer.mux(stream.encode())
    return buffer.getvalue()


def resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reads", type=int, default=100_000)
    parser.add_argument("--files", type=int, default=1000)
    args = parser.parse_args()
    os.environ.setdefault("SVT_LOG", "1")
    # More kinds of video than the cache holds decoders, so that these are made and freed all along.
    videos = [encode(*kind, *size) for kind in KINDS for size in SIZES]
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, str(number)) for number in range(args.files)]
        for number, path in enumerate(paths):
            path.write_bytes(videos[number % len(videos)])
        print("| Reads | Resident MiB | Open files |\n|--:|--:|--:|")
        for done in range(1, args.reads + 1):
            size = rng.choice([None, (32, 32)])
            fastdecode.VideoReader(rng.choice(paths)).frames([rng.randrange(FRAMES)], size)
            if done % (args.reads // 10) == 0:
                open_files = len(list(Path("/proc/self/fd").iterdir()))
                print(f"| {done} | {resident_mib():.1f} | {open_files} |", flush=True)


if __name__ == "__main__":
    main()
