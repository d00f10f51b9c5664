"""What the methods that relabel goals share: their checks, their rule and their target."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fastdt.checkpoint import Checkpoint
from fastdt.data import TrajectoryBuffer
from fastdt.data.arrays import Array
from fastdt.spec import Space
from fastdt.spec.spaces import ACHIEVED, DESIRED, sensors
from fastdt.training.parts.config import GoalConfig, hindsight_of
from fastdt.training.parts.steps import affordable

_SAMPLED_STEPS = 4096
# Rounding may put this share of the steps on the other side of the tolerance.
_MOST_MISMATCHES = 0.002


def check_has_goals(observed: Sequence[Space], owner: str) -> None:
    shapes = {space.name: space.shape for space in sensors(observed)}
    if ACHIEVED not in shapes or shapes[ACHIEVED] != shapes.get(DESIRED):
        raise ValueError(
            f"{owner} has no goals: its observations must be dicts with "
            f"{ACHIEVED!r} and {DESIRED!r}, of one shape, which are not images"
        )


def check_rule_fits(data: TrajectoryBuffer, config: GoalConfig) -> None:
    """Relabelling by another rule than the environment's would quietly teach another task."""
    check_has_goals(data.layout.observation_spaces, "the dataset")
    if not data.has_rewards:  # Then only actions are cloned, and no rule matters.
        return
    steps = data.sample_transitions(affordable(data, _SAMPLED_STEPS), normalize=False, seed=0)
    columns = data.layout.columns
    gaps = steps.next_observations[:, columns[ACHIEVED]] - steps.observations[:, columns[DESIRED]]
    distances = np.linalg.norm(gaps, axis=1)
    reached = distances <= (config.goal_tolerance or 0)
    rules = {"sparse": reached - 1.0, "success": reached * 1.0, "dense": -distances}
    rule = rules[config.goal_reward]
    if (wrong := ~np.isclose(rule, steps.rewards, 1e-3, 1e-4)).mean() > _MOST_MISMATCHES:
        at = wrong.argmax()
        raise ValueError(
            f"a step that ended {distances[at]:.3g} from its goal earned {steps.rewards[at]:.3g}, "
            f"but goal_reward={config.goal_reward!r} with goal_tolerance={config.goal_tolerance} "
            f"gives {rule[at]:.3g}. Set these two to the environment's"
        )
    ends = reached.any() and steps.terminated[reached].mean() > 0.5
    if reached.any() and ends != config.goal_ends_episode:
        raise ValueError(
            f"episodes {'end' if ends else 'go on'} at their goal, "
            f"so set goal_ends_episode to {str(ends).lower()}"
        )


def relabelled_returns(data: TrajectoryBuffer, config: GoalConfig) -> Array:
    """A sample of the returns-to-go that training will see."""
    count = affordable(data, _SAMPLED_STEPS)
    windows = data.sample(count, 1, normalize=False, hindsight=hindsight_of(config), seed=0)
    return windows.returns_to_go.astype(float)


def with_relabelled_target(
    start: Checkpoint, data: TrajectoryBuffer, config: GoalConfig
) -> Checkpoint:
    """Takes the default target from relabelled returns, as the stored ones are for other goals."""
    if start.acting.delayed_rewards:
        raise ValueError("goals cannot be relabelled for a checkpoint with delayed_rewards")
    returns = relabelled_returns(data, config)
    acting = replace(start.acting, dataset_best_return=returns.max())
    if "target_return" not in config.given() and start.model.return_token:
        acting = replace(acting, target_return=float(np.quantile(returns, 0.9)))
    return replace(start, acting=acting)
