"""These tests run on a GPU if there is one, and otherwise in Triton's interpreter."""

import sys
from contextlib import closing

import numpy as np
import pytest

from tests.kernels.twins import ON_GPU

collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]  # Triton has no build there


@pytest.fixture(autouse=True)
def _kernels(monkeypatch):
    if ON_GPU:
        yield
        return
    from support.watch import patched_once, watch_launches

    watch_launches(monkeypatch)
    with patched_once(monkeypatch), np.errstate(all="ignore"):  # masked lanes overflow harmlessly
        yield


@pytest.fixture
def full_cuda(monkeypatch):
    """Makes device="cuda" work, and gives the stand-in if there is no GPU."""
    if ON_GPU:
        yield None
        return
    from support.fake_gpu import FakeCuda

    with closing(FakeCuda(monkeypatch)) as fake:
        yield fake


@pytest.fixture
def cuda(full_cuda, monkeypatch):
    """The same, less the steps that a load takes, for which the interpreter is too slow."""
    if not ON_GPU:
        from support.fake_gpu import skip_checks_at_load

        skip_checks_at_load(monkeypatch)
    return full_cuda
