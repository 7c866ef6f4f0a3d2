"""Runs in a process of its own, since it mounts a file system that only that process sees."""

import ctypes
import os
import shutil
from pathlib import Path

from kinoloom.train.cli import main

_NEW_USER_AND_MOUNTS = 0x10020000
_PAGE = 4096


def _mount(folder):
    libc, user, group = ctypes.CDLL(None), os.getuid(), os.getgid()
    if not hasattr(libc, "unshare") or libc.unshare(_NEW_USER_AND_MOUNTS):
        return False
    try:
        for name, text in {"setgroups": "deny", "uid_map": f"0 {user} 1", "gid_map": f"0 {group} 1"}.items():
            Path("/proc/self", name).write_text(text)
    except OSError:
        return False
    return libc.mount(b"tmpfs", bytes(folder), b"tmpfs", 0, b"size=4m") == 0


def fill_and_resume(config):
    """Train to step 4, and fail to resume with ever more room. Copy what is left to `run.dir`."""
    disk = Path(config).with_name("disk")
    disk.mkdir()
    if not _mount(disk):
        os._exit(77)
    checkpoints = disk / "run/checkpoints"
    words = ["--config", config, "--set", f"run.dir={disk / 'run'}", "--set", "checkpoint.keep=1"]
    assert main([*words, "--set", "train.steps=4"]) == 0
    needed = sum(-(-path.stat().st_size // _PAGE) for path in checkpoints.rglob("*") if path.is_file())
    for pages in (0, 1, needed // 2, needed - 3, needed - 1):  # The log, tensors, index, and the last file.
        (disk / "ballast").write_bytes(bytes(shutil.disk_usage(disk).free - pages * _PAGE))
        assert main(words) == 1, pages
        assert [path.name for path in checkpoints.iterdir()] == ["step-00000004"]
        (disk / "ballast").unlink()
    shutil.copytree(disk / "run", Path(config).with_name("run"))
