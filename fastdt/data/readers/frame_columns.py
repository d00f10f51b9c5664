"""Finds which columns of a table fill each role, from their names and the user's options."""

import re
from collections import defaultdict
from collections.abc import Sequence

from fastdt.data.readers.listing import natural_key
from fastdt.data.readers.names import END_FLAGS, matching, role_of
from fastdt.data.readers.tables import ReadOptions

# The columns of each role of `names.NAMES`, and of "success", "step", "time" and "index".
Columns = dict[str, list[str]]

VECTORS = ("observations", "next_observations", "actions")
_TIME_UNIT = r"([ _/]|[ _]?[(\[])([mnuµμ]?(s|secs?)|seconds)[)\]]?"  # time_ms, Time (s), t/s
# Columns that show the order of the rows. An index is what pandas and R save beside the data.
_ORDER_NAMES = {
    "step": re.compile(r"(time[ _]?)?step|(step|frame)[ _]?(id|idx|index)", re.IGNORECASE),
    "time": re.compile(rf"(t|time|time[ _]?stamp)({_TIME_UNIT})?", re.IGNORECASE),
    "index": re.compile(r"|index|Unnamed: 0|__index_level_0__"),
}
_PART = re.compile(r"([^\d./]+)([./].+|\d[\d\W_]*)")  # obs_0, obs[1][2], observation.state
_MOST_LISTED = 40


def find_columns(names: Sequence[str], options: ReadOptions) -> Columns:
    wanted = {
        "episode_ids": ("episode", _one(options.episode)),
        "rewards": ("rewards", _one(options.rewards)),
        "success": ("success", _one(options.success)),
        "actions": ("actions", options.actions),
        "observations": ("observations", options.observations),
    }
    named = {name for _, patterns in wanted.values() for name in patterns}
    families = _families([name for name in names if name not in named], options)
    overruled = {role for role, (_, patterns) in wanted.items() if patterns}
    overruled |= {"rewards"} if options.success else set()
    overruled |= {"next_observations"} if options.observations else set()
    columns = {role: _only(role, each) for role, each in families.items() if role not in overruled}

    # A pattern such as "*" must not take in the reward, or what is known only after the step.
    taken = {name for each in columns.values() for name in each} | options.rename.keys()
    for role in ("rewards", "next_observations"):
        taken.update(name for family in families.get(role, {}).values() for name in family)
    taken.update(f"next_{name}" for name in names)
    for role, (option, patterns) in wanted.items():
        if patterns:
            free = names if role not in VECTORS else [n for n in names if n not in taken]
            matches = [name for each in patterns for name in _matches(option, each, names, free)]
            columns[role] = list(dict.fromkeys(matches))
            taken.update(matches)
    if options.observations:
        following = [f"next_{name}" for name in columns["observations"]]
        if set(following) <= set(names) - options.rename.keys():
            columns["next_observations"] = following
    _check(columns, names)
    return columns


def names_actions(names: Sequence[str], options: ReadOptions) -> bool:
    """Whether these could be a table's column names, rather than its title."""
    if options.actions:
        return bool(matching(options.actions[0], names))
    return "actions" in _families(names, options)


def _one(name: str | None) -> tuple[str, ...]:
    return () if name is None else (name,)


def _families(names: Sequence[str], options: ReadOptions) -> dict[str, dict[str, list[str]]]:
    """The candidates for each role. A family is one column, or all such as obs_0 and obs_1."""
    families: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in names:
        if name in options.rename:
            if role := role_of(options.rename[name]):
                families[role]["renamed"].append(name)
        elif role := role_of(name):
            families[role][name].append(name)
        elif (part := _PART.fullmatch(name)) and (role := role_of(part[1])) in (
            *VECTORS,
            "rewards",
        ):
            families[role][f"{part[1]}*"].append(name)
        elif role := next((r for r, form in _ORDER_NAMES.items() if form.fullmatch(name)), None):
            families[role][name].append(name)
    return families


def _only(role: str, families: dict[str, list[str]]) -> list[str]:
    first, *others = families.values()
    if others and role not in (*END_FLAGS, *_ORDER_NAMES):
        option = {"episode_ids": "episode"}.get(role, role)
        can_choose = option in ReadOptions._fields
        advice = f"Choose with {option}=" if can_choose else "Leave one out with rename="
        raise ValueError(
            f"the columns {first[0]!r} and {others[0][0]!r} could both be the {role}. {advice}"
        )
    return _in_order(first)


def _matches(option: str, pattern: str, names: Sequence[str], free: Sequence[str]) -> list[str]:
    if pattern in names:
        return [pattern]
    if found := matching(pattern, free):
        return _in_order(found)
    raise ValueError(f"{option}={pattern!r} matches no column. {_listed(names)}")


def _in_order(names: list[str]) -> list[str]:
    """In numeric order if they differ only in their numbers, and otherwise in the table's."""
    is_numbered = len({re.sub(r"\d+", "0", name) for name in names}) == 1
    return sorted(names, key=natural_key) if is_numbered else names


def _check(columns: Columns, names: Sequence[str]) -> None:
    for role, example in (("observations", "obs_0"), ("actions", "action_0")):
        if role not in columns:
            raise ValueError(
                f"no column has a name such as {example}, so choose the {role} by name or "
                f"pattern with {role}=. {_listed(names)}"
            )
    for role, found in columns.items():
        if len(found) > 1 and role not in VECTORS:
            raise ValueError(
                f"the {role} must be one column, but could be {found[0]!r} or {found[1]!r}"
            )


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED:,} more" * (len(names) > _MOST_LISTED)
    return f"The columns are {', '.join(repr(name[:60]) for name in names[:_MOST_LISTED])}{more}"
