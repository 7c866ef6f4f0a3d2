import errno
import os
import subprocess
import sys

import pytest

from kinoloom.runtime.errors import UsageError
from kinoloom.runtime.files import atomic_write, locked, write_text


def test_a_failed_write_keeps_the_old_file_and_names_it(tmp_path):
    write_text(path := tmp_path / "a.txt", "old")
    with pytest.raises(OSError) as raised, atomic_write(path) as partial:
        partial.write_text("new")
        raise OSError(errno.ENOSPC, "full", str(partial))
    assert raised.value.filename == str(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_the_working_folder_is_filled_in_place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    inode = tmp_path.stat().st_ino
    with atomic_write(tmp_path) as partial:
        (partial / "meta").mkdir(parents=True)
    assert tmp_path.stat().st_ino == inode and list(tmp_path.iterdir()) == [tmp_path / "meta"]


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UsageError, match="a device or a pipe"):
        write_text(tmp_path / "pipe", "text")


def test_a_lock_keeps_another_process_out_until_it_ends(tmp_path):
    code = (
        "import pathlib, sys; from kinoloom.runtime.files import locked\n"
        "with locked(pathlib.Path(sys.argv[1])): print(flush=True); sys.stdin.read()"
    )
    words = [sys.executable, "-c", code, tmp_path / "lock"]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(TimeoutError), locked(tmp_path / "lock", wait_s=0):
            pass
    with locked(tmp_path / "lock", wait_s=0):
        pass
