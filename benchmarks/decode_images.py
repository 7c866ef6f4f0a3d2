"""`decode_images` beside Pillow and OpenCV: real robot frames, from bytes to one RGB array.

uv run --with opencv-python-headless python benchmarks/decode_images.py SAMPLES

SAMPLES holds the datasets lerobot-v21-g1-real, rlbench and rlds-bridge. Exits 1 if a target is missed.
"""

import argparse
import io
import itertools
import re
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import av
import cv2
import numpy as np
import PIL
from PIL import Image
from turns import median_seconds

import fastdecode

TARGET = 1.2
BATCH = 24

Size = tuple[int, int] | None


def workloads(samples: Path) -> dict[str, tuple[list[bytes], Size]]:
    with av.open(min((samples / "lerobot-v21-g1-real").rglob("*.mp4"))) as video:
        frames = [frame.to_image() for frame in itertools.islice(video.decode(video=0), 0, 8 * BATCH, 8)]

    def saved(kind: str, **options: int) -> list[bytes]:
        files = [io.BytesIO() for _ in frames]
        for frame, file in zip(frames, files, strict=True):
            frame.save(file, kind, **options)
        return [file.getvalue() for file in files]

    def rlbench(pattern: str) -> list[bytes]:
        files = [path.read_bytes() for path in sorted((samples / "rlbench").rglob(pattern))]
        return list(itertools.islice(itertools.cycle(files), BATCH))

    records = next((samples / "rlds-bridge").rglob("*train.tfrecord*")).read_bytes()
    png, jpeg = saved("PNG"), saved("JPEG", quality=95)
    return {
        "PNG, RLBench colour": (rlbench("*_rgb/*.png"), None),
        "PNG, RLBench depth": (rlbench("*_depth/*.png"), None),
        "PNG, G1": (png, None),
        "PNG, G1, to 224x224": (png, (224, 224)),
        "JPEG, Bridge": (re.findall(rb"\xff\xd8\xff\xe0.*?\xff\xd9", records, re.DOTALL), None),
        "JPEG, G1, quality 50": (saved("JPEG", quality=50), None),
        "JPEG, G1, quality 95": (jpeg, None),
        "JPEG, G1, quality 95, 4:4:4": (saved("JPEG", quality=95, subsampling=0), None),
        "JPEG, G1, quality 95, progressive": (saved("JPEG", quality=95, progressive=True), None),
        "JPEG, G1, quality 95, to 224x224": (jpeg, (224, 224)),
    }


def with_pillow(file: bytes, size: Size, out: np.ndarray) -> None:
    image = Image.open(io.BytesIO(file), formats=["JPEG", "PNG"])
    if size:
        image.draft("RGB", size[::-1])
        image = image.resize(size[::-1], Image.Resampling.BILINEAR)
    out[...] = image


def with_opencv(file: bytes, size: Size, out: np.ndarray) -> None:
    flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION
    if size:
        # Like Pillow's draft: JPEG decodes at half size, which still covers the target here.
        flags |= cv2.IMREAD_REDUCED_GRAYSCALE_2 if file.startswith(b"\xff\xd8") else 0
        image = cv2.imdecode(np.frombuffer(file, np.uint8), flags)
        cv2.resize(image, size[::-1], out, interpolation=cv2.INTER_AREA)
    else:
        out[...] = cv2.imdecode(np.frombuffer(file, np.uint8), flags)


def peer_batch(
    decode: Callable[[bytes, Size, np.ndarray], None],
    files: list[bytes],
    size: Size,
    shape: tuple[int, ...],
    pool: ThreadPoolExecutor,
    threads: int,
) -> np.ndarray:
    """Each thread, the caller's included, fills its share of the array. Both peers release the GIL."""
    out = np.empty(shape, np.uint8)

    def share(first: int) -> None:
        for index in range(first, len(files), threads):
            decode(files[index], size, out[index])

    others = [pool.submit(share, first) for first in range(1, threads)]
    share(0)
    for other in others:
        other.result()
    return out


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("samples", type=Path)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--only", default="", help="run the rows whose name contains this")
    options = parser.parse_args()
    cv2.setNumThreads(1)

    print(f"Pillow {PIL.__version__}, OpenCV {cv2.__version__}; median microseconds per image\n")
    print("| Images | Threads | fastdecode | Pillow | OpenCV | Against the best |\n|---|---|---|---|---|---|")
    ratios = []
    with ThreadPoolExecutor(max(options.threads)) as pool:
        for (name, (files, size)), threads in itertools.product(
            workloads(options.samples).items(), options.threads
        ):
            if options.only not in name:
                continue
            expected = fastdecode.decode_images(files, size)
            peers = [
                partial(peer_batch, decode, files, size, expected.shape, pool, threads)
                for decode in (with_pillow, with_opencv)
            ]
            for peer in peers:
                difference = cv2.norm(peer().reshape(-1), expected.reshape(-1), cv2.NORM_L1) / expected.size
                assert difference <= (2 if size else 0), f"{name}: a peer differs by {difference} levels"
            contenders = [partial(fastdecode.decode_images, files, size, threads=threads), *peers]
            times = [1e6 * seconds / len(files) for seconds in median_seconds(contenders, options.rounds)]
            ratios.append(min(times[1:]) / times[0])
            print(
                f"| {name} | {threads} |", *(f"{t:.0f} |" for t in times), f"{ratios[-1]:.2f}x |", flush=True
            )
    return int(min(ratios) < TARGET)


if __name__ == "__main__":
    sys.exit(main())
