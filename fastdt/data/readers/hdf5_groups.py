"""HDF5 files with a group for each episode, such as `episode_0` or `traj_0`."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import h5py

from fastdt.data.environment import Environment
from fastdt.data.readers.hdf5_arrays import Group, members, open_node, read
from fastdt.data.readers.listing import natural_key
from fastdt.data.readers.names import Rename, role_of, suggests_flag
from fastdt.data.readers.tables import (
    Dataset,
    ReadOptions,
    all_have_rewards,
    counted_role,
    find_roles,
    has_rewards,
    read_episodes,
)

Tables = Iterator[tuple[int, dict[str, Any]]]  # each episode's number and arrays


class Groups(NamedTuple):
    parent: h5py.Group
    arrays: dict[str, set[str]]  # the names of those to read, for each group in turn
    steps: int
    has_rewards: bool

    def opened(self) -> Iterator[tuple[int, h5py.h5g.GroupID, set[str]]]:
        """Each episode's number, group and arrays to read."""
        for index, (name, arrays) in enumerate(self.arrays.items()):
            numbers = re.findall(r"\d+", name)
            number = int(numbers[0]) if len(numbers) == 1 else index
            yield number, open_node(self.parent.id, name), arrays

    def tables(self) -> Tables:
        for number, group, arrays in self.opened():
            yield number, {name: read(group, name) for name in arrays}

    def dataset(self, tables: Tables, options: ReadOptions, is_one_episode: bool) -> Dataset:
        return Dataset(
            self.steps,
            read_episodes(tables, options, is_one_episode),
            environment=Environment(has_rewards=self.has_rewards),
            split_by="one group an episode",
        )


def has_steps(names: Iterable[str], rename: Rename) -> bool:
    return any(role_of(rename.get(name, name)) in ("actions", "rewards") for name in names)


def find_groups(parent: h5py.Group, options: ReadOptions, among: Iterable[str] = ()) -> Groups:
    """The groups that hold steps, in the order of their numbers."""
    steps, used, rewarded, rename = 0, {}, {}, options.rename
    for name in sorted(among or parent, key=natural_key):
        if not has_steps(arrays := members(node := open_node(parent.id, name)), rename):
            continue
        if not re.search(r"\d", name):
            raise ValueError(
                f"its group {name!r} has no number, so it may be no episode. "
                f"To read it as a dataset, load h5py.File(path)[{name!r}]"
            )
        names = find_roles(arrays, options, where := f" of {name}")
        steps += (length := open_node(node, names[counted_role(names)]).shape[0])
        rewarded[name] = has_rewards(Group(h5py.Group(node)), names, rename, length, where)
        flags = (array for array in arrays if array not in rename and suggests_flag(array))
        used[name] = {*names.values(), *flags}
    return Groups(parent, used, steps, all_have_rewards(rewarded))
