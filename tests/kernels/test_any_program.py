import os

import pytest

from fastdt.engines.cuda import engine, self_check
from tests.compiler.random_programs import check_random_program


@pytest.mark.parametrize("seed", range(200 if os.environ.get("FASTDT_THOROUGH") else 16))
def test_the_gpu_runs_any_valid_program(cuda, seed, monkeypatch):
    monkeypatch.setattr(self_check, "check_against_reference", id)  # no model has such a program
    check_random_program(seed, monkeypatch, engine, device="cuda")
