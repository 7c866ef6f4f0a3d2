from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from kinoloom.runtime.files import atomic_write, write_text


@contextmanager
def profiled(folder: Path, device: torch.device) -> Iterator[None]:
    """Profile the block, and write a table of the slowest operations and a trace that Perfetto opens."""
    with torch.profiler.profile() as profile:
        yield
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    order = "self_device_time_total" if device.type == "cuda" else "self_cpu_time_total"
    write_text(
        folder / "profile.txt", profile.key_averages().table(order, row_limit=40, max_name_column_width=80)
    )
    with atomic_write(folder / "profile.json.gz") as partial:
        profile.export_chrome_trace(str(partial))
