from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import pytest
import torch

from benchmarks.gpu.rehearsal import REHEARSAL


@pytest.fixture(autouse=True)
def _gpu(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    """Without a GPU, a rehearsal and the untimed tests get a fake one."""
    monkeypatch.setattr("benchmarks.harness.TURN_SECONDS", 0.25)  # steps are short here
    if torch.cuda.is_available():
        yield
        return
    if "benchmark" in request.fixturenames and not REHEARSAL:
        pytest.skip("needs a GPU")
    pytest.importorskip("triton")
    from support.fake_gpu import FakeCuda, skip_checks_at_load
    from support.watch import patched_once

    monkeypatch.setattr("benchmarks.harness.N_ROUNDS", 1)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    skip_checks_at_load(monkeypatch)
    with patched_once(monkeypatch), closing(FakeCuda(monkeypatch)):
        yield


@pytest.fixture
def conclude(request: pytest.FixtureRequest, benchmark: Any, report: list[str]) -> Callable:
    """Reports a case's summary and figures, and fails it if it has not `met` its targets."""

    def conclude(summary: str, met: bool = True, **figures: Any) -> None:
        benchmark.extra_info.update(figures, summary=summary)
        report.append(f"{request.node.name}: {summary}")
        if not (met or REHEARSAL):
            pytest.fail("target missed")

    return conclude
