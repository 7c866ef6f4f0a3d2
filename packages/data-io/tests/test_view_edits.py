"""What the viewer does to an edit list, however that was written, and whoever else changes it."""

import re
import tomllib
from random import Random

import pytest
from takes import write_demos

from kinoloom.data_io import DatasetError, open_dataset
from kinoloom.data_io.cli import main
from kinoloom.data_io.viewing import editor as editor_module
from kinoloom.data_io.viewing.editor import Editor
from kinoloom.data_io.viewing.listfile import ListFile

UNEDITED = {"drop": False, "failed": False, "parts": []}
SPELLINGS = [
    "",
    "drop = [  # c1\n  0, 1,  # c2\n  # c3\n  3  # c4\n]  # c5\nepisodes.2 = { start = 1 } # c6\nfailed = 2",
    "drop = [1,  # c1\n  3]\nepisodes.2.start = 1  # c2\n'episodes' . \"2\" . stop = 4  # c3",
    "episodes = { 01 = { task = 'a # b [' }, 2 = [{ stop = 2 }, { start = 2 }] }  # c1",
    'episodes.1 = [  # c1\n  { task = """two\n[[source]]\nlines""" },  # c2\n]',
    "[source.episodes]  # c1\n1 = { start = 1 }\n[source.checksums]\n1 = 'CHECKSUM'  # c2",
    "[source.episodes.1]  # c1\nstop = 3\n[[source.episodes.2]]\nstop = 2  # c2\n[[ source.episodes.2 ]]",
]


@pytest.fixture
def path(tmp_path):
    for name, takes in (("a.h5", range(4)), ("b.h5", range(4, 8))):
        write_demos(tmp_path / name, takes)
    return tmp_path / "edits.toml"


def editor_of(path, dataset=None):
    return Editor(ListFile(path, dataset, None, allow_outside=False), None)


def change(editor, episode, source=0, **edit):
    before = editor.state(source)["edits"].get(episode, UNEDITED)
    return editor.change(source, {"episode": episode, "before": before, "after": before | edit})


@pytest.mark.parametrize("seed", range(len(SPELLINGS)))
def test_edits_keep_every_comment_and_undoing_them_gives_the_same_bytes(path, seed):
    table = SPELLINGS[seed].replace(
        "CHECKSUM", editor_module.checksums_of(open_dataset(path.with_name("a.h5")), [1])["1"]
    )
    text = f"# c7\n[[source]]  # c8\npath = 'a.h5'\n{table}\n\n# c9\n[[source]]\npath = 'b.h5'\n"
    text += table.partition("[source.checksums]")[0]
    path.write_bytes(stored := (text.replace("\n", "\r\n") if seed % 2 else text).encode())
    editor, random = editor_of(path), Random(seed)
    expected = [{n: editor.state(source)["edits"].get(n, UNEDITED) for n in range(4)} for source in range(2)]
    for _ in range(25):
        source, episode = random.randrange(2), random.randrange(4)
        parts = random.choice([[], [{"start": 2}], [{"stop": 3, "task": '"#\\\n\x7f'}, {"start": 3}]])
        edit = random.choice(
            [{"drop": random.random() < 0.4}, {"failed": random.random() < 0.4}, {"parts": parts}]
        )
        change(editor, episode, source, **edit)
        expected[source][episode] = expected[source][episode] | edit
        assert sorted(re.findall(r"# c\d", path.read_text())) == sorted(re.findall(r"# c\d", text))
    assert [(each.task, len(each)) for each in open_dataset(path)] == [
        (part.get("task", ""), part.get("stop", 6) - part.get("start", 0))
        for edits in expected
        for edit in edits.values()
        for part in ([] if edit["drop"] else edit["parts"] or [{}])
    ]
    assert "\n\n# c9\n[[source]]\n" in path.read_text()
    while editor.step(0, back=True)["canUndo"]:
        pass
    assert path.read_bytes() == stored


def test_what_another_program_saves_is_never_lost(path, monkeypatch):
    editor = editor_of(path, path.with_name("a.h5"))
    change(editor, 0, drop=True)
    theirs = (
        "[[source]]\npath = 'b.h5'\n" + path.read_text().partition("\n")[2] + "fps = 5\nepisodes.2.stop = 3\n"
    )
    path.write_text(theirs)
    change(editor, 1, drop=True)
    for _ in range(2):
        editor.step(0, back=True)
    other, own = tomllib.loads(path.read_text())["source"]
    assert other == {"path": "b.h5"} and (own["fps"], own["episodes"], own.get("drop")) == (
        5,
        {"2": {"stop": 3}},
        None,
    )

    for text, message in (
        ("[[source]\n", "not valid TOML"),
        ("[[source]]\npath = 'b.h5'", "start again"),
        ("", "0 datasets"),
    ):
        path.write_text(text)
        with pytest.raises(DatasetError, match=message):
            editor.change(0, {"episode": 3, "before": UNEDITED, "after": UNEDITED | {"drop": True}})
        assert path.read_text() == text

    path.write_text(theirs)
    monkeypatch.setattr(editor_module, "checksums_of", lambda *_: path.write_text(theirs + "# late") and {})
    with pytest.raises(DatasetError, match="saved by another program"):
        change(editor, 3, drop=True)
    assert path.read_text() == theirs + "# late" and len(list(path.parent.iterdir())) == 3


def test_a_list_made_in_the_viewer_notices_a_changed_source(path):
    change(editor_of(path, path.with_name("a.h5")), 1, drop=True)
    write_demos(path.with_name("a.h5"), range(1, 4))
    for opening in (open_dataset, editor_of):
        with pytest.raises(DatasetError, match=r"episode 1 of .* has changed"):
            opening(path)


def test_marking_a_failure_keeps_those_that_the_files_name(path):
    write_demos(path.parent / "day/good.h5", range(2))
    write_demos(path.parent / "day/take_failed.h5", [5])
    change(editor_of(path, path.parent / "day"), 0, failed=True)
    assert open_dataset(path).failed.tolist() == [True, False, True]


@pytest.mark.parametrize(
    "edit", [{"parts": [{"stop": 7}]}, {"parts": [{"start": "1"}]}, {"parts": [3]}, {"drop": 1}]
)
def test_an_edit_that_would_spoil_the_list_is_refused(path, edit):
    with pytest.raises(DatasetError):
        change(editor_of(path, path.with_name("a.h5")), 0, **edit)
    assert not path.exists()


@pytest.mark.parametrize(
    ("words", "text", "message"),
    [
        ([], "", "give its PATH"),
        (["--edit", "new.toml"], "", "give the dataset's path"),
        (["a.h5", "--edit", "b.h5"], "", "ends in .toml"),
        (["a.h5", "--edit", "edits.toml"], "[[source]]\npath = 'b.h5'", "has no source a.h5"),
        (["a.h5", "--edit", "edits.toml"], "recipe = 'wan_i2v'", "no setting 'recipe'"),
        (["--edit", "edits.toml"], "source = [{ path = 'a.h5' }]", "a line [[source]] of its own"),
        (["--edit", "edits.toml"], "[[source]]\npath = 'a.h5'\ndrop = [4]", "drop names episode 4"),
    ],
)
def test_the_command_refuses_a_file_that_it_cannot_edit(path, monkeypatch, capsys, words, text, message):
    path.write_text(text)
    monkeypatch.chdir(path.parent)
    assert main(["view", *words]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and path.read_text() == text
