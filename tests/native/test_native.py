"""Runs the checks of the C++ core without Python, under sanitizers and on Arm."""

import numpy as np
import pytest

from fastdt.compiler.evaluator import Evaluator
from support.builds import built, launcher, run
from tests.compiler.random_programs import N_ACTIONS, STATE_SIZE
from tests.episodes import assert_close


def evaluated(program):
    evaluator, actions = Evaluator(program), [np.zeros(N_ACTIONS)]
    for _ in range(8):
        actions.append(evaluator.step(np.r_[actions[-1], 1, np.ones(STATE_SIZE)]))
    return np.ravel(actions[1:])


@pytest.mark.parametrize("configuration", ["address", "thread", "aarch64"])
def test_core(configuration, random_programs):
    output = run(*launcher(configuration), built("check", configuration), *random_programs)
    lines = ["buffer agrees", "training agrees", "beams agree", "threads agree"]
    if configuration == "aarch64":
        lines += ["neon kernels agree", "neon_dot kernels agree"]
    assert all(line in output for line in lines)
    printed = [line.split()[1:] for line in output.splitlines() if line.startswith("actions")]
    assert_close(np.array(printed, float), list(map(evaluated, random_programs.values())))
