"""What the trainer asks of a recipe: a model, a loss on a batch, and an evaluation."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from kinoloom.runtime.errors import UsageError

from ..assets import Assets
from .footprint import Footprint

__all__ = [
    "Assets",
    "Batch",
    "Comparison",
    "Evaluation",
    "Figure",
    "ParameterGroup",
    "Prompt",
    "Recipe",
    "Spread",
    "Work",
]

Batch = dict[str, Any]
"""A training batch may hold `skipped`: for each sample "", or the bad episode that it replaces, and why."""

T = TypeVar("T")
Item = TypeVar("Item")


class SampleStream(Protocol):
    """The training samples by their position, as in a PyTorch `Dataset`. It may have `__getitems__` too.

    If it has `batch(positions)`, that gives each batch whole, as `default_collate` would make it.
    """

    def __getitem__(self, position: int, /) -> Batch: ...


class ExportedCheckpoint(Protocol):
    """What an export may say of the checkpoint that it is made from."""

    @property
    def step(self) -> int: ...

    @property
    def position(self) -> int:
        """How many samples of the stream were used."""

    def config(self) -> Any:
        """The `Config` that it was trained with."""


class Spread(Protocol):
    """Shares the work of an evaluation among the ranks."""

    def __call__(
        self, count: int, load: Callable[[int], Batch], compute: Callable[[Batch], Sequence[T]]
    ) -> list[T]:
        """Load items 0 to `count` - 1, batch them, and return what `compute` gives for each, in order.

        The work is shared among the ranks. `compute` must call the model equally often for any batch.
        """

    def apart(self, items: Sequence[Item], compute: Callable[[Sequence[Item]], Sequence[T]]) -> list[T]:
        """What `compute` gives for each item, where it may call any part of the model, any number of times.

        Each rank takes some of the items, and holds the whole model meanwhile. It works alone.
        """


@dataclass(frozen=True)
class Comparison:
    """A sampled video and the true one where there is one, each [N, H, W, 3] uint8."""

    title: str
    note: str
    sampled: NDArray[np.uint8]
    true: NDArray[np.uint8] | None
    fps: float
    labels: tuple[str, str] = ("sampled", "true")
    key: str = ""
    """Identifies the clip at another step or in another run. By default its position and title do."""
    name: str = ""
    """The stem of its file; by default `held-out-` and its position."""


@dataclass(frozen=True)
class Figure:
    """A number of an evaluation, and a sentence that says what it is."""

    value: float
    meaning: str


@dataclass(frozen=True)
class Evaluation:
    """What `eval.json` and the report show of a model."""

    figures: dict[str, Figure] = field(default_factory=dict)
    comparisons: list[Comparison] = field(default_factory=list)
    caption: str = "Each video shows the sample on the left and the true held-out clip on the right."
    tables: dict[str, list[dict[str, str | float | bool | None]]] = field(default_factory=dict)
    """Rows of results by the table's name, such as each task's."""
    counts: dict[str, int] = field(default_factory=dict)
    """What the figures rest on, for the run's record, besides the figures that are whole numbers."""


@dataclass(frozen=True)
class Work:
    """What training on a batch takes."""

    tokens: int
    flops: float
    """The FLOPs of the forward and backward pass, without recomputation."""


@dataclass(frozen=True)
class ParameterGroup:
    """Parameters with an optimizer or a learning rate of their own."""

    parameters: Sequence[Tensor]
    kind: Literal["adamw", "adam", "sgd", "muon"] | None = None
    """The group's optimizer; by default that of the other parameters. Muon leaves vectors to that one."""
    lr_scale: float = 1.0
    """The group's learning rate, as a multiple of the schedule's."""


@dataclass(frozen=True)
class Prompt:
    """What a video is made from. Pictures are [H, W, 3] uint8, of any size."""

    instructions: Sequence[str]
    """An instruction for each window of the video."""
    seed: int = 0
    image: NDArray[np.uint8] | None = None
    goals: Sequence[NDArray[np.uint8]] = ()
    """The last frame of each window."""
    actions: NDArray[np.float32] | None = None
    """[steps, D] in the units of `robot`, a member of the run's mixture."""
    robot: str | None = None


class Recipe(ABC):
    """A model, its loss and its evaluation. The methods are called in the order in which they stand here."""

    takes_prompts = False
    """Whether `progress_videos` covers `eval.prompts`."""
    takes_network = False
    """Whether `evaluate` compares videos in the features of `eval.network`."""
    prompt_parts: Sequence[str] | None = None
    """Which of "image", "goal" and "actions" `sample` needs. With None, it gets those that a table has."""
    exported: ExportedCheckpoint | None = None
    """The checkpoint whose weights `train export` gives to `export`."""

    def footprint(self) -> Footprint:
        """For `train plan`, which calls nothing else. It opens no data and allocates no weights."""
        raise UsageError("this recipe cannot say what it needs; try a few steps, and read peak_memory_gb")

    def start_from_lora(self, path: Path) -> Sequence[str]:
        """For a model with no checkpoint, take in the file of `train.from`. Returns lines for the user."""
        raise UsageError(
            f"train.from = {path} is a file, and this recipe takes no LoRA; give a run folder, a "
            "checkpoint's folder or a policy's export"
        )

    @abstractmethod
    def open_data(self, part: slice) -> None:
        """Open the data, and check that `part` of its episodes can be read. Other ranks check the rest."""

    def check_data(self, assets: Assets, *, resuming: bool) -> None:  # noqa: B027 - optional
        """Refuse data that does not fit the assets of the checkpoint being resumed or evaluated."""

    def start_from(self, earlier: Assets) -> None:
        """In place of `check_data`, for a new run with `train.from`, with the assets of that model."""
        self.check_data(earlier, resuming=False)

    def held_out_episodes(self) -> list[dict[str, Any]] | None:
        """For the run's `held_out.json`: the `source`, `episode` and `name` of each, if it holds some out."""
        return None

    def describe_held_out(self, evaluation: Evaluation) -> None:  # noqa: B027 - optional
        """Add to an evaluation how many held-out episodes it rests on, and which it had to leave out."""

    def other_data(self) -> str:
        """After `check_data`, a folder's name for the data if that is not the run's own, or else nothing."""
        return ""

    def prepare(self) -> Assets:
        """Fit what must be fitted before training. Called once for a new run, on one rank."""
        return {}

    def prepare_from(self, earlier: Assets) -> Assets:
        """In place of `prepare`, for a run with `train.from`, after `start_from` with that model's assets.

        Keep those that the weights depend on, and make anew those that describe the data.
        """
        return earlier

    def untrained_assets(self) -> Assets:
        """What `build_model` needs for `train sample` before any training, with no data open."""
        raise UsageError("this recipe takes its sizes from the data; train it first")

    def cache_folder(self, *, asked: bool = False) -> Path | None:
        """Where `fill_cache` will write, if it will. All ranks must see the same folder."""
        return None

    def fill_cache(
        self, assets: Assets, device: torch.device, part: slice, positions: range, *, asked: bool = False
    ) -> None:
        """Encode what is missing of this rank's `part` of the held-out samples and of those at `positions`.

        `asked` means by `train cache`, and so whatever the settings say.
        """
        if asked:
            raise UsageError("this recipe keeps no cache; train it as it is")

    def load_assets(self, assets: Assets, device: torch.device) -> None:  # noqa: B027 - optional
        """Take from the assets what the other methods need. It may be called with no data open."""

    @abstractmethod
    def build_model(self, assets: Assets, device: torch.device) -> nn.Module:
        """A model on the CPU, or with any of its tensors on the meta device, for `initial_weights` to fill.

        Frozen encoders stay outside it, and go to `device`. Parameters that require no gradient may have
        any dtype, and are neither optimized, averaged nor checkpointed.
        """

    def split_context(self, model: nn.Module, group: ProcessGroup | None) -> None:
        """Make the model share the work on each sample among `group`, or with None, stop doing so.

        The ranks of the group get the same batches. Their losses, and the average of their gradients, must
        be those of one process.
        """
        raise UsageError("this recipe cannot split a sample among ranks; set parallel.context = 1")

    def blocks(self, model: nn.Module) -> Iterable[nn.Module]:
        """The repeated parts of the model, which are sharded, recomputed and compiled one by one."""
        return ()

    def initial_weights(self, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
        """Whole tensors by state-dict name, one at a time and alike on every rank. They are cast to fit.

        It is called on every rank if the model was built with tensors on the meta device, and with a
        checkpoint only if some of those are frozen. `model` is sharded by then: take only shapes from it.
        """
        return iter(())

    def parameter_groups(self, model: nn.Module) -> Iterable[ParameterGroup]:
        """The parameters that are not to be optimized as `[optim]` says. `model` is sharded by then."""
        return ()

    def check_evaluation(self) -> None:  # noqa: B027 - optional
        """Refuse now what would fail only in `evaluate`. Called on one rank, before a run's first step."""

    def load_encoders(self) -> None:  # noqa: B027 - optional
        """Load now what the first step, or a robot's first request, would otherwise wait for."""

    @abstractmethod
    def samples(self) -> SampleStream:
        """The training samples, by position in an endless stream."""

    @abstractmethod
    def loss(self, model: nn.Module, batch: Batch, generators: Sequence[torch.Generator]) -> Tensor:
        """The loss of each sample, [B]. All that is random comes from that sample's generator."""

    def measures(self) -> Mapping[str, Tensor]:
        """More figures for the log, [B] each, about the last call of `loss`. Always the same names."""
        return {}

    def work(self, batch: Batch) -> Work | None:
        """The tokens and FLOPs of a batch, for the log. Called after `loss`, with the same batch."""
        return None

    def check_skipped(self, causes: Mapping[str, int]) -> None:  # noqa: B027 - optional
        """Raise to stop the run. Called on every rank after a step that skipped, with the run's totals."""

    @abstractmethod
    def held_out_loss(self, model: nn.Module, spread: Spread) -> float | None:
        """The same measurement at every call, or None where nothing is held out."""

    def progress_videos(self, model: nn.Module, spread: Spread) -> list[Comparison]:
        """Videos to watch the run by: at every call, of the same few clips and from the same noise."""
        return []

    @abstractmethod
    def evaluate(self, model: nn.Module, spread: Spread) -> Evaluation:
        """The figures and videos of a trained model, from held-out data."""

    def sample(self, model: nn.Module, prompt: Prompt) -> tuple[NDArray[np.uint8], float]:
        """A video for a prompt, [N, H, W, 3], and its frame rate. It needs no open data."""
        raise NotImplementedError

    def check_prompt(self, prompt: Prompt) -> None:  # noqa: B027 - optional
        """Refuse a row of a table before any is sampled. Called after `load_assets`, with no model."""

    def batching_of(self, prompt: Prompt) -> tuple[Hashable, int]:
        """What the prompts in a batch of `sample_batches` have in common, and how many it may hold."""
        return None, 1

    def sample_batches(
        self, model: nn.Module, batches: Iterable[Sequence[Prompt]]
    ) -> Iterator[tuple[NDArray[np.uint8], float]]:
        """As `sample`, for each prompt of each batch in turn. No video may depend on another prompt."""
        return (self.sample(model, prompt) for batch in batches for prompt in batch)

    def export(
        self,
        assets: Assets,
        weights: Iterable[tuple[str, Tensor]],
        out: Path,
        layout: str | None,
        dtype: torch.dtype,
    ) -> None:
        """Write a checkpoint's `weights`, which are read one at a time, to `out`. Needs no other method.

        With no `layout`, it takes its usual one.
        """
        raise UsageError("this run's recipe has no export; use its checkpoints through `train`")


def generators_for(*key: object, positions: Iterable[int]) -> list[torch.Generator]:
    """A CPU generator for each position, whose numbers depend on the key and the position alone."""
    digests = (
        hashlib.blake2b(f"{key}:{position}".encode(), digest_size=8).digest() for position in positions
    )
    return [torch.Generator().manual_seed(int.from_bytes(digest, "little")) for digest in digests]
