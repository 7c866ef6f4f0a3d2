"""The peak memory of one rank, from following a step through the blocks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import torch

from ..config import Config
from ..distributed.parallel import recomputed
from ..distributed.precision import compute_dtype
from ..loop.train_step import peak_bytes
from ..recipes.footprint import Footprint, Part
from .cluster import Cluster

Memory = dict[str, float]
"""Bytes, by what holds them."""

_CPU_RUNTIME = 0.15e9
"""What a rank loads beyond the libraries that planning has loaded too."""
_CPU_SLACK = 0.1
"""Freed memory that the process keeps."""
_GPU_RUNTIME = 2e9
"""An allowance for CUDA's context, NCCL's buffers and the kernels' workspaces."""
_GPU_SLACK = 0.05
"""An allowance for the gaps in PyTorch's allocator."""


@cache
def _idle_process() -> float:
    """The memory of an idle rank. It is measured, as builds of PyTorch differ by hundreds of megabytes."""
    return peak_bytes(torch.device("cpu")) + _CPU_RUNTIME


@dataclass(frozen=True)
class Plan:
    """A run on a cluster. The config must name its precision, since the GPUs may be elsewhere."""

    config: Config
    cluster: Cluster
    footprint: Footprint

    @property
    def micro_batch_size(self) -> int:
        train, dp_size = self.config.train, max(self.cluster.ranks // self.config.parallel.context, 1)
        return math.ceil(train.batch_size / dp_size / train.accumulation)

    @property
    def sharded(self) -> bool:
        parallel = self.config.parallel
        return (self.cluster.ranks > 1 or parallel.single_rank) and parallel.strategy == "fsdp"

    @property
    def shards(self) -> int:
        return self.cluster.ranks // self.config.parallel.replicas(self.cluster.nodes) if self.sharded else 1

    @property
    def dtype(self) -> torch.dtype:
        return compute_dtype(self.config, torch.device("cpu"))

    @property
    def parts(self) -> list[Part]:
        return [self.footprint.rest, *self.footprint.blocks]

    def peak(self) -> tuple[str, Memory]:
        """When the rank holds the most, and what."""
        when, held = max(self._phases(), key=lambda phase: sum(phase[1].values()))
        fixed, slack = (_GPU_RUNTIME, _GPU_SLACK) if self.cluster.gpus else (_idle_process(), _CPU_SLACK)
        runtime = fixed + slack * sum(held.values())
        return when, {name: size for name, size in held.items() if size} | {"runtime": runtime}

    @property
    def total(self) -> float:
        return sum(self.peak()[1].values())

    @property
    def least_to_evaluate(self) -> float:
        """Fewer bytes than any use of the model takes: its weights, and one sample within one block."""
        weights = self.dtype.itemsize * sum(part.trained + part.frozen for part in self.parts) / self.shards
        return weights + max(part.kept for part in self.parts) / 3

    @property
    def fits(self) -> bool:
        return self.total <= self.cluster.memory

    def _phases(self) -> Iterator[tuple[str, Memory]]:
        config, footprint = self.config, self.footprint
        trained = 4 * sum(part.trained for part in self.parts) / self.shards
        model = {
            "weights": trained + sum(part.frozen_bytes for part in self.parts) / self.shards,
            "average": trained * (config.ema.decay > 0),
            "encoders": footprint.encoders,
        }
        moments: float = 2 if config.optim.kind != "sgd" else 1 if config.optim.momentum else 0
        if config.optim.kind == "muon":  # It keeps one, for nearly all that the blocks hold.
            in_blocks = sum(block.trained for block in footprint.blocks)
            moments -= in_blocks / max(sum(part.trained for part in self.parts), 1)
        training = model | {"optimizer": moments * trained}
        if buckets := self.cluster.ranks > 1 and not self.sharded:
            training["gradient buckets"] = trained  # DDP moves each gradient there, but not between passes.
        if (
            not self.cluster.gpus
            and config.checkpoint.asynchronous
            and 0 < config.checkpoint.every < config.train.steps
        ):
            training["checkpoint"] = (1 + moments) * trained + model["average"]
        # From a step's second micro-batch on, all gradients are there throughout.
        earlier = trained * (config.train.accumulation > 1)
        yield "filling the cache", {"encoders": footprint.caching}
        yield "encoding", training | {"gradients": earlier, "activations": footprint.encoding}
        for when, gradients, activations, copies in self._micro_batch():
            held = {
                "gradients": earlier if buckets else max(earlier, gradients),
                "activations": activations,
                "copies of weights": copies,
            }
            yield when, training | held
        last = {
            "encoders": footprint.encoders + footprint.decoder,
            "activations": self.micro_batch_size * footprint.evaluating,
        }
        yield "sampling videos", (model if config.eval.videos_every == 0 else training) | last

    def _micro_batch(self) -> Iterator[tuple[str, float, float, float]]:
        """The bytes of gradients, activations and copied weights, at each block that could be the peak."""
        rest, blocks = self.footprint.rest, self.footprint.blocks
        samples, again = self.micro_batch_size, recomputed(len(blocks), self.config)
        kept = [
            block.kept_if_recomputed + block.attention * self.config.train.keep_attention
            if redo
            else block.kept
            for block, redo in zip(blocks, again, strict=True)
        ]
        # Without FSDP, autocast copies each weight for the forward pass, and a block that keeps its
        # activations keeps those too.
        cast = 2 * (self.dtype == torch.bfloat16 and not self.sharded)
        whole = 4 * rest.trained + rest.frozen_bytes if self.sharded else 0
        copies: float = whole + cast * sum(block.trained for block in blocks)
        yield "the forward pass", 0, samples * (rest.kept + sum(kept)), copies
        gradients = 0.0
        for number, block in reversed(list(enumerate(blocks))):
            activations = rest.kept + sum(kept[:number]) + block.kept + block.working
            waiting = sum(
                each.trained for each, redo in zip(blocks[:number], again, strict=False) if not redo
            )
            copies = whole + cast * (waiting + block.trained) + self._gathered(block)
            yield "the backward pass", gradients, samples * activations, copies
            gradients += 4 * block.trained / self.shards
            yield "the backward pass", gradients, samples * (activations - block.kept), copies
        ends = whole + 2 * 4 * rest.trained * self.sharded
        yield "the backward pass", gradients + 4 * rest.trained / self.shards, samples * rest.kept, ends

    def _gathered(self, block: Part) -> float:
        """FSDP holds a block, the next one on its way, and whole gradients until they are reduced."""
        size = self.dtype.itemsize
        return self.sharded * (2 * size * (block.trained + block.frozen) + (size + 4) * block.trained)
