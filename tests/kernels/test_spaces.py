"""Cameras beside joints, discrete values and masks, from host arrays and from CUDA tensors."""

import numpy as np
import pytest

from fastdt import Policy
from fastdt.latency import synthetic_inputs
from tests.episodes import assert_close
from tests.kernels.test_tensors import TINY, resident

pytest.importorskip("gymnasium")
from tests.spaces import ACTIONS, OBSERVATIONS, checkpoint_for


@pytest.mark.parametrize(
    ("observed", "allowed"),
    [("robot", "multi_discrete"), ("discrete", "shifted"), ("grey", "matrix")],
)
def test_the_gpu_acts_as_the_cpu_does(cuda, observed, allowed):
    checkpoint = checkpoint_for(OBSERVATIONS[observed], ACTIONS[allowed], model=TINY)
    gpu, inputs = Policy(checkpoint, device="cuda", num_envs=2), synthetic_inputs(checkpoint, 2)
    discrete, n_actions = checkpoint.model.head == "categorical", checkpoint.model.n_actions
    for move in (np.asarray, resident):
        gpu.reset()
        cpu, executed = Policy(checkpoint, num_envs=2), None
        for step in range(3):
            obs, reward = next(inputs)
            mask = np.arange(2 * n_actions).reshape(2, -1) % 2 > 0 if discrete and step else None
            moved = {key: move(x) for key, x in obs.items()} if observed == "robot" else move(obs)
            given = {"executed": executed, "action_mask": mask}
            actions, executed = gpu.act(moved, reward, **given), cpu.act(obs, reward, **given)
            assert_close(actions.tolist(), executed)


def test_an_invalid_choice_on_the_gpu_is_reported_later(cuda):
    policy = Policy(
        checkpoint_for(OBSERVATIONS["discrete"], ACTIONS["shifted"], model=TINY), device="cuda"
    )
    for obs, mask, message in ((16, None, "not one of its choices"), (3, [0] * 3, "no choice")):
        assert policy.act(resident(obs), action_mask=mask).item() == -1
        with pytest.raises(ValueError, match=message):
            policy.reset()
