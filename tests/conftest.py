import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.register_assert_rewrite("command_table", "scene")


@pytest.fixture(scope="session")
def lab_site(tmp_path_factory):
    """A folder into which `examples/lab` is installed."""
    site, example = tmp_path_factory.mktemp("site"), Path(__file__).parents[1] / "examples/lab"
    install = ["pip", "install", "--quiet", "--no-deps", "--python", sys.executable, "--target", site]
    subprocess.run([os.environ.get("UV", "uv"), *install, example], cwd=site, check=True)
    return site


@pytest.fixture
def lab(lab_site, monkeypatch):
    """This process and those that it starts find `examples/lab`, and train on the CPU."""
    monkeypatch.syspath_prepend(lab_site)
    monkeypatch.setenv("PYTHONPATH", str(lab_site), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if Path("/sys/class/net/lo").exists() else "lo0")
