"""Copies of the metrics for TensorBoard and Weights & Biases. `metrics.jsonl` stays the record."""

import importlib.util
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from kinoloom.runtime.errors import UsageError
from kinoloom.runtime.files import write_text
from kinoloom.runtime.terminal import say

from ..config import Config

Row = dict[str, float]
Track = Callable[[Row], None]


def require_trackers(config: Config) -> None:
    for name in ("tensorboard", "wandb"):
        if getattr(config.log, name) and importlib.util.find_spec(name) is None:
            raise UsageError(f"log.{name} needs another library; install {name}")
    if config.log.wandb:  # Now, and not after hours of filling a cache.
        import wandb

        with _wandb_errors():
            wandb.login(verify=True)


@contextmanager
def tracking(config: Config, done: int) -> Iterator[Track]:
    """Start the trackers of a run that goes on after step `done`. One that fails later is dropped."""
    trackers: dict[str, Track] = {}

    def track(row: Row) -> None:
        for name, tracker in list(trackers.items()):
            try:
                tracker(row)
            except Exception as error:
                say(f"log.{name} failed at step {row['step']} ({error}); training goes on without it")
                del trackers[name]

    with ExitStack() as stack:
        if config.log.tensorboard:
            trackers["tensorboard"] = stack.enter_context(_tensorboard(config, done))
        if config.log.wandb:
            trackers["wandb"] = stack.enter_context(_wandb(config))
        yield track


@contextmanager
def _tensorboard(config: Config, done: int) -> Iterator[Track]:
    from torch.utils.tensorboard import SummaryWriter

    writer = SummaryWriter(config.run.dir / "tensorboard", purge_step=done + 1, flush_secs=30)

    def track(row: Row) -> None:
        for name, value in row.items():
            if name != "step":
                writer.add_scalar(name, value, row["step"])

    try:
        yield track
    finally:
        with suppress(Exception):
            writer.close()


@contextmanager
def _wandb_errors() -> Iterator[None]:
    import wandb

    try:
        yield
    except wandb.Error as error:
        raise UsageError(
            f"log.wandb could not start ({error}); run `wandb login`, or set WANDB_MODE=offline"
        ) from None


@contextmanager
def _wandb(config: Config) -> Iterator[Track]:
    import wandb

    known = config.run.dir / "wandb" / "id"
    if not known.exists():
        write_text(known, secrets.token_hex(8))
    with _wandb_errors():
        run = wandb.init(
            project=config.log.wandb,
            name=config.run.dir.name,
            id=known.read_text(encoding="utf-8").strip(),
            resume="allow",
            dir=config.run.dir,
            config=config.model_dump(mode="json"),
            allow_val_change=True,
            settings=wandb.Settings(console="off"),
        )
    run.define_metric("*", step_metric="step")  # Its own step cannot go back, as a resumed run's does.
    status = 1
    try:
        yield run.log
        status = 0
    finally:
        with suppress(Exception):
            run.finish(status)
