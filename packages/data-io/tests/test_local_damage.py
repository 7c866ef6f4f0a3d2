"""In every format, damage to one episode stays with it: for reading, for `check` and for `convert`.

A maker writes a dataset, and returns for each episode the ways in which it alone can be damaged.
"""

import json
import shutil
import struct
from functools import partial
from itertools import accumulate
from pathlib import Path
from random import Random

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from hdf5_layouts import write_maniskill, write_robotwin
from simulators import write_libero, write_rlbench

from kinoloom.data_io import open_dataset
from kinoloom.data_io.cli import main
from kinoloom.data_io.opening import FORMATS

LENGTHS = (4, 5, 6)
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"


def spoil(*paths, removable=False):
    """Each file may be cut, emptied, zeroed or left as a pointer, and one that something lists may go."""
    changes = [
        lambda data: data[: len(data) // 2],
        lambda _: b"",
        lambda data: bytes(len(data)),
        lambda _: POINTER,
    ]
    ways = [partial(rewrite, path, change) for path in paths for change in changes]
    return ways + [path.unlink for path in paths if removable]


def rewrite(path, change):
    path.write_bytes(change(path.read_bytes()))


def overwrite(path, start, size):
    rewrite(path, lambda data: data[:start] + b"\xff" * size + data[start + size :])


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))


class Makers:
    def __init__(self, root, request):
        self.root, self.fixture = root, request.getfixturevalue
        self.numbered = self.fixture("numbered")

    def pictures(self, episode):
        return self.numbered.draw(50 * episode + 1 + np.arange(LENGTHS[episode]))

    def numbers(self, episode, width):
        return np.random.default_rng([episode, width]).normal(size=(LENGTHS[episode], width))

    def videos_at(self, name, fps=10, removable=True):
        paths = [self.root / name.format(episode) for episode in range(3)]
        for episode, path in enumerate(paths):
            self.numbered.encode(path, 50 * episode + np.arange(LENGTHS[episode]), fps)
        return [spoil(path, removable=removable) for path in paths]

    def arrays_at(self, name, widths):
        paths = [self.root / name.format(episode) for episode in range(3)]
        for episode, path in enumerate(paths):
            path.parent.mkdir(parents=True, exist_ok=True)
            with h5py.File(path, "w") as file:
                file.update({key: self.numbers(episode, width) for key, width in widths.items()})
        return paths

    def lerobot_v2(self):
        shutil.copytree(self.fixture("v2"), self.root)
        return [spoil(*sorted(self.root.rglob(f"episode_00000{n}.*")), removable=True) for n in range(3)]

    def lerobot(self):
        shutil.copytree(self.fixture("v3"), self.root)
        [video], [table] = self.root.glob("videos/*/*/*"), self.root.glob("data/*/*")
        [listing] = self.root.glob("meta/episodes/*/*")
        with av.open(str(video)) as container:
            packets = sorted((p.pts, p.pos, p.size) for p in container.demux(video=0) if p.size)

        def blank(path, column, row):
            rows = pq.read_table(path)
            values = [
                None if number == row else value for number, value in enumerate(rows[column].to_pylist())
            ]
            place = rows.column_names.index(column)
            pq.write_table(rows.set_column(place, column, pa.array(values, rows[column].type)), path)

        return [
            [
                partial(overwrite, video, *packets[first + 1][1:]),
                partial(blank, table, "action", first),
                *(partial(blank, listing, name, episode) for name in ("length", "videos/top/from_timestamp")),
            ]
            for episode, first in enumerate((0, 12, 15))
        ]

    def rlds(self):
        shutil.copytree(Path(__file__).parent / "tfds/zoo/1.0.0", self.root)
        ways = []
        for shard in sorted(self.root.glob("*.tfrecord*"), key=lambda path: ("train" not in path.name, path)):
            data, start = shard.read_bytes(), 0
            while start < len(data):
                [size] = struct.unpack_from("<Q", data, start)
                action = data.index(b"action/world_vector", start) + 28
                ways.append([partial(overwrite, shard, *part) for part in ((start + 12, size), (action, 1))])
                start += size + 16
        return ways

    def groups_at(self, path, group, camera, *columns):
        with h5py.File(path) as file:
            chunks = [file[f"{group}{n}/{camera}"].id.get_chunk_info(0) for n in range(3)]

        def drop(name):
            with h5py.File(path, "a") as file:
                del file[name]

        return [
            [
                partial(overwrite, path, chunk.byte_offset, chunk.size),
                *(partial(drop, f"{group}{n}/{name}") for name in (*columns, camera)),
            ]
            for n, chunk in enumerate(chunks)
        ]

    def hdf5(self):
        self.root.mkdir()
        with h5py.File(path := self.root / "demos.hdf5", "w") as file:
            for episode in range(3):
                demo = file.create_group(f"data/demo_{episode}")
                demo["actions"], demo["obs/state"] = self.numbers(episode, 7), self.numbers(episode, 3)
                demo.create_dataset("obs/agentview_image", data=self.pictures(episode), compression="gzip")
        return self.groups_at(path, "data/demo_", "obs/agentview_image", "actions", "obs/state")

    def maniskill(self):
        takes = [(self.pictures(episode), self.numbers(episode, 9)) for episode in range(3)]
        path = write_maniskill(self.root / "trajectory.h5", takes)
        return self.groups_at(path, "traj_", "obs/sensor_data/base_camera/rgb", "actions", "obs/agent/qpos")

    def robotwin(self):
        write_robotwin(self.root, [(self.pictures(n), self.numbers(n, 14)) for n in range(3)])
        return [spoil(*sorted(self.root.glob(f"*/episode{n}.*"))) for n in range(3)]

    def own_hdf5(self):
        table = "path = 'log.h5'\nhdf5.episodes = 'take*'\naction = 'u'\nstate = 'x'"
        write(self.root / "lab.toml", f"[[source]]\n{table}")
        with h5py.File(path := self.root / "log.h5", "w") as file:
            for episode in range(3):
                take = file.create_group(f"take{episode}")
                take["u"], take["x"] = self.numbers(episode, 7), self.numbers(episode, 3)
                take.create_dataset("top", data=self.pictures(episode), compression="gzip")
        self.root /= "lab.toml"
        return self.groups_at(path, "take", "top", "u", "x")

    def aloha(self):
        paths = self.arrays_at("episode_{}.hdf5", {"action": 14, "observations/qpos": 13})
        for episode, path in enumerate(paths):
            with h5py.File(path, "a") as file:
                file["observations/images/top"] = self.pictures(episode)
        return list(map(spoil, paths))

    def zarr(self):
        group = zarr.open_group(self.root, mode="w", zarr_format=2)
        group.create_array("meta/episode_ends", data=np.cumsum(LENGTHS))
        for name, make in (("action", partial(self.numbers, width=2)), ("img", self.pictures)):
            values = np.concatenate(list(map(make, range(3))))
            group.create_array(f"data/{name}", data=values, chunks=(1, *values.shape[1:]))
        rows = (end - 2 for end in accumulate(LENGTHS))
        return [spoil(*sorted(self.root.glob(f"data/*/{row}.*")), removable=True) for row in rows]

    def dynamo_libero(self):
        write_libero(self.root)
        folders = sorted(self.root.glob("*/*/demo_*"), key=lambda path: (path.parent, int(path.name[5:])))
        names = ("actions.npy", "robot0_eef.npy", "agentview_image.pth")
        return [spoil(*(folder / name for name in names), removable=True) for folder in folders]

    def rlbench(self):
        folders = [write_rlbench(self.root) / "open_jar/variation1/episodes/episode0"]
        folders += [folders[0].with_name(f"episode{number}") for number in (2, 10)]
        return [spoil(each / "low_dim_obs.pkl", each / "front_rgb/3.png", removable=True) for each in folders]

    def packages(self):
        assert main(["pack", str(write_rlbench(self.root.with_name("raw"))), str(self.root)]) == 0
        return list(map(spoil, sorted(self.root.rglob("ep*.dat"), key=lambda path: int(path.stem[2:]))))

    def videos(self):
        ways = self.videos_at("{}.mp4", removable=False)
        for episode in range(3):
            write(path := self.root / f"{episode}.txt", f"task {episode}")
            ways[episode].append(partial(path.write_bytes, "возьми".encode("cp1251")))
        return ways

    def manifest(self):
        write(
            self.root / "m.csv",
            "video,caption,start\n" + "".join(f"{n}.mp4,task {n},0.1\n" for n in range(3)),
        )
        return self.videos_at("{}.mp4")

    def something_something(self):
        write(
            self.root / "labels/train.json",
            [{"id": n, "label": f"task {n}", "template": "x"} for n in range(3)],
        )
        return self.videos_at("20bn-something-something-v2/{}.mp4", 12)

    def epic_kitchens(self):
        rows = "".join(f"P01_{n}_0,P01_{n},00:00:00.1,00:00:00.4,task {n}\n" for n in range(3))
        write(
            self.root / "EPIC_100_train.csv",
            "narration_id,video_id,start_timestamp,stop_timestamp,narration\n" + rows,
        )
        return self.videos_at("P01_{}.MP4")

    def panda(self):
        for episode in range(3):
            write(self.root / f"00000/{episode}_00000.txt", f"task {episode}")
        return self.videos_at("00000/{}_00000.mp4", removable=False)

    def ego4d(self):
        frames = {"pre_frame": 0, "pnr_frame": 1, "post_frame": 3}
        action = {"is_valid_action": True, "clip_critical_frames": frames}
        intervals = [
            {"clip_uid": f"c{n}", "narrated_actions": [action | {"narration_text": f"task {n}"}]}
            for n in range(3)
        ]
        video = {"video_uid": "v", "video_metadata": {"fps": 10}, "annotated_intervals": intervals}
        write(self.root / "annotations/fho_main.json", {"videos": [video]})
        return self.videos_at("clips/c{}.mp4")

    def droid(self):
        widths = {"cartesian_position": 6, "gripper_position": 1}
        widths = {
            f"{side}/{n}": width
            for side in ("action", "observation/robot_state")
            for n, width in widths.items()
        }
        paths = self.arrays_at("success/day/{}/trajectory.h5", widths)
        for episode, path in enumerate(paths):
            fields = {
                "uuid": episode,
                "current_task": f"task {episode}",
                "trajectory_length": LENGTHS[episode],
            }
            write(path.with_name("metadata_a.json"), fields)
        videos = self.videos_at("success/day/{}/recordings/MP4/ext1.mp4", 60)
        return [
            ways + spoil(path, path.with_name("metadata_a.json"), removable=True)
            for ways, path in zip(videos, paths, strict=True)
        ]

    def agibot(self):
        write(
            self.root / "task_info/task_1.json",
            [{"episode_id": n, "task_name": f"task {n}"} for n in range(3)],
        )
        widths = {"action/joint/position": 14, "state/joint/position": 13}
        paths = self.arrays_at("proprio_stats/1/{}/proprio_stats.h5", widths)
        videos = self.videos_at("observations/1/{}/videos/head_color.mp4", 30)
        return [ways + spoil(path, removable=True) for ways, path in zip(videos, paths, strict=True)]

    def ros(self, storage="mcap"):
        bags = pytest.importorskip("bags")
        paths = [self.root / f"take{episode}" for episode in range(3)]
        for episode, path in enumerate(paths):
            bags.write(path, bags.take(LENGTHS[episode], 50 * episode), storage)
        # A bag that is cut off is read as far as it goes, so that is no way to spoil one.
        files = [next(path.glob("take*")) for path in paths]
        return [[*spoil(file, removable=True)[1:], partial(overwrite, file, 32, 80)] for file in files]

    def ros_sqlite(self):
        return self.ros("sqlite3")


LAYOUTS = [*(name.rpartition(".")[2] for name in FORMATS), "videos", "manifest", "lerobot_v2", "aloha"]
LAYOUTS += ["ros_sqlite"]
LAYOUTS += ["maniskill", "robotwin", "own_hdf5"]


def summary(episode):
    """What a conversion keeps."""
    return (
        len(episode),
        episode.task,
        None if episode.actions is None else episode.actions.astype("f4").tolist(),
    )


def contents(episode):
    pictures = {name: episode.frames(name, range(len(episode))).tobytes() for name in episode.cameras}
    return summary(episode), None if episode.state is None else episode.state.tobytes(), pictures


def assert_local(root, episode, damage, capsys):
    def faults():
        capsys.readouterr()
        main(["check", str(root), "--json"])
        return json.loads(capsys.readouterr().out)["faults"]

    sound = open_dataset(root)
    before, known = list(map(contents, sound)), faults()
    del before[episode]
    damage()
    dataset = open_dataset(root)
    assert [contents(each) for each in dataset if each.index != episode] == before
    found = [fault for fault in faults() if fault not in known]
    assert {fault["episode"] for fault in found} - {None} == {episode}
    assert not any("Error: " in fault["message"] for fault in found)
    rate = [] if sound.fps else ["--fps", "10"]
    assert main(["convert", str(root), str(out := root.with_name("out")), "--skip-bad", *rate]) == 0
    assert list(map(summary, open_dataset(out))) == [each[0] for each in before]


@pytest.mark.parametrize("layout", ["droid", "agibot"])
def test_damaged_metadata_leaves_later_episodes_their_numbers(tmp_path, request, capsys, layout):
    makers = Makers(root := tmp_path / "set", request)
    getattr(makers, layout)()
    if layout == "droid":
        damage = partial(write, root / "success/day/1/metadata_a.json", "{")
    else:
        recordings = json.loads((path := root / "task_info/task_1.json").read_text())
        recordings[1]["label_info"] = {"action_config": [{"start_frame": "?"}]}
        damage = partial(write, path, recordings)
    assert_local(root, 1, damage, capsys)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("layout", LAYOUTS)
def test_damage_to_one_episode_stays_with_it(tmp_path, request, capsys, layout, seed):
    makers = Makers(tmp_path / "set", request)
    ways, random = getattr(makers, layout)(), Random(f"{layout}{seed}")
    episode = random.randrange(len(ways))
    assert_local(makers.root, episode, random.choice(ways[episode]), capsys)
