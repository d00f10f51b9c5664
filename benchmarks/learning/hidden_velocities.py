"""Hopper from its positions alone, with a context of 20. The control has a context of 1."""

from typing import Any, NamedTuple

from benchmarks.learning.common import trained
from benchmarks.learning.locomotion import N_TESTS, RECIPES, generated, hopper_return
from fastdt import Policy, TrajectoryBuffer

N_POSITIONS = 5  # The six velocities follow them.


class SeeingPositions(NamedTuple):
    policy: Policy

    def act(self, obs: Any, reward: Any, **keywords: Any) -> Any:
        return self.policy.act(obs[:, :N_POSITIONS], reward, **keywords)


def run(seed: int) -> dict[str, float]:
    full = generated("hopper", "expert", 200_000, seed)
    data = TrajectoryBuffer(full.n_steps)
    for observations, *rest in map(full.episode, range(full.n_episodes)):
        data.add_episode(observations[:, :N_POSITIONS], *rest)

    def mean_return(context: int, batch_size: int) -> float:
        settings = {"context": context, "batch_size": batch_size, "seed": seed}
        checkpoint = trained(data, config=RECIPES / "paper_model.toml", **settings)
        return hopper_return(SeeingPositions(Policy(checkpoint, num_envs=N_TESTS)), N_TESTS, seed)

    # Both learn from the same number of steps in each update.
    score, control = mean_return(20, 64), mean_return(1, 20 * 64)
    return {"score": score, "control": control, "data_mean": full.episodes.returns.mean()}
