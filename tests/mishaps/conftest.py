import os
from pathlib import Path

import conditions
import numpy as np
import pytest
from command_table import MARKUP
from forker import Forker
from PIL import Image
from scene import Scene
from simulators import Simulator

from kinoloom.data_io import LeRobotWriter
from kinoloom.train.cli import main as train

_SLOW_IMPORTS = ["av", "fsspec", "h5py", "pyarrow.dataset", "pyarrow.parquet", "websockets.sync.server"]

TINY = """
recipe = "wan_i2v"
cache.frames_gb = 0.002
data = { path = "dataset", frames = 5, size = [16, 16], held_out = 0.25 }
model = { dim = 24, ffn_dim = 24, num_heads = 2, num_layers = 1 }
codec = { channels = 4, stride = [2, 4, 4], clips = 4 }
sampling.steps = 1
train = { steps = 2, batch_size = 2 }
optim.warmup_steps = 1
eval = { clips = 1, videos = 1 }
"""


@pytest.fixture(scope="package")
def stock(tmp_path_factory):
    """A good input of each kind. Every text in the dataset tries to be more than text."""
    folder, rng = tmp_path_factory.mktemp("stock"), np.random.default_rng(0)
    name = "<img src=x onerror=alert(1)>\x1b[2J"
    with LeRobotWriter(folder / "dataset", 10, robot=MARKUP, names={"action": [MARKUP, "y"]}) as writer:
        for _ in range(4):
            columns = {key: rng.random((6, 2), np.float32) for key in ("action", "observation.state", name)}
            frames = rng.integers(0, 256, (6, 16, 16, 3), np.uint8)
            writer.add_episode(MARKUP, columns, {f"observation.images.{name}": frames})
    Simulator.write(folder / "demos/open_jar/variation0/episodes/episode0")
    Image.fromarray(frames[0]).save(folder / "image.png")
    (folder / "config.toml").write_text(TINY)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        for run, more in {"run": [], "policy": ["recipe=wan_policy", "actions.chunk=4"]}.items():
            settings = [f"--set={each}" for each in (f"run.dir={folder / run}", *more)]
            assert train(["--config", str(folder / "config.toml"), "--nproc", "1", *settings]) == 0
    return folder


@pytest.fixture(scope="package")
def forker(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setenv("PYTHONPATH", str(Path(conditions.__file__).parent), prepend=os.pathsep)
        forker = Forker(tmp_path_factory.mktemp("processes"), _SLOW_IMPORTS)
    yield forker
    forker.close()


@pytest.fixture
def scene(tmp_path, stock, forker, request):
    yield Scene(tmp_path.resolve(), stock, forker, getattr(request, "param", "home"))
    forker.end_all()
