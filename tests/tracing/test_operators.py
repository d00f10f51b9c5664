"""Forms of PyTorch's operators that the random models do not have."""

import pytest
import torch
from torch.nn import functional

import fastdt
from tests.episodes import assert_close
from tests.tracing.models import play
from tests.tracing.test_accelerate import Small, calls
from tests.tracing.test_trace import SIZES

OPERATORS = {
    "unbatched max pool": lambda x: functional.max_pool2d(x.view(-1, 4, 4), 3, 1, 1).view_as(x),
    "unbatched mean pool": lambda x: functional.avg_pool2d(x.view(-1, 4, 4), 3, 1, 1).view_as(x),
    "sum as integers": lambda x: x * x.sum(-1, keepdim=True, dtype=torch.int64).sin(),
    "cumsum as integers": lambda x: x + x.cumsum(-1, dtype=torch.int64),
    "scatter of infinity": lambda x: x.scatter(-1, x.argmax(-1, True), -torch.inf).exp(),
    "argmin": lambda x: x + x.argmin(-1, keepdim=True),
    "round": lambda x: x.round(),
    "round halves": lambda x: ((4 * x).floor() / 2).round(),
    "round to tenths": lambda x: x.round(decimals=1),
    "fmod": lambda x: x.fmod(0.7),
}


@pytest.mark.parametrize("name", OPERATORS)
@torch.no_grad()
def test_it_is_traced(name):
    model, episode = Small(lambda _, x: OPERATORS[name](x)), list(calls())
    actions = play(fastdt.trace(model, **SIZES), episode)
    assert_close(actions, [model(*window)[0, -1] for window in episode])


@pytest.mark.parametrize("column", range(3))
def test_a_maximum_keeps_a_nan(column):
    def forward(returns, states, *_):
        return (states + 100).log().amax(-1, keepdim=True)

    sizes = {"observation_shape": (3,), "n_actions": 1, "context": 1}
    policy = fastdt.trace(forward, **sizes, target_return=0)
    with pytest.raises(ValueError, match="overflowed"):
        policy.act([-200 * (i == column) for i in range(3)], 0)
