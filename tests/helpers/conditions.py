"""Runs a command under bad conditions, in a process of its own: only that process sees what it mounts."""

import ctypes
import importlib
import os
import shutil
import sys
import traceback
from contextlib import ExitStack, contextmanager
from pathlib import Path

CANNOT_MOUNT = 77
PROGRAMS = {"episodes": "kinoloom.data_io.cli", "train": "kinoloom.train.cli"}

_NEW_USER, _NEW_MOUNTS = 0x10000000, 0x20000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 1, 32, 1 << 12, 1 << 14, 1 << 18
_PAGE = 4096


def _mount(source, target, kind, flags, options=None):
    if ctypes.CDLL(None).mount(source, os.fsencode(target), kind, ctypes.c_ulong(flags), options):
        os._exit(CANNOT_MOUNT)


def _own_mounts():
    libc, user, group = ctypes.CDLL(None), os.getuid(), os.getgid()
    if not hasattr(libc, "unshare") or libc.unshare(_NEW_USER | _NEW_MOUNTS):
        os._exit(CANNOT_MOUNT)
    try:
        for name, text in {"setgroups": "deny", "uid_map": f"0 {user} 1", "gid_map": f"0 {group} 1"}.items():
            Path("/proc/self", name).write_text(text)
    except OSError:
        os._exit(CANNOT_MOUNT)
    _mount(b"none", "/", None, _RECURSIVE | _PRIVATE)


def _make_read_only(folder):
    """Permissions would not stop root."""
    kept = os.statvfs(folder).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
    _mount(os.fsencode(folder), folder, None, _BIND)
    _mount(b"none", folder, None, _BIND | _REMOUNT | _READ_ONLY | kept)


@contextmanager
def _nearly_full(folder, free_pages):
    """The folder's files lie on a small disk meanwhile."""
    stash = shutil.copytree(folder, f"{folder}.stash")
    _mount(b"tmpfs", folder, b"tmpfs", 0, b"size=8m")
    shutil.copytree(stash, folder, dirs_exist_ok=True)
    with Path(folder, "ballast").open("wb", buffering=0) as ballast:
        Path(folder, "ballast").unlink()
        ballast.write(bytes(shutil.disk_usage(folder).free - free_pages * _PAGE))
        yield
    shutil.rmtree(stash)
    shutil.copytree(folder, stash)
    ctypes.CDLL(None).umount2(os.fsencode(folder), 2)
    shutil.rmtree(folder)
    Path(stash).rename(folder)


def _signal_at(moments):
    """Each is (audit event, part of its first argument, signal), and follows the one before.

    As from a terminal, the signal goes to the whole process group.
    """
    moments, own = list(moments), os.getpid()

    def hook(event, arguments):
        if moments and event == moments[0][0] and moments[0][1] in str(arguments[0]) and os.getpid() == own:
            os.killpg(0, moments.pop(0)[2])

    sys.addaudithook(hook)


def run(words, folder, stdout, read_only=(), full=None, free_pages=0, signals=()):
    status = 1
    try:
        os.chdir(folder)
        os.dup2(os.open(stdout, os.O_WRONLY | os.O_CREAT), 1)
        main, sys.argv = importlib.import_module(PROGRAMS[words[0]]).main, words
        with ExitStack() as stack:
            if read_only or full:
                _own_mounts()
            for each in read_only:
                _make_read_only(each)
            if full:
                stack.enter_context(_nearly_full(full, free_pages))
            _signal_at(signals)
            try:
                status = main()
            except SystemExit as end:
                status = end.code
            except BaseException:
                traceback.print_exc()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)
