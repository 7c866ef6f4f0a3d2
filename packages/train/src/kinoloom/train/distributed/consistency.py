"""What the machines of a run must have in common. Without it they would hang, or write half a checkpoint."""

import secrets
from pathlib import Path

from kinoloom.runtime.errors import UsageError

from ..config import Config
from .world import World

_PER_MACHINE = ("cache.", "log.", "data.workers", "train.max_minutes")


def require_one_config(config: Config, world: World) -> None:
    """Refuse ranks whose settings differ, other than in paths and in what is up to each machine."""
    mine = {
        key: value
        for key, value in config.flat().items()
        if not key.startswith(_PER_MACHINE) and "/" not in str(value)
    }
    first = world.on_main(lambda: mine)
    with world.synchronized_errors():
        if keys := [key for key, value in mine.items() if first.get(key, value) != value]:
            raise UsageError(
                f"rank {world.rank} and rank 0 differ in {', '.join(keys)}; give all the same settings"
            )


def require_one_folder(folder: Path, setting: str, world: World) -> None:
    def mark() -> str:
        folder.mkdir(parents=True, exist_ok=True)
        name = f".shared.partial-{secrets.token_hex(8)}"
        (folder / name).touch()
        return name

    if world.size > 1:
        name = world.on_main(mark)
        seen = world.gather((folder / name).exists())
        world.on_main((folder / name).unlink)
        if not all(seen):
            raise UsageError(
                f"rank {seen.index(False)} does not see rank 0's {setting}, where each writes its part; "
                f"put {setting} on a disk that all machines share"
            )
