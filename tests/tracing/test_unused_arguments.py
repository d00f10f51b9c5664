"""An argument that grows with the episode does not stop tracing, unless the model reads it."""

import pytest
import torch

from fastdt import accelerate, explain
from tests.episodes import assert_close
from tests.tracing.test_accelerate import Small, calls

pytestmark = pytest.mark.filterwarnings("ignore:.*runs its own code")


class WithRewards(Small):
    def __init__(self, use):
        super().__init__()
        self.use = use

    def forward(self, returns, states, actions, timesteps, rewards=None):
        return self.use(self, super().forward(returns, states, actions, timesteps), rewards)


def guarded(self, result, rewards):
    try:
        return result + (len(rewards) > 12)
    except Exception:
        return result


def stored(self, result, rewards):
    self.rewards = rewards
    return result


USES = {
    "none": lambda self, result, rewards: result,
    "presence": lambda self, result, rewards: result + torch.is_tensor(rewards),
    "values": lambda self, result, rewards: result + rewards.sum(),
    "shape": lambda self, result, rewards: result + (rewards.shape[0] > 12),
    "guarded": guarded,
    "stored": stored,
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("by_keyword", [False, True])
@torch.no_grad()
def test_growing_rewards(use, by_keyword):
    plain, model = WithRewards(USES[use]), accelerate(WithRewards(USES[use]))
    for step, window in enumerate(calls(16)):
        rewards = torch.ones(step)
        args, kwargs = (window, {"rewards": rewards}) if by_keyword else ((*window, rewards), {})
        assert_close(model(*args, **kwargs), plain(*args, **kwargs))
        assert use != "stored" or model.rewards is rewards
    assert ("traced, with" in explain(model)) == (use in ("none", "presence"))


@torch.no_grad()
def test_a_growing_window_beside_a_fixed_argument_is_traced_once_it_slides():
    plain, model = WithRewards(USES["none"]), accelerate(WithRewards(USES["none"]))
    for window in calls(12):
        assert_close(model(*window, torch.ones(1)), plain(*window, torch.ones(1)))
    assert "traced, with" in explain(model)
