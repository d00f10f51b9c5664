"""Reads ROS 2 bags as episodes."""

import dataclasses
import itertools
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import apsw
import numpy as np
from rosbags.rosbag2 import Reader, ReaderError

from fastdt._util.memory import check_fits_in_memory
from fastdt.data.arrays import Array, Parts, check_flags
from fastdt.data.environment import Environment
from fastdt.data.episodes import EpisodeBlock
from fastdt.data.readers.resampling import Series, Steps, resample
from fastdt.data.readers.rewards import rewards_from_success
from fastdt.data.readers.ros_fields import Field, choose, listed
from fastdt.data.readers.ros_series import read_series
from fastdt.data.readers.ros_types import Topic
from fastdt.data.readers.tables import Dataset, ReadOptions
from fastdt.spec import Space

_STATE = "state"  # the key of the numbers, if there are images too
_CAUSES = {  # clearer texts for rosbags' error messages
    "Profile is not ros2.": "it is MCAP, but its messages are not those of ROS 2",
    "File end magic is invalid.": "it is cut short, as after a crash. Try `mcap recover`",
}


class _Names(NamedTuple):
    observations: list[str]
    actions: list[str]


def read_bags(bags: Sequence[Path], options: ReadOptions) -> Dataset:
    with _opened(bags, 0) as reader:
        if missing := [n for n in ("observations", "actions", "rate") if not getattr(options, n)]:
            raise ValueError(
                f"a bag needs {' and '.join(f'{name}=' for name in missing)}, as in observations="
                "'/joint_states.position', actions='/cmd_vel.linear.x' and rate=10 (steps a "
                f"second). {listed(_topics(reader))}"
            )
        period = max(1, round(1e9 / (options.rate or 1)))  # nanoseconds
        first, names = _read_bag(reader, options, period, None)
    steps = len(first.rewards)
    for number in range(1, len(bags)):
        with _opened(bags, number) as reader:
            steps += _most_steps(reader, period)

    def later_blocks(episodes: int) -> Iterator[EpisodeBlock]:
        for number in range(1, len(bags)):
            with _opened(bags, number) as reader:
                block, _ = _read_bag(reader, options, period, names)
                if len(block.rewards) > _most_steps(reader, period):  # there would be no room
                    raise ValueError("it is longer than its metadata says. Run `ros2 bag reindex`")
            yield dataclasses.replace(block, first_number=episodes)
            episodes += len(block.lengths)

    parts = first.observations
    environment = Environment(
        observation_spaces=tuple(
            Space(key, part.shape[1:], "image", channels_last=True)
            for key, part in parts.items()
            if part.ndim > 2
        ),
        observation_names={key: names.observations for key in parts if parts[key].ndim == 2},
        action_names=tuple(names.actions),
        has_rewards=bool(options.rewards or options.success),
    )
    return Dataset(
        steps,
        itertools.chain([first], later_blocks(len(first.lengths))),
        discrete=False if first.actions.dtype.kind == "f" else None,
        environment=environment,
        split_by="a bag an episode, and gaps in its observations",
    )


def _most_steps(reader: Any, period: int) -> int:
    return reader.duration // period + 1


@contextmanager
def _opened(bags: Sequence[Path], number: int) -> Iterator[Any]:
    try:
        with ExitStack() as stack:
            try:
                reader = stack.enter_context(Reader(bags[number]))
            except KeyError as error:
                raise ValueError(
                    f"it is damaged, or a topic is defined in the encoding {error}, which rosbags "
                    "cannot open. Leave that topic out with `ros2 bag convert`"
                ) from error
            yield reader
    except (ReaderError, ValueError, apsw.Error) as error:
        cause = _CAUSES.get(str(error), str(error))
        raise ValueError(f"{bags[number].name}: " * (len(bags) > 1) + cause) from error


def _topics(reader: Any) -> dict[str, Topic]:
    topics: dict[str, Topic] = {}
    for each in reader.connections:  # a topic can have one for each publisher
        earlier = topics.get(each.topic)
        count = each.msgcount + (earlier.count if earlier else 0)
        topics[each.topic] = Topic(each.topic, each.msgtype, each.msgdef.data, count)
    return topics


def _read_bag(
    reader: Any, options: ReadOptions, period: int, names: _Names | None
) -> tuple[EpisodeBlock, _Names]:
    """`names` are the first bag's channels, which every other must have too."""
    topics, outcome = _topics(reader), "success" if options.success else "rewards"
    choices = {"observations": options.observations, "actions": options.actions}
    choices[outcome] = (signal,) if (signal := options.success or options.rewards) else ()
    fields = {option: choose(option, each, topics) for option, each in choices.items()}
    for option in ("actions", outcome):
        if images := [field.topic for field in fields[option] if not field.path]:
            raise ValueError(f"{option} must be numbers, but {images[0]} has images")
    observed = {field.topic for field in fields["observations"]}
    every_field = [field for each in fields.values() for field in each]
    found, ticks = read_series(reader, topics, every_field, observed, period, options.image_size)
    observations, actions = (
        _filled_series(fields[key], found) for key in ("observations", "actions")
    )
    steps = resample(observations, actions, ticks, options.max_episode_steps)
    if steps.gap:
        warnings.warn(
            f"{reader.path.name}: {steps.gap}, so the steps in such gaps are left out", stacklevel=1
        )

    own = _Names(*([name for s in each for name in s.names] for each in (observations, actions)))
    names = names or own
    block = EpisodeBlock(
        observations=_parts(observations, steps.observed, names.observations),
        final_observations=_parts(observations, steps.finals, names.observations),
        has_final=np.ones(len(steps.lengths), bool),
        actions=_vectors(actions, steps.commanded, names.actions),
        rewards=_rewards(outcome, [s for field in fields[outcome] for s in found[field]], steps),
        lengths=steps.lengths,
        terminated=np.zeros(len(steps.lengths), bool),
        first_number=0,
    )
    return block, names


def _filled_series(fields: list[Field], found: dict[Field, list[Series]]) -> list[Series]:
    """An array that is always empty, as a JointState's effort may be, is left out of its topic."""
    filled = [series for field in fields for series in found[field] if len(series.times)]
    for field in fields:
        if not any(series.topic == field.topic for series in filled):
            raise ValueError(f"no message has a value for {field.label}")
    return filled


def _parts(all_series: list[Series], picks: list[Array], names: list[str]) -> Parts:
    parts = {}
    for series, picked in zip(all_series, picks, strict=True):
        if not series.names:
            images = series.values[picked].tolist()
            if len(shapes := {image.shape for image in images}) > 1:
                raise ValueError(f"{series.topic} has images of {min(shapes)} and {max(shapes)}")
            check_fits_in_memory(f"the steps of {series.topic}", len(images) * images[0].nbytes)
            parts[series.topic] = np.stack(images)
    if names:
        parts[_STATE] = _vectors(all_series, picks, names)
    return parts if len(parts) > 1 else {"": parts.popitem()[1]}


def _vectors(all_series: list[Series], picks: list[Array], names: list[str]) -> Array:
    """[steps, channels], in the order of `names`."""
    place = {name: i for i, name in enumerate(n for series in all_series for n in series.names)}
    if odd := place.keys() ^ set(names):
        raise ValueError(f"{min(odd)} is in only one of this bag and the first")
    check_fits_in_memory("its steps", 16 * len(picks[0]) * len(names))
    pairs = zip(all_series, picks, strict=True)
    vectors = np.hstack([series.values[picked] for series, picked in pairs if series.names])
    vectors = vectors[:, [place[name] for name in names]]
    if not (is_finite := np.isfinite(vectors)).all():
        step, channel = np.argwhere(~is_finite)[0]
        raise ValueError(f"{names[channel]} is {vectors[step, channel]} at step {step}")
    return vectors


def _rewards(option: str, found: list[Series], steps: Steps) -> Array:
    names = [name for series in found for name in series.names]
    if len(names) > 1:
        raise ValueError(f"{option} must be one number, but could be {names[0]} or {names[1]}")
    if not names:
        return np.zeros(len(steps.times), np.float32)
    if option == "rewards":
        return steps.totals(found[0])
    check_flags(names[0], found[0].values[:, 0], "message {}".format)
    return rewards_from_success(names[0], steps.totals(found[0]) > 0, steps.lengths)
