"""`WanTransformer` and `Sampler` beside diffusers' model and pipeline, with equal weights at 1.3B width.

uv run python benchmarks/wan.py train [--compile] [--checkpoint]   # a step with a timestep for each frame
uv run python benchmarks/wan.py sample                             # text to video with guidance

On the CPU the defaults are 2 blocks, 17 frames of 256x256 and float32, and the time is the processor time of
one thread, which other work on the machine disturbs least. With --device cuda they are all 30 blocks,
49 frames of 480x832 and bfloat16; train with --checkpoint there.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from diffusers import UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel
from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from turns import median_seconds

from kinoloom.models import Sampler, WanConfig, WanTransformer
from kinoloom.models.wan.layouts import diffusers_name

FULL_DEPTH = 30
H100_BF16_FLOPS = 989e12
NAMES = ("kinoloom", "diffusers")


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.device, self.dtype = args, torch.device(args.device), getattr(torch, args.precision)
        self.config = WanConfig.preset("wan2.1-t2v-1.3b", num_layers=args.blocks)
        self.shape = (1 + (args.frames - 1) // 4, args.size[0] // 8, args.size[1] // 8)
        torch.manual_seed(0)
        with self.device:
            self.ours = WanTransformer(self.config)
            nn.init.normal_(self.ours.head.head.weight, std=0.02)
            self.theirs = WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=args.blocks)
            self.latents, self.target = torch.randn(2, 1, 16, *self.shape)
            self.text, self.no_text = torch.randn(2, 1, 512, 4096)
        self.text[:, args.prompt_tokens :] = self.no_text[:, 1:] = 0
        self.theirs.load_state_dict({diffusers_name(k): v for k, v in self.ours.state_dict().items()})

    def compile(self) -> None:
        for block in (*self.ours.blocks, *self.theirs.blocks) if self.args.compile else ():
            block.compile()

    def seconds(self, contenders: list[Callable[[], object]]) -> list[float]:
        def finished(contender: Callable[[], object]) -> None:
            contender()
            if self.device.type == "cuda":
                torch.cuda.synchronize()

        clock = time.process_time if self.device.type == "cpu" else time.perf_counter
        return median_seconds([partial(finished, each) for each in contenders], self.args.rounds, clock)

    def race(self, ours: Callable[[], object], theirs: Callable[[], object], flops: int) -> None:
        """The layers around the blocks are timed alone too, since few blocks overstate their share."""
        left = torch.randn(self.config.tokens(self.shape), 1536, dtype=self.dtype, device=self.device)
        right, out = left.new_ones(1536, 8960), left.new_zeros(len(left), 8960)
        *whole, our_ends, their_ends, products = self.seconds(
            [
                ours,
                theirs,
                partial(without_blocks, self.ours, ours),
                partial(without_blocks, self.theirs, theirs),
                lambda: [torch.mm(left, right, out=out) for _ in range(2)],
            ]
        )
        rate = 2 * 2 * left.numel() * 8960 / products
        print(f"matrix products alone: {rate / 1e9:,.0f} GFLOP/s")
        for name, seconds in zip(NAMES, whole, strict=True):
            own = flops / seconds
            peak = f", {own / H100_BF16_FLOPS:.0%} of an H100's peak" if self.device.type == "cuda" else ""
            print(
                f"{name:10} {seconds:6.2f} s, {own / 1e9:,.0f} model GFLOP/s, {own / rate:.0%} of that{peak}"
            )
        deep = [
            ends + (seconds - ends) * FULL_DEPTH / self.args.blocks
            for seconds, ends in zip(whole, (our_ends, their_ends), strict=True)
        ]
        print(f"{whole[1] / whole[0]:.2f}x as fast; scaled to {FULL_DEPTH} blocks, {deep[1] / deep[0]:.2f}x")


def without_blocks(model: nn.Module, work: Callable[[], object]) -> None:
    blocks, model.blocks = model.blocks, nn.ModuleList()
    work()
    model.blocks = blocks


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """The most that `work` holds at once, from PyTorch's allocator."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


def train(bench: Bench) -> None:
    bench.compile()
    for model in (bench.ours, bench.theirs) if bench.args.checkpoint else ():
        model.blocks = nn.ModuleList(checkpoint_wrapper(block) for block in model.blocks)
    timesteps = 1000 * torch.rand(1, bench.shape[0], device=bench.device)
    per_token = timesteps.repeat_interleave(bench.config.tokens((1, *bench.shape[1:])), dim=1)

    def stepper(model: nn.Module, predict: Callable[[], Tensor]) -> Callable[[], float]:
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)

        def step() -> float:
            with torch.autocast(bench.device.type, torch.bfloat16, enabled=bench.dtype == torch.bfloat16):
                loss = F.mse_loss(predict().float(), bench.target)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.item()

        return step

    steps = (
        stepper(bench.ours, lambda: bench.ours(bench.latents, timesteps, bench.text)),
        stepper(bench.theirs, lambda: bench.theirs(bench.latents, per_token, bench.text).sample),
    )
    for name, step in zip(NAMES, steps, strict=True):
        print(f"{name:10} first loss {step():.6f}")
        if bench.args.memory:
            print(f"{name:10} peak {peak_bytes(step, bench.device) / 1e9:.2f} GB above weights and optimizer")
    if bench.args.rounds:
        bench.race(*steps, 3 * bench.config.flops(bench.shape))


def sample(bench: Bench) -> None:
    args = bench.args
    for model in (bench.ours, bench.theirs):
        nn.Module.to(model, bench.dtype).eval()
    bench.compile()
    scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3)
    pipeline = WanPipeline(None, None, None, scheduler, bench.theirs, expand_timesteps=args.per_frame)
    pipeline.set_progress_bar_config(disable=True)
    sampler = Sampler(args.steps, shift=3, text_guidance=4, schedule="diffusers")

    def ours() -> Tensor:
        return sampler.sample(bench.ours, bench.latents, None, bench.text, bench.no_text)

    def theirs() -> Tensor:
        return pipeline(
            prompt_embeds=bench.text,
            negative_prompt_embeds=bench.no_text,
            latents=bench.latents,
            num_frames=args.frames,
            height=args.size[0],
            width=args.size[1],
            num_inference_steps=args.steps,
            guidance_scale=5,
            output_type="latent",
        ).frames

    print(f"the latents differ by at most {(ours() - theirs()).abs().max():.1e}")
    bench.race(ours, theirs, 2 * args.steps * bench.config.flops(bench.shape))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=("train", "sample"))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", choices=("float32", "bfloat16"))
    parser.add_argument("--blocks", type=int, default=2)
    parser.add_argument("--frames", type=int, default=17)
    parser.add_argument("--size", type=int, nargs=2, default=(256, 256), metavar=("HEIGHT", "WIDTH"))
    parser.add_argument("--prompt-tokens", type=int, default=24)
    parser.add_argument("--steps", type=int, default=2, help="of the sampler")
    parser.add_argument(
        "--per-frame", action="store_true", help="sample with a timestep for each frame, as TI2V-5B does"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compile", action="store_true", help="each block of both models")
    parser.add_argument("--checkpoint", action="store_true", help="recompute every block of both models")
    parser.add_argument("--memory", action="store_true", help="measure the peak of one more step")
    parser.set_defaults(precision="float32")
    if parser.parse_args().device != "cpu":
        parser.set_defaults(precision="bfloat16", blocks=FULL_DEPTH, frames=49, size=(480, 832), steps=10)
    args = parser.parse_args()
    torch.set_num_threads(1)
    bench = Bench(args)
    print(
        f"{args.blocks} blocks, {bench.config.tokens(bench.shape):,} tokens, {args.precision}, {args.device}"
    )
    {"train": train, "sample": sample}[args.task](bench)


if __name__ == "__main__":
    main()
