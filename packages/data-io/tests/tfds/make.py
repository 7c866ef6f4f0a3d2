"""Has tensorflow-datasets write the RLDS dataset beside this file, and record what it reads back.

uv run --no-project --with tensorflow-cpu,tensorflow-datasets,pillow,importlib_resources make.py
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds
from tensorflow_datasets import features as f
from tensorflow_datasets.core.utils import gcs_utils

HERE = Path(__file__).parent
LENGTHS = {"test": [2, 1], "train": [3, 1, 4]}
PICTURE, DEPTH = (8, 12, 3), (8, 12, 1)

STEP = {
    "action": {
        "world_vector": f.Tensor(shape=(3,), dtype=np.float32),
        "open_gripper": np.bool_,
        "terminate_episode": f.Tensor(shape=(2,), dtype=np.int32),
    },
    "observation": {
        "hand_image": f.Image(shape=PICTURE, encoding_format="jpeg"),
        "image": f.Image(shape=PICTURE, encoding_format="png"),
        "mask": f.Image(shape=DEPTH),
        "raw_rgb": f.Tensor(shape=PICTURE, dtype=np.uint8),
        "zlib_rgb": f.Tensor(shape=PICTURE, dtype=np.uint8, encoding="zlib"),
        "depth_mm": f.Image(shape=DEPTH, dtype=np.uint16),
        "image_with_depth": f.Image(shape=DEPTH, dtype=np.float32),
        "depth_tensor": f.Tensor(shape=DEPTH[:2], dtype=np.float32),
        "state": f.Tensor(shape=(4,), dtype=np.float64),
        "exact": f.Tensor(shape=(2, 2), dtype=np.float64, encoding="bytes"),
        "packed": f.Tensor(shape=(3,), dtype=np.int16, encoding="zlib"),
        "half": f.Tensor(shape=(2,), dtype=np.float16),
        "signed": f.Tensor(shape=(3,), dtype=np.int64),
        "unsigned": f.Tensor(shape=(3,), dtype=np.uint64),
        "free": f.Tensor(shape=(None, 2), dtype=np.float32, encoding="bytes"),
        "dynamic": f.Tensor(shape=(None, None), dtype=np.int32, encoding="zlib"),
        "nested": f.Sequence(f.Tensor(shape=(2,), dtype=np.float32)),
        "label": f.ClassLabel(num_classes=300),
        "instruction": f.Tensor(shape=(32,), dtype=np.int32),
    },
    "is_first": np.bool_,
    "reward": f.Scalar(dtype=np.float32),
}


def fill(feature, random):
    if isinstance(feature, f.FeaturesDict):
        return {name: fill(feature[name], random) for name in sorted(feature.keys())}
    if isinstance(feature, f.ClassLabel):
        return int(random.integers(300))
    shape, dtype = [3 if n is None else n for n in feature.shape], np.dtype(feature.np_dtype)
    if dtype.kind == "f":
        return np.asarray(random.normal(size=shape), dtype)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return random.integers(low, high, shape, dtype, endpoint=True)


class Zoo(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {"steps": f.Dataset(STEP), "episode_metadata": {"file_path": f.Text()}}
        return tfds.core.DatasetInfo(builder=self, features=f.FeaturesDict(features), disable_shuffling=True)

    def _split_generators(self, dl_manager):
        return {split: self._generate_examples(split) for split in LENGTHS}

    def _generate_examples(self, split):
        for number, length in enumerate(LENGTHS[split]):
            random = np.random.default_rng([number, len(split)])
            steps = [fill(f.FeaturesDict(STEP), random) for _ in range(length)]
            for at, step in enumerate(steps):
                text = f"{'lâche' if at > 1 else 'pousse'} {split} {number}".encode().ljust(32, b"\0")
                step["observation"]["instruction"] = np.array(list(text), np.int32)
                step["is_first"] = at == 0
            yield number, {"steps": steps, "episode_metadata": {"file_path": f"{split}/{number}.npy"}}


def flatten(tree, prefix=""):
    for name, value in tree.items():
        yield from flatten(value, f"{prefix}{name}/") if isinstance(value, dict) else [(prefix + name, value)]


gcs_utils._is_gcs_disabled = True  # Or it asks Google's bucket whether it has the dataset.
with tempfile.TemporaryDirectory() as scratch:
    builder = Zoo(data_dir=scratch)
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False, num_shards=2)
    )
    shutil.rmtree(HERE / "zoo", ignore_errors=True)
    shutil.copytree(Path(scratch) / "zoo", HERE / "zoo")
    in_order = tfds.ReadConfig(interleave_cycle_length=1)
    # By default TensorFlow decodes JPEG with a rougher transform than libjpeg, Pillow and OpenCV do.
    accurate = tfds.decode.make_decoder()(
        lambda data, _: tf.io.decode_jpeg(data, dct_method="INTEGER_ACCURATE")
    )
    decoders = {"steps": {"observation": {"hand_image": accurate()}}}
    episodes = builder.as_dataset(split="train+test", read_config=in_order, decoders=decoders)
    steps = [dict(flatten(step)) for episode in episodes for step in episode["steps"]]
    np.savez_compressed(
        HERE / "values.npz", **{name: np.stack([s[name].numpy() for s in steps]) for name in steps[0]}
    )
    print("written by tensorflow-datasets", tfds.__version__, "on TensorFlow", tf.__version__)
