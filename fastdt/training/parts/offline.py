"""How the methods that learn from a dataset read it, and check their first policy against it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

from fastdt.checkpoint import Checkpoint
from fastdt.data import TrajectoryBuffer
from fastdt.data.loading import Source
from fastdt.spec import ActingSpec, ModelSpec
from fastdt.training.parts import data_range, environment, goals, specs
from fastdt.training.parts.config import DatasetConfig
from fastdt.training.run.learner import Setup


def begin(
    setup: Setup[Any],
    dataset: Source | TrajectoryBuffer,
    start: Checkpoint | None,
    new_policy: Callable[[ModelSpec, ActingSpec, TrajectoryBuffer], Checkpoint],
) -> tuple[Checkpoint, TrajectoryBuffer]:
    """The policy to train and the episodes to train it on, checked against the environment.

    The config has the groups `DatasetConfig` and `GoalConfig`. If there is no policy to `start`
    from, `new_policy` makes one from the specs that the data call for.
    """
    config = environment.with_policy_options(setup.config, start)
    data = read(dataset, config)
    setup.resumed(data)
    if config.hindsight:
        setup.cleanup.enter_context(undiscounted(data, delayed_rewards=False))
        goals.check_rule_fits(data, config)
    with ExitStack() as stack:
        envs = None
        if config.env:
            from fastdt.envs import make_envs

            config = replace(config, env_options=environment.with_stated_options(config, data))
            envs = stack.enter_context(closing(make_envs(config.env, 1, 0, **config.env_options)))
        if start:
            start = specs.adapt(start, data, config)
        else:
            start = new_policy(*specs.derive_specs(data, envs, config), data)
        if config.hindsight:
            start = goals.with_relabelled_target(start, data, config)
        specs.check_data_fits(data, start.model, start.acting)
        if envs:
            environment.check_fits(start, envs, f"the dataset does not fit {config.env}")
        specs.check_actions_fit(data, start, envs)
    if config.best_fraction < 1:
        data = data.best(config.best_fraction)
    return data_range.storing(start, data_range.surveyed(start, data, config)), data


def read(dataset: Source | TrajectoryBuffer, config: DatasetConfig) -> TrajectoryBuffer:
    options: dict[str, Any] = {
        "max_steps": config.data_steps,
        "max_episode_steps": config.max_episode_steps,
        "discrete": config.discrete,
        "rename": {name: new or None for name, new in config.rename.items()} or None,
    }
    if not isinstance(dataset, TrajectoryBuffer):
        limit = environment.time_limit(config)
        return TrajectoryBuffer.load(dataset, env_time_limit=limit, **options)
    if any(value is not None for value in options.values()):
        raise ValueError(
            "data_steps, max_episode_steps, discrete and rename are for files, not buffers"
        )
    if dataset.n_episodes == 0:
        raise ValueError("the buffer holds no finished episode")
    return dataset


@contextmanager
def undiscounted(data: TrajectoryBuffer, delayed_rewards: bool) -> Iterator[None]:
    """Gives the user's buffer the returns-to-go that acting computes, and later restores it."""
    before: dict[str, Any] = {"discount": data.discount, "delayed_rewards": data.delayed_rewards}
    differs = before != {"discount": 1.0, "delayed_rewards": delayed_rewards}
    if differs:
        data.relabel_returns(delayed_rewards=delayed_rewards)
    try:
        yield
    finally:
        if differs:
            data.relabel_returns(**before)
