"""Constant channels and outliers, for which a mean and a standard deviation are the wrong units."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fastdt.checkpoint import Checkpoint
from fastdt.data import TrajectoryBuffer
from fastdt.data.arrays import Array, column_range
from fastdt.spec import UNBOUNDED, ModelSpec, Space
from fastdt.spec.spaces import ACHIEVED, DESIRED, sensor_channels, sensors, with_columns
from fastdt.training.parts import steps
from fastdt.training.parts.config import RoundsConfig, RunConfig, hindsight_of
from fastdt.training.parts.spaces import feature_columns

_ROUNDING = 8 * np.finfo(np.float32).eps  # A range below this share of the values is constant.
_RESIDUE = 1e-12  # Rounding in float64 can turn a zero into this much.
_TINY = 1e-5  # A range this small, or this share of the values, may be accumulated rounding.
_FAR = 20  # An outlier lies this many times as far from the median as 99% of the distinct values.
_RARE = 0.001  # A value is rare if it occurs in at most this share of the steps.
_SMALLEST_SENTINEL = 99  # Missing values are often marked by 99, 255, -9999 and the like.
_LEAST_GOAL_SPREAD = 0.1  # No value of a goal gets less than this share of the largest std.
_SAMPLED_STEPS = 2**14
_MOST_NAMED = 20


class Channels(NamedTuple):
    """Statistics over all steps, for each value (channel) of an observation or an action."""

    low: Array  # The range leaves the outliers out.
    high: Array
    outliers: dict[int, Array]  # by channel, for those that have any
    moments: dict[int, tuple[float, float]]  # the mean and std of those channels' other values
    discrete: Array  # An observation's choices are neither scaled nor clipped, whatever they hold.

    @property
    def constant(self) -> Array:
        return _within_rounding(self.low, self.high) & ~self.discrete

    @property
    def middle(self) -> Array:
        """It is exact in float32, so that training and acting subtract the same number."""
        return ((self.low + self.high) / 2).astype(np.float32).astype(float)


def survey(sample: Array, episodes: Callable[[], Iterator[Array]], discrete: Array) -> Channels:
    """Reads every step, since a sample would take a rare event's flag for a constant.

    The sample and each episode are [steps, channels].
    """
    low, high = (side.astype(float) for side in column_range(sample))
    for rows in episodes():
        least, most = column_range(rows)
        low, high = np.minimum(low, least), np.maximum(high, most)
    channels = Channels(low, high, {}, {}, discrete)

    # Only the channels that reach far beyond the sample are worth sorting in full.
    near_low, near_high = np.array([_near_range(column) for column in sample.T]).T
    suspects = np.flatnonzero(
        ((low < near_low) | (high > near_high)) & ~channels.constant & ~discrete
    )
    if len(suspects):
        columns = np.concatenate([rows[:, suspects] for rows in episodes()]).T
        for index, column in zip(suspects.tolist(), columns, strict=True):
            if (far := is_outlier(column)).any():
                rest = column[~far].astype(float)
                low[index], high[index] = rest.min(), rest.max()
                channels.outliers[index] = column[far]
                channels.moments[index] = rest.mean(), rest.std()
    return channels


def is_outlier(column: Array) -> Array:
    """Values far from all the others, if they are rare or look like a sentinel."""
    low, high = _near_range(column)
    far = (column < low) | (column > high)
    if not _is_rare(int(far.sum()), len(column)):  # A noisy switch's two levels are not outliers.
        far &= np.abs(column) >= _SMALLEST_SENTINEL
    # If the other values are constant, the far ones are the channel's only signal.
    return far & ~_within_rounding(column[~far].min(), column[~far].max())


def action_range(
    data: TrajectoryBuffer, wanted: Sequence[bool] | Array, names: Sequence[str] = ()
) -> tuple[Array, Array]:
    """The data's own bounds, for the dimensions `wanted`. A few outliers lie beyond them."""
    sample = steps.side_by_side([steps.sampled(data, _SAMPLED_STEPS).actions])
    channels = survey(sample, lambda: steps.action_rows(data), np.zeros(sample.shape[1], bool))
    for index, values in channels.outliers.items():
        if not wanted[index]:
            continue
        name = names[index] if index < len(names) else f"action[{index}]"
        found = (
            f"{name} lies from {channels.low[index]:.4g} to {channels.high[index]:.4g}, "
            f"except in {len(values):,} of {data.n_steps:,} steps, with values like {values[0]:g}"
        )
        if data.layout.discrete or not _is_rare(len(values), data.n_steps):
            raise ValueError(
                f"{found}. If those mark missing values, remove them. If they are real actions, "
                "name the environment (--env)"
            )
        warnings.warn(f"{found}. Those are clipped", stacklevel=2)
    constant, middle = channels.constant, channels.middle
    return np.where(constant, middle, channels.low), np.where(constant, middle, channels.high)


def survey_states(data: TrajectoryBuffer, observed: Sequence[Space], config: RunConfig) -> Channels:
    """The channels as training sees them. With hindsight, the two goals share their range."""
    own = sensors(observed)
    discrete = np.repeat([bool(x.choices) for x in own], [x.size for x in own])
    sample = _sampled_states(data, observed)
    channels = survey(sample, lambda: steps.sensor_rows(data, observed), discrete)
    share_goal_range(channels.low, channels.high, observed, config)
    return channels


def share_goal_range(low: Array, high: Array, observed: Sequence[Space], config: RunConfig) -> None:
    """In place, if the run relabels goals."""
    if hindsight_of(config):
        one, other = _goal_channels(observed)
        for side, outermost in ((low, np.minimum), (high, np.maximum)):
            side[one] = side[other] = outermost(side[one], side[other])


def with_channel_units(new: Checkpoint, data: TrajectoryBuffer, config: RunConfig) -> Checkpoint:
    """An untrained policy that ignores constant channels, and whose units ignore outliers."""
    model, acting = new.model, new.acting
    observed = acting.observation_spaces(model)
    if not len(columns := sensor_channels(observed)):
        return new
    channels = survey_states(data, observed, config)
    mean, std = (np.resize(x, model.state_size) for x in (acting.state_mean, acting.state_std))
    numbers = ~channels.discrete
    moments = _moments(channels, data, observed, config)
    mean[columns[numbers]], std[columns[numbers]] = (x[numbers] for x in moments)
    acting = replace(acting, state_mean=tuple(mean), state_std=tuple(std))
    online = isinstance(config, RoundsConfig)  # Then later episodes may leave these ranges.
    low, high = np.full((2, model.state_size), [[-UNBOUNDED], [UNBOUNDED]])
    low[columns], high[columns] = state_bounds(channels, observed, acting.observation_names, online)
    if not online and (high < UNBOUNDED).any():
        acting = replace(acting, state_low=tuple(low), state_high=tuple(high))

    if not isinstance(model, ModelSpec):
        return replace(new, acting=acting)
    # An input of zero gives no gradient, so its weights stay zero until it varies.
    weights = dict(new.weights)
    first = f"embed_state.{'dense.0' if model.dense else 'project'}.weight"
    weights[first] = weights[first].copy()
    weights[first][:, feature_columns(model)[columns[channels.constant]]] = 0
    if model.action_token and acting.action_low and acting.action_high:
        varies = np.not_equal(acting.action_low, acting.action_high)
        weights["embed_action.weight"] = weights["embed_action.weight"] * varies
    return Checkpoint(model, acting, weights)


def state_bounds(
    channels: Channels, observed: Sequence[Space], names: Sequence[str], online: bool = False
) -> tuple[Array, Array]:
    """What observations are clipped to: one value if constant. A warning names such channels."""
    if (constant := channels.constant).any():
        listed = _listed(np.flatnonzero(constant).tolist(), observed, names)
        until = " until that changes"
        warnings.warn(
            f"the policy ignores what was constant in the data{until * online}: {listed}",
            stacklevel=2,
        )
    if channels.outliers:
        warnings.warn(
            f"outliers such as {next(iter(channels.outliers.values()))[0]:g} are left out of the "
            f"normalisation of {_listed(list(channels.outliers), observed, names)}",
            stacklevel=2,
        )
    return _bounds(channels)


def with_varying_channels(
    start: Checkpoint, data: TrajectoryBuffer, config: RunConfig
) -> Checkpoint:
    """A trained policy that may now learn from the channels that are no longer constant."""
    acting, observed = start.acting, start.acting.observation_spaces(start.model)
    columns = sensor_channels(observed)
    if not (len(columns) and acting.state_low and acting.state_high):
        return start
    channels = survey_states(data, observed, config)
    names = "state_mean", "state_std", "state_low", "state_high"
    units = np.array([np.resize(getattr(acting, name), start.model.state_size) for name in names])
    new = np.array([*_moments(channels, data, observed, config), *_bounds(channels)])
    freed = (units[2] == units[3])[columns] & ~channels.constant
    units[:, columns[freed]] = new[:, freed]  # Their weights are zero, so this changes no action.
    changes: dict[str, Any] = dict(zip(names, units, strict=True))
    return replace(start, acting=replace(acting, **changes))


def _sampled_states(data: TrajectoryBuffer, observed: Sequence[Space]) -> Array:
    """[steps, channels]"""
    sample = steps.sampled(data, _SAMPLED_STEPS).observations
    return steps.side_by_side([sample]).take(sensor_channels(observed), 1)


def _goal_channels(observed: Sequence[Space]) -> tuple[slice, slice]:
    channels = {space.name: own for space, own in with_columns(sensors(observed))}
    return channels[ACHIEVED], channels[DESIRED]


def _moments(
    channels: Channels, data: TrajectoryBuffer, observed: Sequence[Space], config: RunConfig
) -> tuple[Array, Array]:
    """The mean and the standard deviation to normalise each channel by."""
    mean, std = (np.array(x, float)[sensor_channels(observed)] for x in data.normalization[:2])
    if any(space.name in data.layout.uint8_keys for space in sensors(observed)):
        # The buffer scales any grid of bytes as pixels, but this one is numbers, such as a board.
        seen = _sampled_states(data, observed).astype(float)
        mean, std = (
            seen.mean(0),
            np.where(np.ptp(seen, 0), seen.std(0), channels.high - channels.low),
        )
    constant, tiny = channels.constant, _is_tiny(channels)
    mean[constant] = channels.middle[constant]
    std[constant] = np.maximum(abs(mean[constant]), 1)
    std[tiny] = (channels.high - channels.low)[tiny] / 4  # The buffer may not scale these.
    for index, moments in channels.moments.items():
        mean[index], std[index] = moments
    if hindsight_of(config):  # Both goals get the same units, as one replaces the other.
        (one, other), seen = _goal_channels(observed), _sampled_states(data, observed)
        both = np.concatenate([seen[:, one], seen[:, other]], dtype=float)
        usual = ~np.apply_along_axis(is_outlier, 0, both)
        spread = np.where(constant[one], 0, both.std(0, where=usual))
        mean[one] = mean[other] = np.where(constant[one], mean[one], both.mean(0, where=usual))
        # Goals are reached by their distance, so noise on a fixed axis must not be scaled up.
        std[one] = std[other] = spread.clip(min=_LEAST_GOAL_SPREAD * spread.max() or 1)
    return mean, std


def _bounds(channels: Channels) -> tuple[Array, Array]:
    # A tiny channel may be rounding error, which could be far larger on another machine.
    clipped, margin = _is_tiny(channels), channels.high - channels.low
    clipped[list(channels.outliers)] = True
    low = np.where(clipped, channels.low - margin, -UNBOUNDED)
    high = np.where(clipped, channels.high + margin, UNBOUNDED)
    low[channels.constant] = high[channels.constant] = channels.middle[channels.constant]
    return low.clip(-UNBOUNDED, UNBOUNDED), high.clip(-UNBOUNDED, UNBOUNDED)


def _near_range(column: Array) -> tuple[float, float]:
    """The range of ordinary values. Each counts once, so a frequent sentinel cannot decide it."""
    distinct = np.unique(column).astype(float)
    centre, count = np.median(distinct), len(distinct)
    n_farthest = min(max(count // 100, 2), count // 2)
    radius = np.sort(np.abs(distinct - centre))[-1 - n_farthest]
    return centre - _FAR * radius, centre + _FAR * radius


def _is_rare(count: int, n_steps: int) -> bool:
    return count <= max(_RARE * n_steps, 1)


def _within_rounding(low: Array, high: Array) -> Array:
    return high - low <= np.maximum(_ROUNDING * np.maximum(-low, high), _RESIDUE)


def _is_tiny(channels: Channels) -> Array:
    size = np.maximum(abs(channels.middle), 1)
    return (channels.high - channels.low < _TINY * size) & ~(channels.constant | channels.discrete)


def _listed(indices: list[int], observed: Sequence[Space], names: Sequence[str]) -> str:
    listed = [names[index] for index in indices] if names else _default_names(indices, observed)
    return ", ".join(listed[:_MOST_NAMED]) + ", ..." * (len(listed) > _MOST_NAMED)


def _default_names(indices: list[int], observed: Sequence[Space]) -> list[str]:
    """Names the channels at these sorted indices, as in obs[2:5] or obs['arm'][0]."""
    names = []
    for space, columns in with_columns(sensors(observed)):
        own = np.array([i - columns.start for i in indices if columns.start <= i < columns.stop])
        for run in np.split(own, np.flatnonzero(np.diff(own) > 1) + 1) if len(own) else ():
            where = f"{run[0]}:{run[-1] + 1}" if len(run) > 1 else run[0]
            names.append(f"obs[{space.name!r}][{where}]" if space.name else f"obs[{where}]")
    return names
