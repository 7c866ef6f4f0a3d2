import json
import shutil
from contextlib import closing
from pathlib import Path

import pytest

from kinoloom.data_io import tabletop

TOY = """
recipe = "toy"
run.dir = "run"
train = { steps = 12, batch_size = 5 }
optim.lr = 0.03
ema.decay = 0.5
checkpoint.every = 4
eval.every = 3
"""

TINY = """
recipe = "wan_i2v"
run.dir = "run"
cache = { dir = "cache", frames_gb = 0.01 }
data = { path = %s, frames = 5, size = [16, 16], held_out = 0.25 }
model = { dim = 24, ffn_dim = 30, num_heads = 2, num_layers = 2 }
codec = { channels = 5, stride = [2, 4, 4], clips = 16 }
text.dropout = 0.2
flow.noisy_history = 0.3
sampling = { steps = 3, text_guidance = 1, history_guidance = 0.5 }
train = { steps = 20, batch_size = 7 }
optim = { lr = 1e-2, warmup_steps = 3, cooldown = 0.5, clip_norm = 0.3, weight_decay = 0.1 }
checkpoint.every = 6
eval = { every = 8, clips = 5, videos = 2 }
"""


class Project:
    """A folder with a config for a very small run, which uses most of the settings."""

    def __init__(self, folder, dataset):
        self.config, self.run = folder / "tiny.toml", folder / "run"
        self.config.write_text(TINY % json.dumps(str(dataset)))

    def words(self, *settings):
        return ["--config", str(self.config), *(word for each in settings for word in ("--set", each))]

    def metrics(self):
        return [json.loads(line) for line in (self.run / "metrics.jsonl").read_text().splitlines()]

    def curve(self, key="loss"):
        return {row["step"]: row[key] for row in self.metrics() if key in row}

    def figures(self):
        return json.loads((self.run / "eval.json").read_text())

    def saved(self):
        return sorted(int(path.name.removeprefix("step-")) for path in self.run.glob("checkpoints/step-*"))

    def logged(self):
        """How many steps a running command has logged."""
        log = self.run / "metrics.jsonl"
        return log.read_bytes().count(b"\n") if log.exists() else 0

    def assert_curves_of(self, other):
        assert [row["step"] for row in self.metrics()] == [row["step"] for row in other.metrics()]
        for key in ("loss", "grad_norm", "held_out_loss"):
            assert self.curve(key) == pytest.approx(other.curve(key), abs=1e-4)


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "table top"
    tabletop.generate(path, 8, size=32)
    return path


@pytest.fixture(scope="session", autouse=True)
def on_the_cpu():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo" if Path("/sys/class/net/lo").exists() else "lo0")
        import torch

        torch.set_num_threads(1)
        yield


@pytest.fixture
def project(tmp_path, dataset):
    return Project(tmp_path, dataset)


@pytest.fixture(scope="session")
def finished(tmp_path_factory, dataset):
    """An unbroken run in one process. Tests leave it as it is."""
    from kinoloom.train.cli import main

    project = Project(tmp_path_factory.mktemp("finished"), dataset)
    assert main(project.words()) == 0
    return project


@pytest.fixture
def toys(tmp_path, monkeypatch):
    """Makes projects of the toy recipe, whose steps take no time."""
    import toy_recipe

    from kinoloom.train.config.registry import RECIPES

    monkeypatch.setitem(RECIPES, "toy", toy_recipe.NAME)

    def toy(name):
        (tmp_path / name).mkdir()
        project = Project(tmp_path / name, None)
        project.config.write_text(TOY)
        return project

    return toy


@pytest.fixture(scope="session")
def shared_forker(tmp_path_factory, on_the_cpu):
    from forker import Forker

    forker = Forker(tmp_path_factory.mktemp("processes"))
    yield forker
    forker.close()


@pytest.fixture
def forker(shared_forker):
    yield shared_forker
    shared_forker.end_all()


@pytest.fixture(scope="module")
def page():
    playwright = pytest.importorskip("playwright.sync_api")
    with playwright.sync_playwright() as driver:
        if not (path := next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)):
            pytest.skip("no Chromium is installed")
        offline = "--host-resolver-rules=MAP * ~NOTFOUND"
        with closing(driver.chromium.launch(executable_path=path, args=[offline])) as browser:
            yield browser.new_page()


@pytest.fixture
def refused(capsys):
    from kinoloom.train.cli import main

    def message(words, status=2):
        capsys.readouterr()
        assert main([str(word) for word in words]) == status
        (line,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("train:")]
        return line

    return message


@pytest.fixture
def cut_off(dataset, tmp_path):
    path = shutil.copytree(dataset, tmp_path / "cut")
    (video,) = path.glob("videos/*/*/*.mp4")
    video.write_bytes(video.read_bytes()[:-500])
    return path
