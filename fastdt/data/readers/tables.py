"""The types that all readers share, and the reader for a table that holds one episode."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from fastdt.data.arrays import (
    Array,
    as_array,
    as_column,
    as_flags,
    as_parts,
    check_rows,
    count_rows,
    holds_objects,
)
from fastdt.data.environment import Environment
from fastdt.data.episodes import EpisodeBlock, one_episode
from fastdt.data.readers.flags import (
    FLAG_ROLES,
    check_unknown_flags,
    flagged_rows,
    is_terminated,
    unknown_flags,
    with_dones,
)
from fastdt.data.readers.names import END_FLAGS, MARKERS, Rename, find_names, role_of
from fastdt.data.readers.ordering import find_jumps
from fastdt.data.readers.rewards import check_no_rewards, rewards_from_success
from fastdt.data.readers.rows import as_rows

_INSTEAD = {
    "observations": ". observation_keys= chooses the keys of a dict, and rename= names arrays",
    "actions": ". rename= names arrays",
}


class ReadOptions(NamedTuple):
    """The arguments of `TrajectoryBuffer.load` that say how to read a table."""

    max_episode_steps: int | None = None  # always applies
    env_time_limit: int | None = None  # applies unless the data contradict it
    rename: Rename = MappingProxyType({})
    # For tables and robot logs: the columns, features or topics of each role, by name or pattern.
    observations: tuple[str, ...] = ()
    actions: tuple[str, ...] = ()
    rewards: str | None = None
    success: str | None = None  # a flag in place of rewards: its first true step earns 1
    episode: str | None = None
    rate: float | None = None  # steps a second, to which a robot log's messages are resampled
    image_size: tuple[int, int] | None = None  # the height and width that images are resized to
    filter_key: str | None = None  # the list in a robomimic file's `mask` of the episodes to read

    def refuse(self, kind: str, but: Container[str] = (), also: Iterable[str] = ()) -> None:
        """Raises a ValueError if an option is given that this kind of dataset has no use for."""
        for name in ("observations", "actions", "episode", "rate", "filter_key", *also):
            if getattr(self, name) and name not in but:
                raise ValueError(f"{name}= does not apply to {kind}{_INSTEAD.get(name, '')}")

    @property
    def time_limit(self) -> int | None:
        return self.max_episode_steps or self.env_time_limit


class Dataset(NamedTuple):
    steps: int  # an upper bound
    blocks: Iterator[EpisodeBlock]
    discrete: bool | None = None  # if the file says
    environment: Environment = Environment()
    split_by: str = ""  # how its episodes were told apart, for `fastdt inspect`


class StartOver(Exception):
    """Raised by `Dataset.blocks` when the blocks so far were split wrongly."""

    def __init__(self, blocks: Iterator[EpisodeBlock], split_by: str) -> None:
        self.blocks = blocks  # all of them, split correctly
        self.split_by = split_by


def find_roles(table: Iterable[str], options: ReadOptions, where: str = "") -> dict[str, str]:
    """`find_names`, with the array that the options choose as "rewards" or as "success"."""
    rename = options.rename
    if not (chosen := options.rewards or options.success):
        return find_names(table, rename, where)
    others = (name for name in table if role_of(rename.get(name, name)) != "rewards")
    return find_names(others, rename, where) | {"rewards" if options.rewards else "success": chosen}


def find_array(table: Any, name: str, where: str = "") -> Any:
    """The array of this name, which may reach into groups or dicts, as `infos/success` does."""
    if holds_objects(table) and len(table) and isinstance(table[0], Mapping):  # a dict a step
        return [find_array(step, name, where) for step in table]
    keys = list(table) if isinstance(table, Mapping) else []
    if name in keys:
        return table[name]
    group, _, rest = name.partition("/")
    if rest and group in keys:
        return find_array(table[group], rest, f" in {group}{where}")
    listed = ", ".join(sorted(map(str, keys))[:20]) or "none"
    raise ValueError(f"there is no array {name!r}{where}. There are: {listed}")


def counted_role(names: Mapping[str, str]) -> str:
    """The role whose array says how many steps there are."""
    return "rewards" if "rewards" in names else "actions"


def has_rewards(
    table: Mapping[str, Any], names: dict[str, str], rename: Rename, steps: int, where: str = ""
) -> bool:
    """Raises a ValueError if the rewards could be there under an unknown name."""
    if names.keys() & {"rewards", "success"}:
        return True
    check_no_rewards(table, {*names.values(), *rename}, steps, where)
    return False


def all_have_rewards(episodes: Mapping[str, bool]) -> bool:
    """Takes whether each episode, by its name, has rewards. All or none must."""
    examples = {has: name for name, has in reversed(list(episodes.items()))}
    if len(examples) > 1:
        raise ValueError(
            f"the rewards of {examples[False]} are missing, but {examples[True]} has them"
        )
    return False not in examples


def read_episode(
    number: int, table: Mapping[str, Any], options: ReadOptions, is_one_episode: bool
) -> EpisodeBlock:
    """With `is_one_episode`, the format guarantees it, so flags inside the table are ignored."""
    where = f" of episode {number}"
    names = find_roles(table, options, where)
    columns = {role: find_array(table, name, where) for role, name in names.items()}
    rewards = _episode_rewards(names, columns, where)
    steps, flags = len(rewards), {}
    for role in (role for role in FLAG_ROLES if role in names):
        name, value = names[role] + where, as_array(names[role] + where, columns[role])
        if role in MARKERS and value.shape[:1] != (steps,):
            continue
        flags[role] = as_flags(name, np.atleast_1d(value))
        if value.ndim:  # a single value is the flag of the whole episode
            check_rows(name, flags[role], steps)
    flags = with_dones(flags)
    last_flags = {role: flag[-1:] for role, flag in flags.items()}
    episode = one_episode(
        number,
        columns["observations"],
        columns["actions"],
        rewards,
        bool(is_terminated(last_flags, np.bool_(steps == options.time_limit)).any()),
        columns.get("next_observations"),
    )
    if not is_one_episode:
        _check_is_one_episode(episode, names, flags, columns.get("next_observations"))
        if len(table) > len(names):
            others = unknown_flags(table, names, options.rename, steps)
            check_unknown_flags(others, np.arange(steps) == steps - 1, f"step {{}}{where}".format)
    return episode


def _episode_rewards(names: dict[str, str], columns: dict[str, Any], where: str) -> Array:
    if "rewards" in names:
        return as_column(names["rewards"] + where, columns["rewards"])
    actions = names["actions"] + where
    steps = count_rows(actions, as_array(actions, columns["actions"]))
    if "success" not in names:
        return np.zeros(steps, np.float32)
    name = names["success"] + where
    success = as_array(name, columns["success"])
    if not success.shape:  # the outcome of the whole episode, which its last step earns
        success = np.where(np.arange(steps) == steps - 1, success, 0)
    elif len(success) == steps + 1:  # one for each observation, and no action led to the first
        success = success[1:]
    check_rows(name, success, steps, names["actions"])
    return rewards_from_success(name, success, np.array([steps]))


def _check_is_one_episode(
    episode: EpisodeBlock, names: dict[str, str], flags: dict[str, Array], next_observations: Any
) -> None:
    steps, observations = len(episode.rewards), episode.observations

    def refuse(role: str, problem: str, step: Any) -> ValueError:
        name = names.get(role) or names["not_dones"]
        return ValueError(
            f"{name} of episode {episode.first_number} {problem} at step {step}, but the episode "
            f"goes on, so it could be one episode or several. Split it there, or pass "
            f"rename={{{name!r}: None}}"
        )

    jumps = None
    if next_observations is not None:
        following = as_parts(names["next_observations"], next_observations)
        if all(k in following and following[k].shape == p.shape for k, p in observations.items()):
            jumps = find_jumps(observations, following, steps)
    for role, flag in flags.items():
        if role in MARKERS:
            if (inner := flagged_rows(flags, (role,), steps)[:-1]).any():
                raise refuse(role, "marks an end", inner.argmax())
        elif role in END_FLAGS and (resumed := flag[:-1] & ~flag[1:]).any():
            # A flag that stays on for some steps says that a goal is reached, as in AntMaze.
            stays_on = 3 * (flag[:-1] & flag[1:]).sum() >= 2 * resumed.sum() + 2
            if not stays_on or (jumps is not None and jumps[flag].any()):
                raise refuse(role, "is set", resumed.argmax())
    # An array that jumps at every step is not the next observation, so it shows no resets.
    if jumps is not None and jumps.any() and not (steps > 3 and jumps[:-1].all()):
        raise refuse("next_observations", "is not the next observation", jumps.argmax())


def read_episode_list(tables: Sequence[Any], options: ReadOptions) -> Dataset:
    steps, rewarded = 0, {}
    for number, table in enumerate(tables):
        episode, where = f"episode {number}", f" of episode {number}"
        if not isinstance(table, Mapping):
            raise ValueError(f"{episode} must be a dict of arrays, not {type(table).__name__}")
        names = find_roles(table, options, where)
        name = names[counted_role(names)]
        length = count_rows(name + where, as_rows(name + where, find_array(table, name, where)))
        rewarded[episode] = has_rewards(table, names, options.rename, length, where)
        steps += length
    return Dataset(
        steps,
        read_episodes(enumerate(tables), options),
        environment=Environment(has_rewards=all_have_rewards(rewarded)),
        split_by="one entry an episode",
    )


def read_episodes(
    tables: Iterable[tuple[int, Any]], options: ReadOptions, is_one_episode: bool = False
) -> Iterator[EpisodeBlock]:
    return (read_episode(number, table, options, is_one_episode) for number, table in tables)
