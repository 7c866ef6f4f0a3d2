import pytest
from simulators import Simulator, write_libero, write_rlbench


@pytest.fixture
def simulator():
    return Simulator


@pytest.fixture
def raw(tmp_path):
    return write_rlbench(tmp_path / "raw")


@pytest.fixture
def libero(tmp_path):
    return write_libero(tmp_path / "libero_dataset")
