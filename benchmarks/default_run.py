"""The default run from an empty cache: its time and figures for each seed, and the README's picture.

uv run python benchmarks/default_run.py [--seeds 0 1 2] [--set train.precision=float32] [--picture FILE]
"""

import argparse
import base64
import html
import io
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image, ImageDraw

ROOT = Path(__file__).parents[1]
TARGETS = {"minutes": "<= 5", "psnr": ">= 25", "ssim": ">= 0.82", "instruction_accuracy": ">= 0.98"}
FIGURES = [
    *TARGETS,
    "shuffled_accuracy",
    "psnr_repeat_first",
    "ssim_repeat_first",
    "psnr_codec",
    "ssim_codec",
]
CLIPS, ZOOM, MARGIN, HEADING = 3, 2, 78, 30


def draw(report: str, out: Path) -> None:
    """The report's first clips, whatever they show."""
    strip = r".*?image/png;base64,([^\"]*)"
    pattern = f"<figcaption>([^<]*) <span{strip}{strip}"
    clips = re.findall(pattern, report.partition("<h2>Videos")[2], re.DOTALL)[:CLIPS]
    strips = [[Image.open(io.BytesIO(base64.b64decode(each))) for each in pair] for _, *pair in clips]
    width, height = (ZOOM * side for side in strips[0][0].size)
    picture = Image.new("RGB", (MARGIN + width, CLIPS * (HEADING + 2 * height + 4)), "white")
    pen = ImageDraw.Draw(picture)
    for number, ((title, *_), pair) in enumerate(zip(clips, strips, strict=True)):
        top = number * (HEADING + 2 * height + 4) + HEADING
        pen.text((MARGIN, top - 7), f'"{html.unescape(title)}"', "black", anchor="ls", font_size=17)
        for row, (label, strip) in enumerate(zip(("sampled", "true"), pair, strict=True)):
            picture.paste(
                strip.resize((width, height), Image.Resampling.NEAREST), (MARGIN, top + row * (height + 2))
            )
            pen.text((4, top + row * height + height // 2), label, "dimgrey", anchor="lm", font_size=16)
    picture.save(out, optimize=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--picture", type=Path, help="draw the first seed's videos to this file")
    args = parser.parse_args()
    print("targets:", ", ".join(f"{name} {bound}" for name, bound in TARGETS.items()))
    for seed in args.seeds:
        with tempfile.TemporaryDirectory() as folder:
            settings = [f"run.dir={folder}/run", f"cache.dir={folder}/cache", f"run.seed={seed}", *args.set]
            words = [f"--config={ROOT / 'wan_i2v.toml'}", *(f"--set={each}" for each in settings)]
            began = time.monotonic()
            subprocess.run(
                [sys.executable, "-m", "kinoloom.train", *words], check=True, stdout=subprocess.DEVNULL
            )
            figures = json.loads(Path(folder, "run/eval.json").read_text())
            figures["minutes"] = (time.monotonic() - began) / 60
            print(f"seed {seed}:", ", ".join(f"{name} {figures[name]:.4g}" for name in FIGURES), flush=True)
            if args.picture and seed == args.seeds[0]:
                draw(Path(folder, "run/report.html").read_text(encoding="utf-8"), args.picture)


if __name__ == "__main__":
    main()
