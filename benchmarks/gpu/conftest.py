from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import pytest
import torch

from benchmarks.gpu.rehearsal import REHEARSAL


@pytest.fixture(autouse=True)
def _gpu(monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    monkeypatch.setattr("benchmarks.turns.TURN_SECONDS", 0.25)  # steps are short here
    if not REHEARSAL:
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        yield
        return
    from tests.kernels.fake_gpu import FakeCuda, skip_checks_at_load
    from tests.kernels.watch import patched_once

    monkeypatch.setattr("benchmarks.turns.N_ROUNDS", 1)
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
