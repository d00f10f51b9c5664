"""The programs in examples/ run as they stand, and do what they say."""

import runpy
from pathlib import Path

import pytest

from tests.experiments.modules import largest_difference

EXAMPLES = Path(__file__).parents[1] / "examples"

PROGRAMS = sorted({*EXAMPLES.glob("*.py")} - {EXAMPLES / "evaluate_with_ray.py"})  # see test_ray.py

# Each check gets the program's variables.
CHECKS = {
    "control_loop": lambda total, **_: total > 3000,
    "many_environments": lambda returns, targets, **_: (abs(returns / targets - 1) < 0.2).all(),
    "hindsight_buffer": lambda stored, relabelled, **_: (
        stored.rewards.max() == -1 and relabelled.rewards.max() == 0
    ),
    "trace_your_own_model": lambda difference, **_: difference < 1e-4,
    "validate_on_robot_logs": lambda validation, file, **_: (
        validation.held_out
        and (validation.policy < validation.previous_action / 3).all()
        and file.is_file()  # tests/native/test_installed.py gives it to the C example.
    ),
    "train_your_own_model": lambda model, result, **_: (
        result.loss < 0.05 and largest_difference(model, "runs/rotary", n_steps=60) < 1e-4
    ),
    "compare_seeds": lambda comparison, **_: (
        [(group.name, len(group.runs)) for group in comparison.groups]
        == [("runs/dt-*", 3), ("runs/cloning-*", 3)]
        and comparison.groups[0].low > comparison.groups[1].high
    ),
    "train_policy": lambda result, data_return, **_: result.mean_return > 2 * data_return,
    "accelerate_transformers": lambda original, accelerated, **_: accelerated.allclose(
        original, rtol=0, atol=1e-5
    ),
}


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda path: path.stem)
def test_example(program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert CHECKS[program.stem](**runpy.run_path(str(program), run_name="__main__"))
    assert len(program.read_text("utf-8").splitlines()) < 60
    assert f"({program.name})" in (EXAMPLES / "README.md").read_text("utf-8")
