import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from kinoloom.data_io import open_dataset
from kinoloom.data_io.parallel import Runner, split

SCRIPT = """
import functools, os, sys, time
from kinoloom.data_io import open_dataset
from kinoloom.data_io.parallel import Runner

def work(more_than_a_pipe_holds, dataset, shard):
    os.write(1, b"%d\\n" % os.getpid())
    time.sleep(100)

if __name__ == "__main__":
    try:
        function = functools.partial(work, bytes(1 << 20))
        Runner(open_dataset(sys.argv[1]), 2, processes=True).map("", function, [[0], [1], [2]], print)
    except (KeyboardInterrupt, OSError) as error:
        sys.exit(str(error) or "interrupted")
"""


def test_shards_cover_the_episodes_in_order():
    assert split(np.arange(5), np.array([5, 5, 0, 9, 1]), 10) == [[0, 1], [2, 3, 4]]
    assert split(np.arange(2), np.zeros(2, int), 10) == [[0, 1]]
    assert split(np.arange(0), np.arange(0), 10) == []


def test_results_merge_in_order_and_few_wait(v3):
    started, merged = [], []

    def work(dataset, shard):
        started.append(shard)
        time.sleep(0.05 * (shard == [0]))
        return shard[0]

    def merge(result):
        assert len(started) <= result + 4
        merged.append(result)

    with ThreadPoolExecutor(2) as pool:
        Runner(open_dataset(v3), 2, pool).map("", work, [[i] for i in range(30)], merge)
    assert merged == list(range(30))


def test_the_threads_of_an_executor_never_share_a_reader(v3):
    dataset, readers, together = open_dataset(v3), [], threading.Barrier(3)

    def work(dataset, shard):
        together.wait(30)
        return dataset

    with ThreadPoolExecutor(3) as pool:
        Runner(dataset, executor=pool).map("", work, [[0], [1], [2]], readers.append)
    assert len({id(reader) for reader in (dataset, *readers)}) == 4


@pytest.mark.parametrize("ending", ["ctrl-c", "parent killed", "worker killed"])
def test_processes_end_with_the_map(v3, tmp_path, ending):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    with subprocess.Popen(
        [sys.executable, script, v3],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as parent:
        workers = [int(parent.stdout.readline()) for _ in range(2)]
        if ending == "ctrl-c":
            os.killpg(parent.pid, signal.SIGINT)
        else:
            os.kill(parent.pid if ending == "parent killed" else workers[0], signal.SIGKILL)
        _, errors = parent.communicate(timeout=30)  # The pipes close only once every worker is gone.
    assert "Traceback" not in errors
    assert {"ctrl-c": "interrupted", "worker killed": "a worker died"}.get(ending, "") in errors
