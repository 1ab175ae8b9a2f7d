"""A small synthetic data set and a small run, each created once."""

import pytest
from support import SMALL_OPTIONS, run_main, write_dataset

import train
from detector import Detector

try:
    from hypothesis import settings
except ImportError:  # a GPU host runs only test_cuda.py
    pass
else:
    settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60)
    settings.load_profile("quick")


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("sound") / "data")


@pytest.fixture(scope="session")
def run(data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs") / "run"
    assert run_main(train, data, "--out", directory, *SMALL_OPTIONS, "--steps", 60) == 0
    return directory


@pytest.fixture(scope="session")
def detector(run):
    return Detector.load(run, "cpu")
