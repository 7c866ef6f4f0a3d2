"""A user's folder with an input for every command, and what any command must leave it like."""

import hashlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
from conditions import CANNOT_MOUNT, PROGRAMS
from forker import PATIENCE_S, until

_LINGER_S = 60
_FAILURE = re.compile(r"(episodes|train)( \w+)?: ")
_SERVING = re.compile(r"Ctrl-C stops it")
_UNFINISHED = re.compile(r"partial|\.tmp")


@dataclass
class Outcome:
    status: int
    said: str
    printed: str

    def message(self, status, *parts):
        """The one line that a failure ends with."""
        lines = self.said.splitlines()
        assert self.status == status, self.said
        assert [line for line in lines if _FAILURE.match(line)] == lines[-1:] != []
        assert all(str(part) in lines[-1] for part in parts), lines[-1]
        assert ";" in lines[-1] or status > 128, f"no remedy in: {lines[-1]}"
        assert not _UNFINISHED.search(lines[-1]), f"names a file that is gone: {lines[-1]}"
        return lines[-1]


class Scene:
    def __init__(self, folder, stock, forker, name):
        """`name` is that of the folder which holds the rest."""
        self.home, self.stock, self._forker = folder / name, stock, forker
        self._stdout = folder / "stdout"
        self.inputs, self.outputs, self.cache = (self.home / each for each in ("in", "out", "cache"))
        for each in (self.inputs, self.outputs, self.cache):
            each.mkdir(parents=True)
        self.environment = {"XDG_CACHE_HOME": str(self.cache)}

    def take(self, kind, name=None):
        """A copy of one of the stock's inputs."""
        source = self.stock / kind
        copy = shutil.copytree if source.is_dir() else shutil.copy
        return Path(copy(source, self.inputs / (name + source.suffix if name else kind)))

    def start(self, words, **conditions):
        self._stdout.write_text("")
        given = {"words": list(map(str, words)), "folder": self.home, "stdout": self._stdout} | conditions
        first = f"import conditions, json; conditions.run(**json.loads({json.dumps(given, default=str)!r}))"
        return self._forker.start([], first=first, **self.environment)

    def run(self, words, **conditions):
        """A server gets Ctrl-C once it is up."""
        process = self.start(words, **conditions)
        until(lambda: process.poll() is not None or _SERVING.search(process.output))
        process.signal(signal.SIGINT)
        return self.ended(process)

    def run_afresh(self, words, first="", **environment):
        """In a new interpreter, as the installed script does. `first` is code to run before."""
        code = f"{first}\nfrom {PROGRAMS[words[0]]} import main\nraise SystemExit(main())"
        done = subprocess.run(
            [sys.executable, "-c", code, *words[1:]],
            cwd=self.home,
            env=self._forker.environment | self.environment | environment,
            capture_output=True,
            encoding="utf-8",
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            timeout=PATIENCE_S,
        )
        return self.tidy(Outcome(done.returncode, done.stderr, done.stdout))

    def ended(self, process):
        if process.wait() == CANNOT_MOUNT:
            pytest.skip("this machine lets no process mount a disk of its own")
        return self.tidy(Outcome(process.wait(), process.output, self._stdout.read_text()))

    def tidy(self, outcome):
        assert not re.search(r"Traceback|Exception|Warning|Error\b", outcome.said), outcome.said
        assert "\x1b" not in outcome.said + outcome.printed
        deadline = time.monotonic() + _LINGER_S
        while strays := self._processes():
            assert time.monotonic() < deadline, f"still running: {strays}"
            time.sleep(0.01)
        assert not [path for path in self.home.rglob("*") if _UNFINISHED.search(path.name)], outcome.said
        return outcome

    def _processes(self):
        """Ranks and workers may leave the command's process group, but they keep its working folder."""
        found = []
        for each in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if (each / "cwd").readlink() == self.home:
                    found.append((each / "cmdline").read_bytes())
        return found


def contents(folder):
    return {
        os.path.relpath(path, folder): path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest()
        for path in folder.rglob("*")
    }
