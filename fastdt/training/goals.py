"""What the methods that relabel goals share: their checks, their rule and their target."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fastdt.checkpoint import Checkpoint
from fastdt.data import Hindsight, TrajectoryBuffer
from fastdt.data.arrays import Array
from fastdt.spec import Shape
from fastdt.training.config import TrainConfig

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
_SAMPLED_STEPS = 4096
_ON_THE_EDGE = 0.002  # the share of steps that rounding may put on the goal's other side


def hindsight_of(config: TrainConfig) -> Hindsight | None:
    return config.hindsight and Hindsight(
        config.hindsight,
        config.hindsight_share,
        config.goal_tolerance,
        config.goal_reward,
        config.goal_ends_episode,
    )


def check_env_has_goals(space: object, env: str | None) -> None:
    parts = space if isinstance(space, Mapping) else {}  # as Gymnasium's Dict is
    _check_has_goals({key: part.shape or () for key, part in parts.items()}, str(env))


def check_rule_fits(data: TrajectoryBuffer, config: TrainConfig) -> None:
    """Relabelling by another rule than the environment's would quietly teach another task."""
    _check_has_goals({key.name: key.shape for key in data.layout.observation_keys}, "the dataset")
    steps, columns = (
        data.sample_transitions(_SAMPLED_STEPS, normalize=False, seed=0),
        data.layout.columns,
    )
    gaps = steps.next_observations[:, columns[ACHIEVED]] - steps.observations[:, columns[DESIRED]]
    distances = np.linalg.norm(gaps, axis=1)
    reached = distances <= (config.goal_tolerance or 0)
    rule = {"sparse": reached - 1.0, "success": reached * 1.0, "dense": -distances}[
        config.goal_reward
    ]
    if (wrong := ~np.isclose(rule, steps.rewards, 1e-3, 1e-4)).mean() > _ON_THE_EDGE:
        at = wrong.argmax()
        raise ValueError(
            f"a step that ended {distances[at]:.3g} from its goal earned {steps.rewards[at]:.3g}, "
            f"but goal_reward={config.goal_reward!r} with goal_tolerance={config.goal_tolerance} "
            f"gives {rule[at]:.3g}. Set these two to the environment's"
        )
    if (
        reached.any()
        and (ends := steps.terminated[reached].mean() > 0.5) != config.goal_ends_episode
    ):
        raise ValueError(
            f"episodes {'end' if ends else 'go on'} at their goal, "
            f"so set goal_ends_episode to {str(ends).lower()}"
        )


def relabelled_returns(data: TrajectoryBuffer, config: TrainConfig) -> Array:
    """A sample of the returns-to-go that training will see."""
    windows = data.sample(
        _SAMPLED_STEPS, 1, normalize=False, hindsight=hindsight_of(config), seed=0
    )
    return windows.returns_to_go.astype(float)


def with_relabelled_target(
    start: Checkpoint, data: TrajectoryBuffer, config: TrainConfig
) -> Checkpoint:
    """The stored returns are for goals that the data did not pursue, so they set no default."""
    if start.acting.delayed_rewards:
        raise ValueError("goals cannot be relabelled for a checkpoint with delayed_rewards")
    returns = relabelled_returns(data, config)
    acting = replace(start.acting, dataset_best_return=returns.max())
    if config.target_return is None and start.model.return_token:
        acting = replace(acting, target_return=float(np.quantile(returns, 0.9)))
    return replace(start, acting=acting)


def _check_has_goals(shapes: Mapping[str, Shape], owner: str) -> None:
    if ACHIEVED not in shapes or shapes[ACHIEVED] != shapes.get(DESIRED):
        raise ValueError(
            f"{owner} has no goals: its observations must be dicts with "
            f"{ACHIEVED!r} and {DESIRED!r}, of one shape"
        )
