"""The memory that `train plan` foresees, beside the peak that the same run then logs.

uv run python benchmarks/plan.py [RUN ...]

On the CPU the peak is the resident memory of the largest rank; on a GPU it is what PyTorch has allocated,
which leaves out the plan's `runtime`.
"""

import io
import json
import string
import subprocess
import sys
import tempfile
from contextlib import chdir, redirect_stdout
from pathlib import Path

from kinoloom.train.cli import main

BASE = """
recipe = "wan_i2v"
cache.dir = "cache"
data = { tabletop.episodes = 16, held_out = 0, statistics = false }
train.steps = 2
"""
LONG = "model.dim=96 model.ffn_dim=384 model.num_layers=12 data.size=[128,128] train.batch_size=64"
WIDE = "model.dim=1024 model.num_heads=8 model.ffn_dim=4096 model.num_layers=6 train.batch_size=4"
TUNED = "pretrained.path=published train.batch_size=8"

RUNS = {
    "small": (1, "train.batch_size=16"),
    "activations": (1, LONG),
    "recomputed": (1, f"{LONG} train.activation_checkpointing=0.5"),
    "context": (2, f"{LONG} parallel.context=2"),
    "weights": (1, WIDE),
    "average": (1, f"{WIDE} ema.decay=0.99 train.accumulation=2 checkpoint.every=1 train.steps=3"),
    "ddp": (2, f"{WIDE} parallel.strategy=ddp"),
    "fsdp": (2, WIDE),
    "hybrid": (4, f"{WIDE} parallel.replicate=2"),
    "lora": (1, f"{TUNED} lora.rank=16"),
    "encoders": (1, f"{TUNED} lora.rank=16 cache.latents=false"),
}


def publish(folder: Path) -> None:
    """A random pipeline with a transformer of 100 M parameters and a text encoder of 130 M.

    As in umT5-XXL, a fifth of the encoder is its vocabulary.
    """
    import diffusers
    import transformers

    letters = [(letter, 0.0) for letter in ("<pad>", "</s>", "<unk>", *"▁" + string.ascii_letters)]
    diffusers.WanPipeline(
        transformers.T5TokenizerFast(vocab=letters, extra_ids=0),
        transformers.UMT5EncoderModel(transformers.UMT5Config(vocab_size=48_000, num_layers=44)),
        diffusers.AutoencoderKLWan(base_dim=4),
        diffusers.UniPCMultistepScheduler(),
        diffusers.WanTransformer3DModel(num_attention_heads=8, text_dim=512, ffn_dim=4096, num_layers=6),
    ).save_pretrained(folder)


def compare(name: str, folder: Path) -> None:
    ranks, settings = RUNS[name]
    if "published" in settings and not (folder / "published").exists():
        subprocess.run([sys.executable, __file__, "--publish", folder / "published"], check=True)
    with tempfile.TemporaryDirectory(dir=folder) as run:
        options = [f"--set={setting}" for setting in (*settings.split(), f"run.dir={run}")]
        options += ["--config=base.toml", f"--nproc={ranks}"]
        with chdir(folder), redirect_stdout(io.StringIO()) as printed:
            if status := main(["plan", "--json", *options]):
                sys.exit(status)
        plan = json.loads(printed.getvalue())
        command = [sys.executable, "-m", "kinoloom.train", *options]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(done.stderr)
        rows = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
        planned, peak = plan["memory_gb"], max(row["peak_memory_gb"] for row in rows)
    print(
        f"{name:14} planned {planned:5.2f} GB, measured {peak:5.2f} GB, {planned / peak - 1:+4.0%}",
        flush=True,
    )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--publish"]:  # In a process of its own, as a child inherits its parent's peak.
        publish(Path(sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "base.toml").write_text(BASE)
            for each in sys.argv[1:] or RUNS:
                compare(each, Path(scratch))
