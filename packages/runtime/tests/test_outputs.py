"""What a command's output may replace, what it keeps, and what a kill leaves."""

import subprocess
import sys
import time

import pytest

from kinoloom.runtime.errors import UsageError
from kinoloom.runtime.files import atomic_output, require_new_file, write_text

WRITER = """
import pathlib, sys
from kinoloom.runtime.files import atomic_output
with atomic_output(pathlib.Path(sys.argv[1])) as partial:
    partial.mkdir()
    (partial / "weights").write_text("theirs")
    print(flush=True)
    sys.stdin.read()
"""


def writing(path):
    writer = subprocess.Popen(
        [sys.executable, "-c", WRITER, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    writer.stdout.readline()
    return writer


def test_an_existing_file_is_replaced_only_when_that_is_asked_for(tmp_path):
    require_new_file(path := tmp_path / "new" / "a.json", overwrite=False)
    write_text(path, "mine")
    with pytest.raises(
        UsageError, match="exists; choose another name with --plot, or replace it with --over"
    ):
        require_new_file(path, overwrite=False, option="--plot")
    require_new_file(path, overwrite=True)
    with pytest.raises(UsageError, match="is a folder"):
        require_new_file(tmp_path, overwrite=True)


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_saving_keeps_a_link_and_a_mode(tmp_path, mode):
    (link := tmp_path / "link.json").symlink_to("far/real.json")
    write_text(link, "first")
    (real := tmp_path / "far/real.json").chmod(mode)
    write_text(link, "second")
    assert link.is_symlink() and real.read_text() == "second" and real.stat().st_mode & 0o777 == mode
    assert sorted(each.name for each in tmp_path.rglob("*")) == ["far", "link.json", "real.json"]


def test_a_killed_writer_leaves_nothing_behind(tmp_path):
    with writing(tmp_path / "export") as writer:
        assert list(tmp_path.glob("*/weights"))
        writer.kill()
    deadline = time.monotonic() + 60
    while any(tmp_path.iterdir()) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not list(tmp_path.iterdir())


def test_the_next_output_clears_what_a_power_cut_left_but_not_work_in_progress(tmp_path):
    (tmp_path / ".old.partial-01234567").mkdir()
    (tmp_path / ".old.partial-01234567.lock").touch()
    with writing(tmp_path / "export"), atomic_output(tmp_path / "a") as a, atomic_output(tmp_path / "b") as b:
        a.write_text("a")
        b.write_text("b")
    assert sorted(each.name for each in tmp_path.iterdir()) == ["a", "b", "export"]
    assert (tmp_path / "export/weights").read_text() == "theirs"
