import pytest

from kinoloom.train import TrainError, load_config


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def written(text, name="a.toml", encoding="utf-8"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return written


def test_each_relative_path_starts_where_it_was_written(write, tmp_path):
    write('recipe = "wan_i2v"\ndata.path = "episodes"\n[train]\nsteps = 5\nbatch_size = 3', "base/base.toml")
    child = write('extends = "../base/base.toml"\ncache.dir = "fast"\ntrain.steps = 7', "mine/child.toml")
    config = load_config(child)
    assert (config.train.steps, config.train.batch_size) == (7, 3)
    assert (config.data.path, config.cache.dir) == (tmp_path / "base/episodes", tmp_path / "mine/fast")
    assert config.run.dir == tmp_path / "runs/child"
    assert load_config(child, ["data.path=2026"]).data.path == tmp_path / "2026"


def test_overrides_take_the_type_of_their_key(write):
    path = write('recipe = "wan_i2v"\ndata.fps = 5')
    overrides = [
        "optim.lr=3e-4",
        "data.size=[32, 48]",
        "data.camera=0",
        "parallel.strategy=DDP",
        "data.fps=none",
    ]
    config = load_config(path, overrides)
    assert (config.optim.lr, config.data.size, config.data.camera) == (3e-4, (32, 48), "0")
    assert (config.parallel.strategy, config.data.fps) == ("ddp", None)
    assert load_config(write(config.to_toml(), "elsewhere/resolved.toml")) == config


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(write, encoding):
    assert (
        load_config(write('recipe = "wan_i2v"\r\n[train]\r\nsteps = 9\r\n', encoding=encoding)).train.steps
        == 9
    )


@pytest.mark.parametrize(
    ("text", "override", "message"),
    [
        ("train.stpes = 3", None, r"a\.toml: unknown key train\.stpes; did you mean train\.steps\?"),
        ("train.lr = 3", None, r"did you mean optim\.lr\?"),
        ("", "trian.batch_size=2", r"--set: unknown key .* did you mean train\.batch_size\?"),
        ("", "train=3", "train is a section"),
        ("", "train.steps", "key=value"),
        ("", "data.path=", "cannot be empty"),
        ("", "train.steps=0", r"--set: train\.steps = '0': should be greater than 0"),
        ("train.steps = true", None, "cannot be true"),
        ("optim.lr = nan", None, "finite"),
        ("", "parallel.strategy=zero", "'fsdp' or 'ddp'"),
        ("", "recipe=wan", "no recipe 'wan'.*wan_i2v"),
        ("", "data.frames=12", "use 5, 9"),
        ("", "data.size=[64, 72]", r"multiples of \[16, 16\]"),
        ("", "model.num_heads=5", "does not split"),
        ('extends = "a.toml"', None, "extends itself"),
        ('extends = "b.toml"', None, r"b\.toml \(extended by .*a\.toml\) cannot be read"),
        ("[train", None, r"a\.toml is not valid TOML"),
    ],
)
def test_mistakes_are_named(write, text, override, message):
    with pytest.raises(TrainError, match=message) as caught:
        load_config(write(f'recipe = "wan_i2v"\n{text}'), [override] if override else [])
    assert caught.value.status == 2


def test_a_dataset_may_be_a_url_and_nothing_else_may(write, tmp_path):
    path = write('recipe = "wan_i2v"\ndata.root = "gs://bucket/sets/"\ndata.mix.a.path = "s3://bucket/a b"')
    config = load_config(path)
    assert (str(config.data.root / "b"), str(config.data.mix["a"].path)) == (
        "gs://bucket/sets/b",
        "s3://bucket/a b",
    )
    assert load_config(write(config.to_toml(), "elsewhere/b.toml")) == config
    assert load_config(path, [f"data.root={tmp_path.as_uri()}"]).data.root == tmp_path
    with pytest.raises(TrainError, match=r"run.dir = 's3://bucket/run': only a dataset may be a URL"):
        load_config(path, ["run.dir=s3://bucket/run"])
    with pytest.raises(TrainError, match="a password") as raised:
        load_config(path, ["data.root=https://me:hunter2@127.0.0.1/sets"])
    assert "hunter2" not in str(raised.value)
