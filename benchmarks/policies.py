"""LeRobot's Diffusion Policy and ACT on Push-T beside our policies, and the time that each takes to act.

    uv run --extra pusht python benchmarks/policies.py --ours RUN --ours RUN sampling.steps=1
    uv run --extra pusht python benchmarks/policies.py --ours RUN --data ZARR --python PYTHON --minutes 40
    uv run --extra pusht python benchmarks/policies.py --cache RUN --cache RUN sampling.steps=10 --cache

`--cache` times a `wan_policy` with and without its cache, and checks that the actions are equal. With no run,
it times the sampler of a model with LIBERO's sizes but 4 blocks, random weights and no encoders.

PYTHON is an interpreter that has `lerobot[diffusion]` 0.7.1. Each peer trains on the pictures and the
pusher's position for `--minutes` of processor time, and is scored on the benchmark's scenes from `--scenes`
on. It is kept in `--out`, so that the same command does not train or score it again. Our figures are those
of each run's eval.json. `act` is the median processor time for one observation.

"diffusion" and "act" have LeRobot's sizes, and the small ones are cut down to take more steps in the time.
All start from ImageNet's ResNet-18, carry out 8 actions of 16, and have a rate and a schedule for a short
run. Diffusion predicts the clean actions, and samples them in 10 steps of DDIM.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lerobot_peer import ACTION, IMAGE, STATE, receive, send

from kinoloom.data_io import open_dataset
from kinoloom.envs import BENCHMARKS, wilson_interval
from kinoloom.models import ExpertConfig, ExpertSampler, Sampler, WanConfig, WanExpertPolicy, WanTransformer
from kinoloom.train import load_policy

DIFFUSION = {"type": "diffusion", "horizon": 16, "n_action_steps": 8, "crop_shape": [84, 84]}
DIFFUSION |= {"noise_scheduler_type": "DDIM", "num_inference_steps": 10, "prediction_type": "sample"}
ACT = {"type": "act", "chunk_size": 16, "n_action_steps": 8, "optimizer_lr_backbone": 1e-4}
SMALL_ACT = {"dim_model": 256, "dim_feedforward": 1024, "n_encoder_layers": 2, "n_decoder_layers": 2}
PEERS: dict[str, dict[str, Any]] = {
    "diffusion": DIFFUSION | {"batch_size": 32},
    "diffusion-small": DIFFUSION | {"batch_size": 16, "down_dims": [64, 128, 256], "optimizer_lr": 5e-4},
    "act": ACT | {"batch_size": 32, "optimizer_lr": 1e-4},
    "act-small": ACT | SMALL_ACT | {"batch_size": 32, "optimizer_lr": 3e-4, "use_vae": False, "dropout": 0.0},
}
TOGETHER, TIMED_CALLS = 25, 51
MALLOC = {"MALLOC_TRIM_THRESHOLD_": str(1 << 30), "MALLOC_MMAP_THRESHOLD_": str(32 << 20)}
"""As `train` sets them for itself."""

Act = Callable[[np.ndarray, np.ndarray], list[np.ndarray]]
"""From the last two pictures and states of some episodes, to their actions and the seconds taken."""


def write_data(dataset: str, path: Path) -> None:
    """Every step of every episode, with the numbers of its episode's first and last step."""
    episodes = open_dataset(dataset)
    lengths = episodes.lengths
    ends = np.cumsum(lengths)
    arrays = {
        IMAGE: np.concatenate([each.frames(episodes.cameras[0], range(len(each))) for each in episodes]),
        STATE: np.concatenate([each.state[:, :2] for each in episodes]),
        ACTION: np.concatenate([each.actions for each in episodes]),
    }
    np.savez(path, first=np.repeat(ends - lengths, lengths), last=np.repeat(ends - 1, lengths), **arrays)


def score(act: Act, seeds: range) -> dict[str, float]:
    envs = [BENCHMARKS["pusht"].make(first_seed=seeds.start) for _ in seeds[:TOGETHER]]
    best, solved = dict.fromkeys(seeds, 0.0), set()
    for start in range(0, len(seeds), TOGETHER):
        running = dict(zip(seeds[start:], envs, strict=False))
        seen = {seed: [env.reset(seed=seed)[0]] * 2 for seed, env in running.items()}
        while running:
            inputs = (
                np.array([[one[key] for one in seen[n]] for n in running]) for key in ("image", "state")
            )
            for (seed, env), chunk in zip(list(running.items()), act(*inputs)[0], strict=True):
                for step, action in enumerate(chunk):
                    reward, success, over, _ = env.advance(action)
                    best[seed] = max(best[seed], reward)
                    solved |= {seed} if success else set()
                    if success or over:
                        del running[seed]
                        break
                    if step >= len(chunk) - 2:
                        seen[seed] = [seen[seed][1], env.observe()]
    return {
        "episodes": len(seeds),
        "success_rate": len(solved) / len(seeds),
        "score": np.mean([*best.values()]),
    }


def peer(name: str, data: Path, arguments: argparse.Namespace) -> dict[str, float]:
    settings = PEERS[name] | {"bfloat16": torch.cpu._is_avx512_bf16_supported(), "seed": 0}
    settings |= {"seconds": arguments.minutes * 60} | json.loads(arguments.settings)
    folder, seeds = arguments.out / name, range(arguments.scenes, arguments.scenes + arguments.episodes)
    folder.mkdir(parents=True, exist_ok=True)
    if (folder / "training.json").exists() and json.loads((folder / "settings.json").read_text()) != settings:
        raise SystemExit(f"{folder} was trained with other settings; choose another --out")
    (folder / "settings.json").write_text(json.dumps(settings))
    if not (results := folder / f"eval-{seeds.start}-{len(seeds)}.json").exists():
        command = [arguments.python, Path(__file__).with_name("lerobot_peer.py"), folder, data]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, env=MALLOC | os.environ, **pipes) as process:

            def act(images: np.ndarray, states: np.ndarray) -> list[np.ndarray]:
                assert process.stdin and process.stdout
                send(process.stdin, images, states)
                if not (answer := receive(process.stdout)):
                    raise SystemExit(f"{name} failed")
                return answer

            blank = np.zeros((1, 2, 96, 96, 3), np.uint8), np.zeros((1, 2, 2), np.float32)
            act_s = statistics.median(float(act(*blank)[1]) for _ in range(TIMED_CALLS))
            results.write_text(json.dumps(score(act, seeds) | {"act_s": act_s}))
    return json.loads((folder / "training.json").read_text()) | json.loads(results.read_text())


def timed(*calls: Callable[[], Any], count: int = TIMED_CALLS) -> list[float]:
    """The median processor time of each. They take turns, and must give the same actions."""
    seconds = []
    for _ in range(count):
        marks, actions = [time.process_time()], []
        for call in calls:
            actions.append(call())
            marks.append(time.process_time())
        if not all(np.array_equal(actions[0], each) for each in actions):
            raise SystemExit("the actions differ")
        seconds.append(np.diff(marks))
    return list(np.median(seconds, axis=0))


def acting(path: str, *overrides: str, together: int = 1) -> Callable[[], Any]:
    """A call of `act` in a new episode, or of one batch for several, as in a rollout."""
    policy, random = load_policy(path, overrides, device="cpu"), np.random.default_rng(0)
    about = policy.metadata
    shape = (*about["image_size"], 3)
    observation = {camera: random.integers(256, size=shape, dtype=np.uint8) for camera in about["cameras"]}
    observation |= {"state": np.zeros(about["state_dim"], np.float32), "prompt": "push"}
    policy.act(observation, episode=(episode := policy.new_episode()))
    if together > 1:
        return partial(policy.act_in, [episode] * together, range(together))
    return lambda: policy.act(observation, episode=policy.new_episode())


def libero_sized() -> list[float]:
    """The sampler's times with and without the cache, for 4 of `wan_policy_libero.toml`'s 30 blocks."""
    with torch.device("meta"):
        video = WanTransformer(WanConfig.preset("wan2.2-ti2v-5b", num_layers=4))
        model = WanExpertPolicy(video, ExpertConfig(1024, 4096, 32, 7, 8), (7, 14))
    for layer in (*video.blocks.modules(), *model.expert.blocks.modules()):
        if isinstance(layer, torch.nn.Linear):
            layer.bfloat16()
    torch.manual_seed(0)
    for weight in model.to_empty(device="cpu").requires_grad_(False).parameters():
        weight.copy_(0.02 * torch.randn(weight.shape[-1]))
    text = torch.cat([torch.randn(1, 20, 4096), torch.zeros(1, 492, 4096)], dim=1)
    given = model, Sampler(10, 5, "euler"), torch.randn(1, 48, 1, 14, 28), text, text
    inputs = torch.randn(1, 32, 7), torch.randn(1, 1, 8), torch.zeros(1).long(), torch.ones(1, 7).bool()
    calls = (partial(ExpertSampler(*given, cached=each).act, *inputs, shift=5) for each in (True, False))
    with torch.autocast("cpu", torch.bfloat16):
        return timed(*calls, count=3)


def cache_table(runs: list[list[str]]) -> None:
    def row(name: str, cached: float, plain: float) -> None:
        print(
            f"| {name} | {cached * 1e3:,.1f} ms | {plain * 1e3:,.1f} ms | {plain / cached:.2f} |", flush=True
        )

    print("| Policy | With the cache | Without | Ratio |\n|---|---|---|---|")
    for words, together in itertools.product(filter(None, runs), (1, TOGETHER)):
        calls = (acting(*words, f"sampling.cache={each}", together=together) for each in ("true", "false"))
        row(f"{' '.join(words)}, {together} at once", *timed(*calls))
    if [] in runs:
        row("LIBERO's sizes with 4 blocks", *libero_sized())


def ours(path: str, *overrides: str) -> dict[str, float]:
    (act_s,) = timed(acting(path, *overrides))
    evaluated = Path(path) / "eval.json"
    figures = json.loads(evaluated.read_text()) if evaluated.exists() and not overrides else {}
    return figures | {"steps": figures.get("step"), "act_s": act_s}


def show(name: str, row: dict[str, Any]) -> None:
    parts = [f"act {row['act_s'] * 1e3:.1f} ms"]
    if row.get("steps"):
        parts.append(
            f"{row['steps']:,} steps" + (f" in {row['training_s']:.0f} s" if "training_s" in row else "")
        )
    if "parameters" in row:
        parts.append(f"{row['parameters'] / 1e6:.1f} M parameters")
    if (count := row.get("episodes")) and (rate := row.get("success_rate")) is not None:
        low, high = wilson_interval(round(rate * count), round(count))
        parts.append(f"success {rate:.1%} of {count:.0f} ({low:.1%} to {high:.1%})")
    if "score" in row:
        parts.append(f"score {row['score']:.3f}")
    print(f"{name}: {', '.join(parts)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--ours",
        nargs="+",
        action="append",
        default=[],
        help="a run or an export, and any KEY=VALUE settings",
    )
    parser.add_argument("--cache", nargs="*", action="append", help="as --ours, for the table of the cache")
    parser.add_argument("--python", help="LeRobot's interpreter")
    parser.add_argument("--data", help="Push-T's zarr")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=["diffusion-small", "act-small"])
    parser.add_argument(
        "--settings", default="{}", help='more of the peers\' settings, as {"optimizer_lr": 1e-3}'
    )
    parser.add_argument("--minutes", type=float, default=40, help="of processor time, for training each peer")
    parser.add_argument("--episodes", type=int, default=BENCHMARKS["pusht"].episodes)
    parser.add_argument("--scenes", type=int, default=1_000_000, help="the first seed, as rollout.seed")
    parser.add_argument("--out", type=Path, default=Path("runs/peers"))
    arguments = parser.parse_args()
    if bool(arguments.python) != bool(arguments.data):
        parser.error("the peers need both --python and --data")
    for words in arguments.ours:
        show(" ".join(words), ours(*words))
    if arguments.cache:
        cache_table(arguments.cache)
    if arguments.python:
        with tempfile.TemporaryDirectory() as scratch:
            write_data(arguments.data, data := Path(scratch) / "pusht.npz")
            for name in arguments.peers:
                show(f"LeRobot's {name}", peer(name, data, arguments))
