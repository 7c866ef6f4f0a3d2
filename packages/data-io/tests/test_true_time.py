"""Clips, windows and conversions go by timestamps."""

from fractions import Fraction

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

from kinoloom.data_io import (
    Clips,
    DatasetError,
    LeRobotWriter,
    Windows,
    compute_statistics,
    convert_to_lerobot,
    open_dataset,
)
from kinoloom.data_io.sampling import NoClips

SLOWING = np.array([*range(60), *range(60, 180, 2)])
"""Ticks of 1 / 30 s: two seconds at 30 fps, and four at 15."""
PAUSED = np.array([*range(20), *range(80, 120)])


@pytest.fixture
def make(tmp_path, numbered):
    """A dataset of one episode with a step at each tick, which its picture and its action spell out."""

    def video(ticks, name):
        (folder := tmp_path / name).mkdir()
        with av.open(folder / name, "w") as container:
            stream = container.add_stream("libx264", 30, {"bf": "0"})
            stream.height, stream.width = 32, 64
            for tick, pixels in zip(ticks.tolist(), numbered.draw(ticks), strict=True):
                frame = av.VideoFrame.from_ndarray(pixels)
                frame.pts, frame.time_base = tick, Fraction(1, 30)
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
        return folder

    def lerobot(ticks, times):
        with LeRobotWriter(root := tmp_path / "lerobot", 30) as writer:
            writer.add_episode("go", {"action": ticks[:, None].astype("f4")}, {"top": numbered.draw(ticks)})
        (path,) = root.glob("data/*/*.parquet")
        table = pq.read_table(path)
        place = table.column_names.index("timestamp")
        pq.write_table(table.set_column(place, "timestamp", pa.array(times)), path)
        return root

    def replay_buffer(ticks, times):
        group = zarr.open_group(root := tmp_path / "buffer.zarr", mode="w", zarr_format=2)
        group.create_array("meta/episode_ends", data=np.array([len(ticks)]))
        arrays = {
            "action": ticks[:, None].astype("f4"),
            "img": numbered.draw(ticks),
            "timestamp": 1.7e9 + times,
        }
        for name, values in arrays.items():
            group.create_array(f"data/{name}", data=values)
        return root

    def robomimic(ticks, times):
        with h5py.File(path := tmp_path / "demos.hdf5", "w") as file:
            demo = file.create_group("data/demo_0")
            demo["actions"], demo["obs/front_image"] = ticks[:, None].astype("f4"), numbered.draw(ticks)
            demo["obs/timestamps"] = times
            file["data"].attrs["env_args"] = '{"env_kwargs": {"control_freq": 30}}'
        return path

    def dataset(kind, ticks, times=None, **options):
        times = ticks / 30 if times is None else times
        tables = {"lerobot": lerobot, "zarr": replay_buffer, "hdf5": robomimic}
        return open_dataset(tables[kind](ticks, times) if kind in tables else video(ticks, kind), **options)

    return dataset


@pytest.mark.parametrize("kind", ["a.mp4", "a.mkv", "lerobot", "zarr", "hdf5"])
def test_frames_are_a_fifth_of_a_second_apart_while_the_rate_halves(make, numbered, kind):
    dataset = make(kind, SLOWING)
    for long in ("every_start", "random_cut"):
        clips = Clips(dataset, 6, fps=5, size=(32, 64), long=long)
        shown = np.array([numbered.read(clip.frames) for clip in clips.batch(range(max(len(clips), 40)))])
        wanted = shown[:, :1] + 6 * np.arange(6)
        # At 15 fps only the even ticks have a frame.
        assert np.array_equal(shown, np.where(wanted > 60, wanted // 2 * 2, wanted))
        assert shown.min() < 20
        assert shown.max() > 160
    whole = Clips(dataset, 5, fps=5, long="speedup")[0]
    assert np.abs(numbered.read(whole.frames) - np.linspace(0, 178, 5)).max() <= 1

    windows = Windows(dataset, frames=[-1, 0, 1], actions=range(3), fps=5)
    assert numbered.read(*windows[58].frames.values()) == [52, 58, 64]
    assert numbered.read(*windows[70].frames.values()) == [74, 80, 86]
    assert windows[116].padded["actions"].tolist() == [False, False, True]


@pytest.mark.parametrize("kind", ["a.mp4", "lerobot", "zarr"])
@pytest.mark.parametrize("fps", [None, 15])
def test_no_clip_bridges_a_gap(make, kind, fps):
    dataset, stride = make(kind, PAUSED), 2 if fps else 1
    for long in ("every_start", "random_cut"):
        ticks = PAUSED[[clip.steps for clip in Clips(dataset, 6, fps=fps, long=long).batch(range(60))]]
        assert (np.diff(ticks) == stride).all()
        assert ticks.min() < 20 < 80 < ticks.max()
    assert Clips(dataset, 3, fps=fps, long="speedup")[0].steps[[0, -1]].tolist() == [20, 59]

    count = 44 // stride
    padded = Clips(dataset, count, fps=fps, short="pad_last")[0]
    assert padded.steps.tolist() == np.minimum(20 + stride * np.arange(count), 59).tolist()
    assert padded.padded == 4 // stride
    assert Clips(dataset, count, fps=fps)[0].steps[[0, -1]].tolist() == [20, 59]
    with pytest.raises(NoClips, match="between the gaps"):
        Clips(dataset, count, fps=fps, short="discard")[0]


def test_discard_takes_another_episode_where_gaps_leave_no_room(v2):
    path = v2 / "data/chunk-001/episode_000002.parquet"
    times = np.arange(20) / 10 + np.arange(20) // 7
    pq.write_table(pq.read_table(path).set_column(1, "timestamp", pa.array(times)), path)
    assert {clip.episode for clip in Clips(open_dataset(v2), 8, short="discard")} == {0}


@pytest.mark.parametrize("kind", ["lerobot", "zarr", "hdf5"])
@pytest.mark.parametrize("fps", [None, 30])
@pytest.mark.parametrize("jump_s", [2, 0.1, -5])
def test_a_chunk_ends_at_a_gap(make, kind, fps, jump_s):
    steps = np.arange(40)
    dataset = make(kind, steps, steps / 30 + jump_s * (steps >= 20))
    batch = Windows(dataset, frames=[-1, 0], actions=range(4), fps=fps).arrays(range(40))
    wanted, last = batch.step[:, None] + np.arange(4), np.where(batch.step < 20, 19, 39)[:, None]
    assert np.array_equal(batch.actions[..., 0], np.minimum(wanted, last))
    assert np.array_equal(batch.padded["actions"], wanted > last)
    assert sorted(batch.step[batch.padded["frames"][:, 0]]) == [0, 20]


@pytest.mark.parametrize("kind", ["lerobot", "zarr"])
def test_statistics_and_slicers_end_a_chunk_at_a_gap(make, kind):
    from kinoloom.data_io.pytorch import PolicySlicerDataset, TrajectorySlicerDataset

    dataset, sides = make(kind, PAUSED), (range(20), range(80, 120))
    chunks = [[min(tick + n, side[-1]) for n in range(4)] for side in sides for tick in side]
    padded = compute_statistics(dataset, chunk_steps=4, per_step=True, episode_end="pad")["action"]
    np.testing.assert_allclose(padded.mean[:, 0], np.mean(chunks, axis=0))
    counted = [tick for side in sides for start in side for tick in range(start, start + 4) if tick in side]
    cut = compute_statistics(dataset, chunk_steps=4, quantiles=[0.01, 0.5])["action"]
    assert [cut.count, *cut.quantiles[0.01], *cut.quantiles[0.5]] == [228, *np.quantile(counted, [0.01, 0.5])]
    assert [item[1][:, 0].tolist() for item in PolicySlicerDataset(dataset, 1, 4, False)] == chunks
    grown = [[max(tick - n, side[0]) for n in (2, 1, 0)] for side in sides for tick in side]
    slices = TrajectorySlicerDataset(dataset, 3, repeat_first_frame=True)
    assert [item[1][:, 0].tolist() for item in slices] == grown


def drawn(dataset, **options):
    clips = Clips(dataset, 5, **options)
    windows = Windows(dataset, frames=[], actions=range(-2, 9), **options).arrays(range(100))
    steps = [clips.at(position).steps.tolist() for position in range(30)]
    return len(clips), steps, windows.actions.tolist(), windows.padded["actions"].tolist()


@pytest.mark.parametrize(
    "clock",
    [
        lambda times, rng: (times + 9000).astype("f4"),
        lambda times, rng: times + rng.uniform(-0.01, 0.01, len(times)),
        lambda times, rng: rng.normal(1 / 29.5, 0.003, len(times)).cumsum(),
        lambda times, rng: times.round(2),
        lambda times, rng: times * 1000,
        lambda times, rng: times * 0,
        lambda times, rng: np.where(times == 1, np.nan, times),
    ],
    ids=["float32", "jitter", "slow loop", "coarse", "milliseconds", "stopped", "nan"],
)
def test_even_data_draws_the_samples_of_a_perfect_clock(make, clock):
    steps = np.arange(200)
    dataset = make("lerobot", steps, clock(steps / 30, np.random.default_rng(0)))
    for fps in (None, 12):
        assert drawn(dataset, fps=fps) == drawn(dataset, fps=fps, by_time=False)


def test_without_by_time_steps_count_as_even(make):
    dataset = make("a.mp4", SLOWING)
    assert Clips(dataset, 4, fps=dataset.fps / 4, by_time=False)[55].steps.tolist() == [55, 59, 63, 67]


def test_timestamps_overrule_the_files_rate_and_the_user_overrules_both(make):
    dataset = make("lerobot", np.arange(0, 80, 2))
    assert Clips(dataset, 3, fps=5)[0].steps.tolist() == [0, 3, 6]
    for rate, stride in (15, 3), (20, 4):
        stated = open_dataset(dataset.path, stated={"fps": rate})
        assert Clips(stated, 3, fps=5)[0].steps.tolist() == [0, stride, 2 * stride]
    assert Clips(dataset, 3, fps=5, source_fps=25)[0].steps.tolist() == [0, 5, 10]


@pytest.mark.parametrize(("ticks", "stated", "stride"), [(SLOWING, 30, 3), (np.arange(110), 60, 12)])
def test_a_manifests_rate_speeds_a_video_up_only_if_it_is_not_the_videos_own(make, ticks, stated, stride):
    folder = make("a.mp4", ticks).path
    (folder / "metadata.csv").write_text(f"video_path,caption,fps\na.mp4,go,{stated}\n")
    clips = Clips(open_dataset(folder), 3, fps=5)
    late = next(clip.steps for clip in clips if clip.steps[0] >= 60)
    assert np.diff(late).tolist() == [stride, stride]


@pytest.mark.parametrize("fps", [None, 10, 20])
@pytest.mark.parametrize("name", ["actions", "state", "frames"])
def test_offsets_in_seconds_are_refused(v3, name, fps):
    with pytest.raises(ValueError, match=f"{name} has the offset 0.05, but offsets count .* not seconds"):
        Windows(open_dataset(v3), fps=fps, **{name: [i / 20 for i in range(16)]})


def test_offsets_may_divide_an_interval_of_several_steps(v3):
    assert Windows(open_dataset(v3), actions=[0, 0.5, 1], fps=5)[1].actions[:, 0].tolist() == [1, 2, 3]


def test_endless_requests_are_refused(v3):
    dataset = open_dataset(v3)
    with pytest.raises(IndexError, match="there is no frame 12"):
        dataset[0].frames("top", range(10**10))
    for offsets in (range(10**10), [np.nan]):
        with pytest.raises(ValueError, match="actions must be at most"):
            Windows(dataset, actions=offsets)
    with pytest.raises(ValueError, match="num_frames must be at most"):
        Clips(dataset, 10**10)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("a.mp4", {}), ("a.mkv", {}), ("a.mp4", {"fps": 10}), ("a.mp4", {"reencode": True}), ("lerobot", {})],
    ids=str,
)
def test_a_conversion_keeps_each_frame_at_its_time(make, numbered, tmp_path, kind, options):
    convert_to_lerobot(make(kind, SLOWING), tmp_path / "out", task="go", **options)
    (episode,) = open_dataset(tmp_path / "out")
    shown = np.array(numbered.read(episode.frames(episode.cameras[0], range(len(episode)))))
    assert np.abs(shown - 30 * episode.timestamps_s).max() <= 1.001
    assert len(episode) / episode.fps == pytest.approx(6, abs=0.1)
    assert kind != "lerobot" or np.array_equal(episode.actions[:, 0], shown)


def test_a_conversion_repeats_no_action_of_a_loop_that_runs_a_little_slow(make, tmp_path):
    steps = np.arange(100)
    convert_to_lerobot(make("hdf5", steps, steps / 28), tmp_path / "out")
    assert open_dataset(tmp_path / "out")[0].actions[:, 0].tolist() == steps.tolist()


def test_a_conversion_holds_a_frame_over_a_gap_but_invents_no_action(make, numbered, tmp_path):
    convert_to_lerobot(make("a.mp4", PAUSED), tmp_path / "held", task="go", fps=30)
    (episode,) = open_dataset(tmp_path / "held")
    shown = numbered.read(episode.frames(episode.cameras[0], range(len(episode))))
    assert shown == [*range(20), *[19] * 60, *range(80, 120)]
    with pytest.raises(DatasetError, match="gap"):
        convert_to_lerobot(make("lerobot", PAUSED), tmp_path / "refused")
