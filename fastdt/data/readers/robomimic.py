"""robomimic's HDF5 files, whose layout robosuite and Isaac Lab also write.

`data/demo_N` is one episode whatever its `dones` say, since they may mean that the task is solved.
"""

import re
from collections.abc import Iterator
from typing import Any

import h5py

from fastdt.data.readers.hdf5_arrays import members, open_node, read, read_last_row
from fastdt.data.readers.hdf5_groups import Groups, find_groups
from fastdt.data.readers.names import choose, role_of
from fastdt.data.readers.tables import Dataset, ReadOptions


def recognises(file: h5py.File) -> bool:
    demos = file.get("data")
    return isinstance(demos, h5py.Group) and any(re.fullmatch(r"demo_\d+", name) for name in demos)


def read_demos(file: h5py.File, options: ReadOptions) -> Dataset:
    options.refuse("a robomimic dataset", but=("observations", "actions", "filter_key"))
    demos = file["data"]
    names = list(demos) if options.filter_key is None else _filtered(file, options.filter_key)
    arrays = list(demos[min(name for name in names if name.startswith("demo_"))])
    rename: dict[str, str | None] = {}
    if "obs" in arrays:
        rename["states"] = None  # the simulator's, which no policy sees
    if options.actions:
        chosen, *more = choose("actions", options.actions, arrays)
        if more:
            raise ValueError(f"actions must be one array, not both {chosen!r} and {more[0]!r}")
        rename |= {name: None for name in arrays if role_of(name) == "actions"}
        rename[chosen] = "actions"
    options = options._replace(rename=rename | dict(options.rename))
    groups = find_groups(demos, options, names)
    return groups.dataset(_tables(groups, options), options, is_one_episode=True)


def _filtered(file: h5py.File, key: str) -> list[str]:
    keys = list(file.get("mask", ()))
    if key not in keys:
        raise ValueError(f"it has no filter key {key!r}. There are: {', '.join(keys) or 'none'}")
    names = [name.decode() for name in read(file.id, f"mask/{key}")]
    if not names:
        raise ValueError(f"the filter key {key!r} lists no demonstration")
    if missing := set(names) - set(file["data"]):
        raise ValueError(f"the filter key {key!r} lists {min(missing)}, which is missing")
    return list(set(names))


def _tables(groups: Groups, options: ReadOptions) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, demo, arrays in groups.opened():
        table = {name: read(demo, name) for name in arrays - {"obs", "next_obs"}}
        if options.observations and "obs" not in arrays:
            raise ValueError(f"observations= chooses from the group obs, which demo_{number} lacks")
        # `next_obs` is as large as `obs`, and only its last row is new.
        for name, reader in (("obs", read), ("next_obs", read_last_row)):
            if name in arrays and options.observations:
                node = open_node(demo, name)
                keys = choose("observations", options.observations, members(node))
                table[name] = {key: reader(node, key) for key in keys}
            elif name in arrays:
                table[name] = reader(demo, name)
        yield number, table
