"""`Policy.predict`, in Stable-Baselines3's own evaluation."""

from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv

from fastdt import Policy
from tests.episodes import SMALL, random_checkpoint
from tests.spaces import ACTIONS, OBSERVATIONS, checkpoint_for, samples

FLAT_DICT = gymnasium.spaces.Dict(a=OBSERVATIONS["grey"], b=OBSERVATIONS["discrete"])


class Scripted(gymnasium.Env):
    """Each episode shows the same observations, and pays the sum of the action's values."""

    def __init__(self, observed, allowed, length):
        self.observation_space, self.action_space = observed, allowed
        self.script = samples(observed, length + 1)

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return self.script[0], {}

    def step(self, action):
        assert np.shape(action) == self.action_space.shape
        self.step_count += 1
        ended = self.step_count == len(self.script) - 1
        return self.script[self.step_count], float(np.sum(action)), ended, False, {}


@pytest.mark.filterwarnings("ignore:act was given no reward")
@pytest.mark.parametrize(("n_envs", "num_envs"), [(1, None), (1, 1), (3, 3), (2, 5)])
@pytest.mark.parametrize(
    ("observed", "allowed"),
    [
        (OBSERVATIONS["matrix"], ACTIONS["vector"]),
        (OBSERVATIONS["discrete"], ACTIONS["shifted"]),
        (OBSERVATIONS["blackjack"], ACTIONS["multi_discrete"]),
        (FLAT_DICT, ACTIONS["binary"]),
    ],
)
def test_evaluate_policy_gets_the_returns_of_act(observed, allowed, n_envs, num_envs):
    checkpoint = checkpoint_for(observed, allowed, sample=True)
    envs = [Scripted(observed, allowed, 6 + i) for i in range(n_envs)]
    returns, lengths = evaluate_policy(
        Policy(checkpoint, num_envs=num_envs),
        DummyVecEnv([lambda env=env: env for env in envs]),
        2 * n_envs,
        return_episode_rewards=True,
        warn=False,
    )
    for achieved, length in zip(returns, lengths, strict=True):
        greedy = Policy(replace(checkpoint, acting=replace(checkpoint.acting, sample=False)))
        expected = sum(np.sum(greedy.act(obs, 0)) for obs in samples(observed, length))
        assert achieved == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("num_envs", [None, 2])
def test_one_observation_masks_and_sampling(num_envs):
    spec = replace(SMALL, head="categorical", return_token=False)
    policy = Policy(random_checkpoint(spec, sample=True), num_envs=num_envs, seed=0)

    def choices(**options):
        answers = [policy.predict(np.zeros(5), "kept", [True], **options) for _ in range(200)]
        assert {(action.shape, state) for action, state in answers} == {((), "kept")}
        return {int(action) for action, _ in answers}

    assert len(choices()) > 1 == len(choices(deterministic=True))
    assert choices(action_masks=[False, False, True]) == {2}
    with pytest.raises(ValueError, match="load the policy with num_envs=4"):
        policy.predict(np.zeros((4, 5)))
