"""Writes small files of each of our own formats, with the values that they give, into one archive.

    PYTHONPATH=packages/data-io/tests/helpers python tests/helpers/stored_files.py stored-VERSION.tar.xz

Run it with the code of a release that changes a format, and add the archive to tests/compatibility.
"""

import json
import re
import shutil
import sys
import tarfile
import tempfile
from contextlib import chdir, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import h5py
import numpy as np
import pytest
import torch
import zarr
from simulators import Simulator, write_libero

from kinoloom import norm_stats
from kinoloom.data_io import open_dataset, tabletop, write_video
from kinoloom.data_io.cli import main as episodes
from kinoloom.data_io.converting import parts
from kinoloom.data_io.storage.fingerprints import file_fingerprint
from kinoloom.models import WanTransformer
from kinoloom.models.pretrained import TransformerWeights
from kinoloom.runtime import files
from kinoloom.train import load_policy
from kinoloom.train.cli import main as train

DATA_TESTS = Path(__file__).parents[2] / "packages/data-io/tests"
SOURCES = ["demos.hdf5", "replay.zarr.zip", "rlds", "rlbench", "libero", "videos"]
WRITTEN = ["tabletop", "converted", "packages"]
LAYOUTS = ["openpi", "lerobot"]

CONFIG = """
recipe = "%(recipe)s"
run.dir = "runs/%(recipe)s"
data = { path = "tabletop", frames = 3, size = [16, 16], held_out = 0.25 }
model = { dim = 6, ffn_dim = 4, num_heads = 1, num_layers = 1 }
codec = { channels = 2, stride = [2, 4, 4], clips = 8 }
text = { width = 4, length = 4 }
sampling.steps = 2
train = { steps = 4, batch_size = 2 }
optim.lr = 1e-2
ema.decay = 0.5
checkpoint.every = 2
eval = { clips = 1, videos = 0 }
cache.dir = "cache/%(recipe)s"
"""
RECIPES = {"wan_i2v": "cache.latents = true", "wan_policy": "actions.chunk = 2\nrollout.episodes = 0"}


@contextmanager
def anywhere(root):
    """Work in `root`, so that an unfinished conversion is recognized in any copy of it.

    A conversion knows its source by absolute paths, inodes and times. No archive can keep those.
    """
    original, key = file_fingerprint, parts._key

    def portable(path):
        name, size = re.fullmatch(r"(.*):\d+:(\d+):\d+:\d+", original(path)).groups()
        return f"{name.removeprefix(str(root))}:{size if Path(path).is_file() else 0}"

    with pytest.MonkeyPatch.context() as patch, chdir(root):
        patch.setenv("XDG_CACHE_HOME", str(root / "cache"))
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setattr(parts, "_key", lambda plan, dataset: key(plan, SimpleNamespace(path=dataset.path.name)))
        _replace_everywhere(original, portable)
        try:
            yield
        finally:
            _replace_everywhere(portable, original)  # Also in the modules imported since.


def _replace_everywhere(old, new):
    for name, module in list(sys.modules.items()):
        if name.startswith("kinoloom.") and vars(module).get("file_fingerprint") is old:
            module.file_fingerprint = new


def dataset_values(path):
    dataset = open_dataset(path)
    last = dataset[-1]
    values = {"lengths": dataset.lengths, "names": [dataset.format, last.task, *last.cameras, *last.columns]}
    values |= {"actions": last.actions, "state": last.state, "keyframes": last.keyframes}
    values["frames"] = last.frames(last.cameras[0], [0, -1])
    return {name: each for name, each in values.items() if each is not None}


def statistics_values(layout):
    fields = ("count", "mean", "std", "min", "max", "q01", "q99")
    loaded = norm_stats.load(f"statistics/{layout}.json")
    return {f"{key}.{field}": getattr(stats, field) for key, stats in loaded.items() for field in fields}


def run_values(recipe):
    rows = [json.loads(line) for line in Path("runs", recipe, "metrics.jsonl").read_text().splitlines()]
    return {key: [row[key] for row in rows if key in row] for key in ("loss", "grad_norm", "held_out_loss")}


def policy_values():
    policy = load_policy("exports/policy")
    picture = np.arange(16 * 16 * 3).reshape(16, 16, 3).astype(np.uint8)
    state = np.full(policy.metadata["state_dim"], 0.5, np.float32)
    return {"actions": policy.act({"image": picture, "state": state, "prompt": "reach the red block"})}


def export_values(layout):
    weights = TransformerWeights(Path("exports", layout))
    WanTransformer(weights.config).load_state_dict(dict(weights))
    sizes = [weights.config.dim, weights.config.num_heads]
    return {"first_frame": weights.first_frame, "sizes": sizes} | {k: v.numpy() for k, v in weights.items()}


def _write_sources():
    pictures = np.linspace(0, 255, 6 * 16 * 16 * 3).reshape(6, 16, 16, 3).astype(np.uint8)
    actions = np.linspace(-1, 1, 12).reshape(6, 2)
    with h5py.File("demos.hdf5", "w") as file:
        for number, length in enumerate((4, 6)):
            file[f"data/demo_{number}/actions"] = actions[:length]
            file[f"data/demo_{number}/obs/agentview_image"] = pictures[:length]
    with zarr.storage.ZipStore("replay.zarr.zip", mode="w") as store:
        group = zarr.open_group(store, mode="w", zarr_format=2)
        for name, data in {"meta/episode_ends": [2, 6], "data/action": actions, "data/img": pictures}.items():
            group.create_array(name, data=np.array(data))
    Path("videos").mkdir()
    write_video(Path("videos/a.mp4"), pictures, 10)
    Path("videos/metadata.csv").write_text(
        "video_path,caption,start,end\na.mp4,rise,0,0.3\na.mp4,go on,0.3,\n"
    )
    shutil.copytree(DATA_TESTS / "tfds/zoo", "rlds")
    Simulator.write(Path("rlbench/open_jar/variation0/episodes/episode0"), 6)
    write_libero(Path("libero"))


def _write_all():
    _write_sources()
    tabletop.generate("tabletop", 4, size=16)
    assert not episodes(["convert", "videos", "converted", "--workers", "1"])
    with mock.patch("kinoloom.data_io.converting.job.join", side_effect=KeyboardInterrupt):
        assert episodes(["convert", "videos", "unfinished", "--workers", "1"]) == 130
    assert not episodes(["pack", "rlbench", "packages", "--image_size", "8,8", "--workers", "1"])
    values = {name: dataset_values(name) for name in SOURCES + WRITTEN}
    for layout in LAYOUTS:
        assert not episodes(["stats", "tabletop", "--out", f"statistics/{layout}.json", "--layout", layout])
        values[layout] = statistics_values(layout)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("kinoloom.train.config.loading.os", _RelativePaths())
        for recipe, more in RECIPES.items():
            Path(f"{recipe}.toml").write_text(CONFIG % {"recipe": recipe} + more)
            assert not train(["--config", f"{recipe}.toml"])
            values[recipe] = run_values(recipe)
        for recipe, to in (("wan_i2v", "diffusers"), ("wan_i2v", "official"), ("wan_policy", "policy")):
            assert not train(["export", "--config", f"{recipe}.toml", "--to", to, "--out", f"exports/{to}"])
            values[to] = policy_values() if to == "policy" else export_values(to)
    for pattern in ("runs/*/checkpoints/*4", "runs/*/samples", "runs/*/report.html", "cache"):
        for path in list(Path().glob(pattern)):
            files.remove(path)
    np.savez("values.npz", **{f"{k}:{name}": each for k in values for name, each in values[k].items()})


class _RelativePaths:
    """`os` for the loader of configs, so that no stored file names the folder that it was written in."""

    class path:
        realpath, expanduser = str, str


def _anonymous(member):
    return member.replace(mtime=0, uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        with anywhere(root := Path(folder).resolve()):
            _write_all()
        for path in root.rglob("*"):
            assert path.is_dir() or root.name.encode() not in path.read_bytes(), f"{path} names its folder"
        with tarfile.open(sys.argv[1], "w:xz") as archive:
            for path in sorted(root.iterdir()):
                archive.add(path, path.name, filter=_anonymous)
