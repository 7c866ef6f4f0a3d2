"""The real `train` on Wan 2.1 1.3B at 49x480x832, with random weights, beside diffusers. `.ci/gpu` runs it.

inputs      write the weights and the videos
cache       `train cache` with configs/wan_1.3b.toml, uncompiled
train       that config as it ships, and a profile of one step
diffusers   a bare loop on diffusers' model: the same weights, shapes, precision and optimizer, compiled
advised     the config with what `train plan` advises for this GPU
lora, fp8   configs/wan_1.3b_lora.toml; the config with train.fp8
fsdp        the config on a mesh of one rank
vae         `cache` again, with the VAE compiled

Times are the median of the steps after the first two. FLOPs are the model's, without recomputation.
"""

import argparse
import contextlib
import io
import json
import shutil
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import torch

from kinoloom.data_io import LeRobotWriter
from kinoloom.models import WanConfig
from kinoloom.train.cli import main as train_command
from kinoloom.train.loop.train_step import peak_bytes

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "packages/train/tests/helpers"))  # For pipelines.py.

PEAK_FLOPS = {
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H200 NVL": 835e12,
    "H100": 989e12,
    "H200": 989e12,
    "A100": 312e12,
}
"""Of dense bfloat16 products, by part of the GPU's name."""
AIM = 0.45
WARM_STEPS, STEPS, BATCH = 2, 7, 2
PROMPT_ROWS = 24


class Bench:
    def __init__(self, work: Path, out: Path, small: bool) -> None:
        self.work, self.out, self.small = work / ("small" if small else "full"), out, small
        self.device = torch.device("cpu" if small else "cuda")
        self.frames, self.size = (5, (32, 32)) if small else (49, (480, 832))
        self.sizes = WanConfig(32, 32, 2, 2, text_dim=12) if small else WanConfig.preset("wan2.1-t2v-1.3b")
        self.shape = (1 + (self.frames - 1) // 4, self.size[0] // 8, self.size[1] // 8)

    def inputs(self) -> dict[str, object]:
        """umT5 has its real width and one layer, since the steps read its embeddings from the cache."""
        import diffusers
        import transformers
        from pipelines import random_pipeline

        shutil.rmtree(self.work, ignore_errors=True)
        sizes, parts = self.sizes, random_pipeline("t2v").components
        text = transformers.UMT5Config(
            vocab_size=64, d_model=sizes.text_dim, d_ff=64, num_layers=1, num_heads=2
        )
        parts["text_encoder"] = transformers.UMT5EncoderModel(text)
        parts["vae"] = parts["vae"] if self.small else diffusers.AutoencoderKLWan()
        with self.device:
            parts["transformer"] = diffusers.WanTransformer3DModel(
                num_attention_heads=sizes.num_heads,
                attention_head_dim=sizes.head_dim,
                ffn_dim=sizes.ffn_dim,
                num_layers=sizes.num_layers,
                text_dim=sizes.text_dim,
            )
        diffusers.WanPipeline(**parts).save_pretrained(self.work / "wan")
        coarse = np.random.default_rng(0).integers(256, size=(6, self.frames, 4, 4, 3), dtype=np.uint8)
        with LeRobotWriter(self.work / "videos", 16) as writer:
            for video in coarse:
                frames = video.repeat(self.size[0] // 4, axis=1).repeat(self.size[1] // 4, axis=2)
                writer.add_episode("put the cup in the sink", {}, {"top": frames})
        return {"parameters": sum(each.numel() for each in parts["transformer"].parameters())}

    def words(self, config: str, *settings: str) -> list[str]:
        common = [
            f"pretrained.path={self.work / 'wan'}",
            f"data={{path='{self.work / 'videos'}', frames={self.frames}, size={list(self.size)}}}",
            f"cache.dir={self.work / 'cache'}",
            f"run.dir={self.work / 'run'}",
            f"train={{steps={STEPS}, batch_size={BATCH}, accumulation={BATCH}}}",
            "eval={clips=1, videos_every=0}",
            "sampling.clips=0",
        ]
        if self.small:
            common += ["model.preset=none", "data.workers=0", "train={precision='bfloat16', compile=false}"]
        return [
            f"--config={ROOT / 'configs' / config}",
            "--nproc=1",
            *(f"--set={s}" for s in (*common, *settings)),
        ]

    def cache(self, *settings: str) -> dict[str, object]:
        shutil.rmtree(self.work / "cache/latents", ignore_errors=True)
        shutil.rmtree(self.work / "run", ignore_errors=True)
        call(["cache", *self.words("wan_1.3b.toml", *settings)])
        written = sorted(path.stat().st_mtime for path in self.work.glob("cache/latents/*/clips/*/*"))
        half = len(written) // 3  # The first wait for the compiler.
        return {
            "clips": len(written),
            "clip_s": round((written[-1] - written[half - 1]) / (len(written) - half), 3),
        }

    def plan(self, words: list[str]) -> dict:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            call(["plan", "--json", *words])
        return json.loads(printed.getvalue())

    def train(self, *settings: str, config: str = "wan_1.3b.toml") -> dict[str, object]:
        shutil.rmtree(run := self.work / "run", ignore_errors=True)
        planned = self.plan(words := self.words(config, *settings))
        call(words)
        for path in run.glob("profile.*"):
            shutil.copy(path, self.out)
        rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
        shutil.rmtree(run)  # Its checkpoint takes 17 GB.
        step_s = statistics.median(row["step_s"] for row in rows[WARM_STEPS:])
        figures = self.figures(step_s, planned["flops_per_step"], rows[-1]["peak_memory_gb"])
        # What PyTorch counts on a GPU leaves out the runtime.
        runtime = 0 if self.small else planned["memory_parts_gb"]["runtime"]
        return figures | {
            "planned_gb": round(planned["memory_gb"] - runtime, 2),
            "loss": round(rows[-1]["loss"], 4),
        }

    def advised(self) -> dict[str, object]:
        advice = self.plan(self.words("wan_1.3b.toml"))["faster"]
        settings = advice["set"] if advice else []
        return {"settings": " ".join(settings)} | self.train(*settings)

    def diffusers(self) -> dict[str, object]:
        """Its batches wait on the GPU, so it does none of the loading that `train` does."""
        from diffusers import WanTransformer3DModel

        model = WanTransformer3DModel.from_pretrained(self.work / "wan/transformer").to(self.device).train()
        model.enable_gradient_checkpointing()
        if not self.small:
            model.compile_repeated_blocks()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
        with self.device:
            latents, target = torch.randn(2, 1, 16, *self.shape)
            text = torch.randn(1, 512, self.sizes.text_dim) * (torch.arange(512) < PROMPT_ROWS)[:, None]
            timestep = torch.tensor([500.0])  # One for the whole clip, which is its quickest way.
        times = []
        for _ in range(STEPS):
            began = time.perf_counter()
            for _ in range(BATCH):
                with torch.autocast(self.device.type, torch.bfloat16):
                    loss = (model(latents, timestep, text).sample.float() - target).square().mean()
                loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            loss.item()
            times.append(time.perf_counter() - began)
        step_s, peak = statistics.median(times[WARM_STEPS:]), peak_bytes(self.device) / 1e9
        figures = self.figures(step_s, 3 * BATCH * self.sizes.flops(self.shape), peak)
        with contextlib.suppress(FileNotFoundError):
            figures["ours_is_faster_by"] = round(
                step_s / json.loads((self.work / "train.json").read_text())["step_s"], 3
            )
        return figures

    def figures(self, step_s: float, flops: float, peak_gb: float) -> dict[str, object]:
        name = "cpu" if self.small else torch.cuda.get_device_name()
        figures = {"device": name, "step_s": round(step_s, 4), "flops_per_s": round(flops / step_s)}
        if peak := next((rate for part, rate in PEAK_FLOPS.items() if part in name), None):
            figures |= {"share_of_peak": round(flops / step_s / peak, 3), "aim": AIM}
        return figures | {"peak_gb": round(peak_gb, 2)}


def call(words: list[str]) -> None:
    if status := train_command(words):
        sys.exit(status)


def main() -> None:
    parts = {
        "inputs": Bench.inputs,
        "cache": lambda bench: bench.cache("train.compile=false"),
        "train": lambda bench: bench.train(f"log.profile_step={WARM_STEPS}"),
        "diffusers": Bench.diffusers,
        "advised": Bench.advised,
        "lora": lambda bench: bench.train(config="wan_1.3b_lora.toml"),
        "fp8": lambda bench: bench.train("train.fp8=true"),
        "fsdp": lambda bench: bench.train("parallel.single_rank=true"),
        "vae": Bench.cache,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--work", type=Path, required=True, help="holds the weights, the cache and the runs")
    parser.add_argument("--out", type=Path, required=True, help="gets PART.json, and the profile")
    parser.add_argument("--small", action="store_true", help="a miniature, on the CPU")
    args = parser.parse_args()
    bench = Bench(args.work, args.out, args.small)
    if args.part != "inputs" and not (bench.work / "videos").exists():
        bench.inputs()
    result = json.dumps(parts[args.part](bench))
    for folder in (args.out, bench.work):
        (folder / f"{args.part}.json").write_text(result + "\n")


if __name__ == "__main__":
    main()
