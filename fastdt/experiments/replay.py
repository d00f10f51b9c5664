"""Gives a policy logged episodes step by step, and collects the actions that it would take."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fastdt.checkpoint import Checkpoint
from fastdt.data import TrajectoryBuffer
from fastdt.data.arrays import Array, Parts, as_parts, take_rows
from fastdt.policy import Policy
from fastdt.spec import Space
from fastdt.spec.spaces import sensors, with_columns
from fastdt.training.parts.matching import ColumnOrder, policy_columns
from fastdt.training.parts.steps import side_by_side

MOST_ENVS = 64
_MOST_VALUES = 2**28  # of the observations that are unpacked at once


class Replayed(NamedTuple):
    """Episodes laid end to end, in raw units."""

    predicted: Array  # [steps, action size]
    logged: Array
    lengths: Array  # [episodes]


def replay(
    policy: Policy,
    data: TrajectoryBuffer,
    episodes: Array,
    target_return: float | None,
    advance: Callable[[int], None],
) -> Replayed:
    """The history holds the logged actions and rewards. `advance` is told of the steps done.

    Without a `target_return`, each episode is asked for the return that it had, as in training.
    """
    checkpoint, (all_lengths, returns, _) = policy.checkpoint, data.episodes
    acting, space = checkpoint.acting, checkpoint.acting.action_space_for(checkpoint.model)
    predicted, logged = [], []
    for batch in _batches(episodes, all_lengths, policy):
        observations, actions, rewards = _laid_out(data, batch, checkpoint)
        lengths, ids = all_lengths[batch], np.arange(len(batch))
        targets = returns[batch] if target_return is None else target_return
        policy.reset(
            targets if checkpoint.model.return_token and not checkpoint.plans else None,
            horizon=lengths if acting.horizon else None,
            env_ids=ids,
        )
        starts, chosen = lengths.cumsum() - lengths, np.empty_like(actions)
        executed = actions  # Training, too, sees them within the policy's limits.
        if not space.all_choices:
            executed = np.clip(actions, acting.action_low, acting.action_high)
        for step in range(lengths.max()):
            going = ids[lengths > step]
            rows = starts[going] + step
            obs = take_rows(observations, rows)
            chosen[rows] = policy.act(
                obs.get("", obs),
                rewards[rows - 1] if step and data.has_rewards else None,
                executed=executed[rows - 1].reshape(-1, *space.shape) if step else None,
                env_ids=going,
            ).reshape(len(rows), -1)
            advance(len(rows))
        predicted.append(chosen)
        logged.append(actions)
    return Replayed(np.concatenate(predicted), np.concatenate(logged), all_lengths[episodes])


def _batches(episodes: Array, lengths: Array, policy: Policy) -> Iterator[Array]:
    most_steps = _MOST_VALUES // policy.checkpoint.model.state_size
    while len(episodes):
        fitting = lengths[episodes[: policy.num_envs]].cumsum() <= most_steps
        batch, episodes = np.split(episodes, [max(int(fitting.sum()), 1)])
        yield batch


def _laid_out(
    data: TrajectoryBuffer, indices: Array, checkpoint: Checkpoint
) -> tuple[Parts, Array, Array]:
    """These episodes' observations, actions [steps, size] and rewards, as the policy takes them."""
    acting, episodes = checkpoint.acting, [data.episode(index) for index in indices]
    each = [take_rows(as_parts("observations", x[0]), slice(len(x.rewards))) for x in episodes]
    parts = {key: np.concatenate([own[key] for own in each]) for key in each[0]}
    spaces = acting.observation_spaces(checkpoint.model)
    observed, acted = policy_columns(data, checkpoint)
    observations = _as_spaces(parts, spaces, observed)
    actions = side_by_side([np.concatenate([episode.actions for episode in episodes])])[:, acted]
    actions = actions.astype(np.int64 if checkpoint.model.head == "categorical" else np.float32)
    return observations, actions, np.concatenate([episode.rewards for episode in episodes])


def _as_spaces(parts: Parts, spaces: Sequence[Space], order: ColumnOrder) -> Parts:
    """The values outside images go by their position, once that is the policy's `order`."""
    arrays = {space.name: parts[space.name] for space in spaces if space.kind == "image"}
    if others := sensors(spaces):
        values = side_by_side([x for name, x in parts.items() if name not in arrays])[:, order]
        arrays |= {space.name: values[:, columns] for space, columns in with_columns(others)}
    return {x.name: arrays[x.name].reshape(len(arrays[x.name]), *x.shape) for x in spaces}
