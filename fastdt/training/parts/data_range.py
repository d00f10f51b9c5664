"""Each observation channel's range in the training data, which a running policy checks."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fastdt.checkpoint import Checkpoint
from fastdt.data import TrajectoryBuffer
from fastdt.data.arrays import Array
from fastdt.spec import UNBOUNDED, Space
from fastdt.spec.spaces import sensor_channels, sensors
from fastdt.training.parts import channels, steps
from fastdt.training.parts.config import RunConfig


def stored(policy: Checkpoint) -> Array | None:
    """[2, channels]: the lows and the highs."""
    acting = policy.acting
    if not (acting.data_low and acting.data_high):
        return None
    size = len(sensor_channels(acting.observation_spaces(policy.model)))
    return np.array([np.resize(side, size) for side in (acting.data_low, acting.data_high)])


def storing(policy: Checkpoint, span: Array | None) -> Checkpoint:
    low, high = (None, None) if span is None else map(tuple, span.clip(-UNBOUNDED, UNBOUNDED))
    return replace(policy, acting=replace(policy.acting, data_low=low, data_high=high))


def unchecked(policy: Checkpoint) -> Checkpoint:
    """The policy without out-of-range warnings, which exploring or early training would set off.

    It gets an unbounded range, since a policy with none infers one from its normalisation.
    """
    if not sensors(policy.acting.observation_spaces(policy.model)):
        return policy
    return storing(policy, np.array([[-UNBOUNDED], [UNBOUNDED]]))


def surveyed(policy: Checkpoint, data: TrajectoryBuffer, config: RunConfig) -> Array | None:
    """The policy's range, widened to all the data but its outliers. Images have none."""
    observed = policy.acting.observation_spaces(policy.model)
    if not sensors(observed):
        return None
    found = channels.survey_states(data, observed, config)
    span, before = np.array([found.low, found.high]), stored(policy)
    return span if before is None else _covering(span, before)


def widened(
    span: Array, data: TrajectoryBuffer, n_newest: int, observed: Sequence[Space], config: RunConfig
) -> Array:
    """Takes in the newest episodes. A survey in every round would read the whole buffer."""
    first = max(data.n_episodes - n_newest, 0)
    rows = np.concatenate([span, *steps.sensor_rows(data, observed, first)], dtype=float)
    new, width = _covering(rows), span[1] - span[0]
    # Only a channel that reaches far beyond its range is worth sorting for outliers.
    for index in np.flatnonzero(abs(new - span).max(0) > width):
        column = rows[:, index]
        new[:, index] = _covering(span[:, index], column[~channels.is_outlier(column)])
    channels.share_goal_range(new[0], new[1], observed, config)
    return new


def _covering(*rows: Array) -> Array:
    joined = np.concatenate(rows)
    return np.array([joined.min(0), joined.max(0)])
