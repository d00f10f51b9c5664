import pytest

from fastdt.engines import cpu
from tests.compiler.random_programs import check_random_program


@pytest.mark.parametrize("seed", range(200))
def test_the_cpu_runs_any_valid_program(seed, monkeypatch):
    check_random_program(seed, monkeypatch, cpu)
