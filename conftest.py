"""The tests run in one worker process for each core, and each worker computes on one thread."""

import os

import pytest

from kinoloom.runtime.machine import cores

# PyTorch reads this when it loads. Two workers with two threads each on two cores are ten times slower.
os.environ["OMP_NUM_THREADS"] = "1"

MAX_WORKERS = 8
"""Each worker loads PyTorch and starts processes of its own, so more of them would exhaust the memory."""


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """xdist would count physical cores, which is one on many virtual machines with two."""
    return min(cores(), MAX_WORKERS)


def pytest_addoption(parser):
    parser.addoption(
        "--require-browser", action="store_true", help="fail, not skip, where Chromium is missing"
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--require-browser"):
        reason = str(report.longrepr)
        if "Chromium" in reason or "playwright" in reason:
            report.outcome, report.longrepr = "failed", reason
    return report
