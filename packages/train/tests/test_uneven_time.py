"""A new run goes by timestamps, and one of config version 1 keeps counting steps."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from kinoloom.data_io import LeRobotWriter
from kinoloom.train import load_config


@pytest.mark.parametrize("config", ["wan_i2v", "configs/wan_world"])
@pytest.mark.parametrize(("version", "step"), [(1, 2), (2, 1)])
def test_frames_of_an_episode_that_slows_down(tmp_path, config, version, step):
    steps = np.arange(60)
    with LeRobotWriter(root := tmp_path / "data", 10) as writer:
        frames = np.broadcast_to(4 * steps.astype("u1")[:, None, None, None], (60, 16, 16, 3)).copy()
        writer.add_episode("count", {"action": steps.astype("f4")[:, None]}, {"top": frames})
    (path,) = root.glob("data/*/*.parquet")
    table, times = pq.read_table(path), np.where(steps < 30, steps / 5, 3 + steps / 10)
    pq.write_table(
        table.set_column(table.column_names.index("timestamp"), "timestamp", pa.array(times)), path
    )

    settings = [f"data.path={root}", f"cache.dir={tmp_path / 'cache'}", f"version={version}"]
    settings += ["data.size=[16, 16]", "data.fps=5", "data.held_out=0"]
    recipe = load_config(Path(__file__).parents[3] / f"{config}.toml", settings).build()
    recipe.open_data(slice(0, 0))
    frames = recipe.data.training[0].frames
    shown = (frames if config == "wan_i2v" else frames["tiled"]).mean((1, 2, 3)) / 4
    assert np.abs(shown - step * np.arange(len(shown))).max() < 0.75
