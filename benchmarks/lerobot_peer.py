"""The part of `policies.py` that runs in LeRobot's environment: it trains a policy, and then acts with it.

The model, its processors and its optimizer are LeRobot's. The loop is as cheap as we can make it, with the
data in memory. Requests and answers are arrays in NumPy's format, on the standard input and output.
"""

import io
import json
import math
import sys
import time
from pathlib import Path
from typing import IO, Any

import numpy as np

IMAGE, STATE, ACTION = "observation.image", "observation.state", "action"
WARMUP = 0.05
"""The rate rises over this share of the time, and then falls along a cosine, to 0 when the time is up."""
IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


def send(stream: IO[bytes], *arrays: np.ndarray) -> None:
    buffer = io.BytesIO()
    np.savez(buffer, *arrays)
    stream.write(buffer.tell().to_bytes(8) + buffer.getvalue())
    stream.flush()


def receive(stream: IO[bytes]) -> list[np.ndarray]:
    """The arrays of the next message, or none once the other side has ended."""
    size = int.from_bytes(stream.read(8))
    return list(np.load(io.BytesIO(stream.read(size))).values()) if size else []


class Peer:
    def __init__(self, settings: dict[str, Any], data: dict[str, np.ndarray]) -> None:
        import torch
        from huggingface_hub import hf_hub_download
        from lerobot.configs.types import FeatureType, PolicyFeature
        from lerobot.policies import get_policy_class, make_policy_config, make_pre_post_processors
        from safetensors.torch import load_file

        settings = dict(settings)
        kind, self.batch_size, self.bfloat16 = map(settings.pop, ("type", "batch_size", "bfloat16"))
        self.data = {name: torch.from_numpy(each) for name, each in data.items()}
        self.config = make_policy_config(
            kind,
            device="cpu",
            pretrained_backbone_weights=None,
            input_features={
                IMAGE: PolicyFeature(FeatureType.VISUAL, (3, *data[IMAGE].shape[1:3])),
                STATE: PolicyFeature(FeatureType.STATE, (2,)),
            },
            output_features={ACTION: PolicyFeature(FeatureType.ACTION, (2,))},
            **settings,
        )
        stats = {IMAGE: {name: torch.tensor(each)[:, None, None] for name, each in IMAGENET.items()}}
        for key in (STATE, ACTION):
            rows = self.data[key]
            stats[key] = {"mean": rows.mean(0), "std": rows.std(0), "min": rows.amin(0), "max": rows.amax(0)}
        self.before, self.after = make_pre_post_processors(self.config, dataset_stats=stats)
        self.policy = get_policy_class(kind)(self.config)

        # LeRobot's default, torchvision's IMAGENET1K_V1, from the copy on the Hub.
        resnet = load_file(hf_hub_download("timm/resnet18.tv_in1k", "model.safetensors"))
        numbered = {"conv1": "0", "bn1": "1", "layer1": "4", "layer2": "5", "layer3": "6", "layer4": "7"}
        resnet |= {f"{numbered.get(k.split('.')[0])}.{k.partition('.')[2]}": v for k, v in resnet.items()}
        (backbone,) = (each for name, each in self.policy.named_modules() if name.endswith(".backbone"))
        backbone.load_state_dict({name: resnet[name] for name in backbone.state_dict()})
        backbone.to(memory_format=torch.channels_last)

    def inputs(self, images: Any, states: Any) -> dict[str, Any]:
        """From pictures [B, N, H, W, 3] uint8 and states [B, N, 2], whose last are the present."""
        steps = self.config.observation_delta_indices
        taken = slice(-len(steps), None) if steps else -1
        return {IMAGE: images[:, taken].movedim(-1, -3) / 255, STATE: states[:, taken]}

    def train(self, seconds: float) -> dict[str, float]:
        import torch

        config, data, preset = self.config, self.data, self.config.get_optimizer_preset()
        optimizer = preset.build(self.policy.get_optim_params())
        for group in optimizer.param_groups:
            group |= {"peak_lr": group["lr"], "fused": True}
        first, last, steps = data["first"], data["last"], torch.arange(len(data["first"]))
        usable = steps[steps <= last - getattr(config, "drop_n_last_frames", 0)]
        past, future = (torch.tensor(each) for each in ([-1, 0], config.action_delta_indices))
        order, losses, began = usable[:0], [], time.process_time()
        self.policy.train()
        while (done := (time.process_time() - began) / seconds) < 1:
            if len(order) < self.batch_size:
                order = usable[torch.randperm(len(usable))]
            now, order = order[: self.batch_size, None], order[self.batch_size :]
            seen, ahead = ((now + offsets).clamp(first[now], last[now]) for offsets in (past, future))
            targets = {ACTION: data[ACTION][ahead], "action_is_pad": ahead != now + future}
            batch = self.before(self.inputs(data[IMAGE][seen], data[STATE][seen]) | targets)
            with torch.autocast("cpu", torch.bfloat16, enabled=self.bfloat16):
                loss, _ = self.policy(batch)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self.policy.parameters(), preset.grad_clip_norm, foreach=True)
            for group in optimizer.param_groups:
                group["lr"] = group["peak_lr"] * min(done / WARMUP, (1 + math.cos(math.pi * done)) / 2)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            if len(losses) % 500 == 0:
                print(f"  {done:.0%}: step {len(losses)}, loss {np.mean(losses[-500:]):.4f}", file=sys.stderr)
        return {
            "parameters": sum(each.numel() for each in self.policy.parameters()),
            "steps": len(losses),
            "training_s": time.process_time() - began,
            "loss": float(np.mean(losses[-100:])),
        }

    def act(self, images: np.ndarray, states: np.ndarray) -> np.ndarray:
        """The actions to carry out, [B, N, 2]. It computes in float32, as LeRobot does."""
        import torch

        batch = self.before(self.inputs(torch.from_numpy(images), torch.from_numpy(states)))
        chunks = self.policy.predict_action_chunk({key: batch[key] for key in (IMAGE, STATE)})
        return self.after(chunks[:, : self.config.n_action_steps]).numpy()


def main(folder: Path, data: Path) -> None:
    """Train as `folder/settings.json` says, unless that was done. Then answer each request with actions."""
    answers, sys.stdout = sys.stdout.buffer, sys.stderr
    import torch
    from safetensors.torch import load_file, save_file

    settings = json.loads((folder / "settings.json").read_text())
    seconds, seed, weights = settings.pop("seconds"), settings.pop("seed"), folder / "weights.safetensors"
    torch.manual_seed(seed)
    peer = Peer(settings, dict(np.load(data)))
    if not (folder / "training.json").exists():
        record = peer.train(seconds)
        save_file({name: each.contiguous() for name, each in peer.policy.state_dict().items()}, weights)
        (folder / "training.json").write_text(json.dumps(record))
    peer.policy.load_state_dict(load_file(weights))
    peer.policy.eval()
    torch.manual_seed(seed)
    while request := receive(sys.stdin.buffer):
        began = time.process_time()
        actions = peer.act(*request)
        send(answers, actions, np.array(time.process_time() - began))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
