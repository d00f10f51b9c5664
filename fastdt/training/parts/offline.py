"""How the methods that learn from a dataset read it, and check their first policy against it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fastdt.checkpoint import Checkpoint
from fastdt.data import TrajectoryBuffer
from fastdt.data.arrays import Array
from fastdt.data.loading import Source
from fastdt.spec import ActingSpec, ModelSpec
from fastdt.training.parts import data_range, environment, goals, matching, specs
from fastdt.training.parts.config import DatasetConfig, reading_options
from fastdt.training.parts.held_out import Split, choose_held_out
from fastdt.training.run.learner import Setup
from fastdt.training.run.record import DataRecord, EpisodeHasher, episode_hashes


class Dataset(NamedTuple):
    """A reward function comes with the data, since a run's settings are stored in files."""

    source: Source | TrajectoryBuffer
    reward_function: Callable[..., Any] | None = None
    earlier: DataRecord | None = None  # of the run that made the policy to start from


def begin(
    setup: Setup[Any],
    dataset: Dataset,
    start: Checkpoint | None,
    new_policy: Callable[[ModelSpec, ActingSpec, TrajectoryBuffer], Checkpoint],
    without_rewards: str,
) -> tuple[Checkpoint, TrajectoryBuffer, Split]:
    """The policy to train, checked against the environment, and the episodes to train it on.

    The config has the groups `ValidationConfig` and `GoalConfig`. If there is no policy to `start`
    from, `new_policy` makes one from the specs that the data call for. `without_rewards` is the
    advice to give if the data have no rewards, and is empty if the policy needs none.
    """
    config, is_new = environment.with_policy_options(setup.config, start), start is None
    data = read(dataset, config, time_limit := environment.time_limit(config))
    if without_rewards:
        require_rewards(data, "this model", without_rewards)
    if config.best_fraction < 1:
        require_rewards(data, "best_fraction", "leave it out")
    record, hasher = setup.saved and setup.saved.data_record, EpisodeHasher(data)
    setup.resumed(data, None if record else hasher.add)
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
            matching.check_names_agree(data, start)
            start = specs.adapt(start, data, config)
        else:
            start = new_policy(*specs.derive_specs(data, envs, config), data)
        if config.hindsight:
            start = goals.with_relabelled_target(start, data, config)
        matching.check_data_fits(data, start)
        if envs:
            environment.check_fits(start, envs, f"the dataset does not fit {config.env_name}")
        specs.check_actions_fit(data, start, envs, config)
    kept = data.best(config.best_fraction) if config.best_fraction < 1 else data
    if not record:
        hashes = hasher.hashes()
        kept_hashes = hashes if kept is data else episode_hashes(kept)
        record = _new_record(hashes, kept_hashes, dataset, config, is_new, time_limit)
    setup.data_record = record
    data, split = kept, Split.of(record.held_out, kept.n_episodes)
    return data_range.storing(start, data_range.surveyed(start, data, config)), data, split


def _new_record(
    hashes: Array, kept: Array, dataset: Dataset, config: Any, is_new: bool, time_limit: int | None
) -> DataRecord:
    """From the hashes of all episodes, and of those that `best_fraction` has `kept`."""
    earlier = dataset.earlier
    seen_before = earlier.seen if earlier else hashes[:0]
    held_out = choose_held_out(kept, seen_before, config)
    return DataRecord(
        np.union1d(seen_before, np.delete(kept, held_out)),
        np.setdiff1d(hashes, kept),
        held_out,
        is_complete=earlier.is_complete if earlier else is_new,
        has_reward_function=dataset.reward_function is not None,
        env_time_limit=time_limit,
    )


def read(dataset: Dataset, config: DatasetConfig, time_limit: int | None) -> TrajectoryBuffer:
    own: dict[str, Any] = {"data_steps": config.data_steps, "rewards": dataset.reward_function}
    given = reading_options(vars(config)) | {name: x for name, x in own.items() if x is not None}
    if isinstance(source := dataset.source, TrajectoryBuffer):
        return matching.checked_buffer(source, given)
    steps = given.pop("data_steps", None)
    return TrajectoryBuffer.load(source, max_steps=steps, env_time_limit=time_limit, **given)


def require_rewards(data: TrajectoryBuffer, needed_by: str, otherwise: str) -> None:
    if not data.has_rewards:
        raise ValueError(
            f"{needed_by} needs rewards, but the dataset has none. Name a column that marks "
            f"success (--success), give a reward function (rewards= in Python), or {otherwise}"
        )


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
