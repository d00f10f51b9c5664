"""A table's end flags, and the unknown arrays that look like end flags."""

from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import numpy as np

from fastdt.data.arrays import Array
from fastdt.data.readers.names import END_FLAGS, MARKERS, Rename, suggests_flag
from fastdt.data.readers.npz import NpzTable
from fastdt.data.readers.rows import as_rows

FLAG_ROLES = (*END_FLAGS, "not_dones", *MARKERS)
_RARE = 0.25  # the largest share of rows that a flag without a flag-like name may mark


def of_next_row(mask: Array) -> Array:
    return np.append(mask[1:], False)


def flagged_rows(flags: Mapping[str, Array], roles: tuple[str, ...], steps: int) -> Array:
    """A mask of the rows that the flags of these roles mark as an episode's last."""
    mask = np.zeros(steps, bool)
    for role in flags.keys() & roles:
        mask |= of_next_row(flags[role]) if role == "episode_starts" else flags[role]
    return mask


def has_terminals(roles: Container[str]) -> bool:
    return "terminals" in roles or "dones" in roles


def with_dones(flags: dict[str, Array]) -> dict[str, Array]:
    """Turns `not_dones` into `dones`."""
    if "not_dones" in flags:
        flags["dones"] = ~flags.pop("not_dones") | flags.get("dones", np.False_)
    return flags


def is_terminated(flags: Mapping[str, Array], at_time_limit: Any = np.False_) -> Array:
    """`dones` counts as terminated, except at a time-out or, without those, the time limit."""
    if "terminals" in flags:
        return flags["terminals"]
    if "dones" in flags:
        timeouts = flags.get("timeouts", np.False_)
        return flags["dones"] & ~(timeouts if timeouts.any() else at_time_limit)
    return np.asarray(False)


def step_values(
    table: Mapping[str, Any], key: str, steps: int, only_groups: bool = False
) -> Array | Mapping[str, Any] | None:
    """An unused entry if it is a group or has one number a step. Larger arrays are not read."""
    try:
        if isinstance(table, NpzTable) and not table.is_cheap(key):
            return None
        if isinstance(value := table[key], Mapping):
            return value
        if only_groups or (rows := as_rows(key, value)).shape not in ((steps,), (steps, 1)):
            return None
    except (ValueError, TypeError, KeyError, AttributeError):  # no array, or a broken link
        return None
    values = np.asarray(rows).ravel()
    return values if values.dtype.kind in "biuf" else None


def unknown_flags(
    table: Mapping[str, Any],
    used: Mapping[str, str],
    rename: Rename,
    steps: int,
    any_name: bool = False,
    prefix: str = "",
) -> Iterator[tuple[str, Array]]:
    """The name and the marked rows of each unused array that looks like an end flag.

    Such an array holds 0 or 1 for each row, and its name suggests a flag. With `any_name`, it is
    enough that its 1s are rare and never adjacent.
    """
    for key in table:
        name = f"{prefix}{key}"
        if name in used.values() or name in rename:
            continue
        is_suggested = suggests_flag(str(key))
        if not (is_suggested or any_name or "info" in name.lower()):
            continue
        values = step_values(table, key, steps, only_groups=not (is_suggested or any_name))
        if isinstance(values, Mapping):
            if not prefix:  # no deeper, because an HDF5 group can hold itself
                yield from unknown_flags(values, used, rename, steps, any_name, f"{name}/")
            continue
        if values is None or not ((values == 0) | (values == 1)).all():
            continue
        marked = values == (2 * values.sum() <= steps)  # the rarer value: `masks` marks with 0
        is_rare = marked.mean() <= _RARE and not (marked[1:] & marked[:-1]).any()
        if is_suggested or is_rare:
            yield name, marked


def check_unknown_flags(
    flags: Iterator[tuple[str, Array]], is_last: Array, locate: Callable[[int], str]
) -> None:
    """Refuses a flag that would end episodes elsewhere than `is_last` does."""
    for name, marked in flags:
        if (marked | is_last).all():  # among very short episodes, the commoner value marks the ends
            continue
        # It may mark the first rows instead, or stay on from some step to the episode's end.
        unexplained = marked & ~is_last & ~np.roll(marked, -1)
        if unexplained.any() and (marked & ~np.roll(is_last, 1)).any():
            raise ValueError(
                f"{name!r} looks like an end flag, and marks {locate(int(unexplained.argmax()))}, "
                f"where no episode ends. Say what it is with rename={{{name!r}: 'terminals'}}, "
                "or 'timeouts', 'dones', 'not_dones' or 'episode_starts', or None to leave it out"
            )
