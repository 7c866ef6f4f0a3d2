import os
from collections.abc import Sequence
from pathlib import Path

from ..checkpoint.run_config import run_config
from ..checkpoint.run_folder import Step
from ..config import load_config
from .table import Prompts, read_table


def sample_prompts(
    run: str | os.PathLike[str],
    prompts: Prompts,
    out: str | os.PathLike[str],
    overrides: Sequence[str] = (),
    *,
    step: Step = None,
    seed: int = 0,
    overwrite: bool = False,
) -> list[Path]:
    """Make a video for each prompt in the folder `out`, as `train sample --prompts` does, and list them.

    `run` is a run folder, or a config file. `prompts` is a table's file, or a list of prompts or of rows such
    as `{"prompt": "open it", "image": "door.png"}`. `overrides` are as with `--set`. Under torchrun, every
    rank must call it, and they share the work.
    """
    run = Path(run).expanduser()
    config = load_config(run, overrides) if run.is_file() else run_config(run, overrides)
    table = read_table(prompts, seed)

    import torch

    from .job import sample_table

    with torch.random.fork_rng(devices=()):
        return sample_table(config, table, Path(out).expanduser(), step, overwrite=overwrite)
