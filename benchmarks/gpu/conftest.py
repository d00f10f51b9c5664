from collections.abc import Iterator
from contextlib import closing

import pytest
import torch

from benchmarks.gpu.rehearsal import REHEARSAL


@pytest.fixture(autouse=True)
def _gpu(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    """Without a GPU, a rehearsal and the untimed tests get a fake one."""
    if torch.cuda.is_available():
        yield
        return
    if "benchmark" in request.fixturenames and not REHEARSAL:
        pytest.skip("needs a GPU")
    pytest.importorskip("triton")
    from support.fake_gpu import FakeCuda, skip_checks_at_load
    from support.watch import patched_once

    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    skip_checks_at_load(monkeypatch)
    with patched_once(monkeypatch), closing(FakeCuda(monkeypatch)):
        yield
