"""Finds each array's role, such as "rewards" or "timeouts", from its name."""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

Rename = Mapping[str, str | None]  # what an array is read as, or None to leave it out

NAMES = {
    "observations": ("observations", "obs", "states"),
    "next_observations": ("next_observations", "next_obs", "next_states"),
    "actions": ("actions", "acts"),
    "rewards": ("rewards", "rews"),
    "terminals": ("terminals", "terminations", "terminated"),
    "timeouts": ("timeouts", "timed_out", "truncations", "truncated", "TimeLimit.truncated"),
    "dones": ("dones",),
    "not_dones": ("not_dones",),
    "episode_ends": ("episode_ends", "episode_terminals", "is_last"),
    "episode_starts": ("episode_starts", "is_first"),
    "episode_ids": ("episode_ids", "episode_index", "episode", "trajectory_ids", "traj_ids"),
    "env_ids": ("env_ids", "env_index"),
}
END_FLAGS = ("terminals", "timeouts", "dones")
MARKERS = ("episode_ends", "episode_starts")
IDS = ("episode_ids", "env_ids")
_REQUIRED = ("observations", "actions")
_END_WORDS = re.compile(
    r"done|termin|trunc|timed?.?(out|limit|up)|reset|finish|absorb|game.?over|boundar"
    r"|(?<![a-z])(end(s|ed)?|last|first|starts?|final|over|new|news|term|eoe)(?![a-z])"
)
_CONTINUE_WORDS = re.compile(r"mask|discount|continu|(?<![a-z])(no[nt]|cont|alive)")


def _simplified(name: str) -> str:
    """Without case, separators, a leading "is" or a plural's "s"."""
    return re.sub(r"[\W_]", "", name.lower()).removeprefix("is").removesuffix("s")


_ROLES = {_simplified(name): role for role, names in NAMES.items() for name in names}


@functools.lru_cache(maxsize=1024)
def role_of(name: object) -> str | None:
    return _ROLES.get(_simplified(name)) if isinstance(name, str) else None


def words_of(name: str) -> str:
    """In lower case, with the words of camel case kept apart."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


@functools.lru_cache(maxsize=1024)
def suggests_flag(name: str) -> bool:
    """Whether the name could be that of an end flag, or of its opposite."""
    words = words_of(name)
    if re.search(r"(?<![a-z])actions?(?![a-z])", words):  # as in `last_action` or `action_mask`
        return False
    return bool(_END_WORDS.search(words) or _CONTINUE_WORDS.search(words))


def check_rename(rename: Rename) -> None:
    for name, new_name in rename.items():
        if new_name is not None and not (isinstance(new_name, str) and role_of(new_name)):
            raise ValueError(
                f"rename must map {name!r} to None or one of {', '.join(NAMES)}, not {new_name!r}"
            )


def find_names(table: Iterable[str], rename: Rename, where: str = "") -> dict[str, str]:
    """The table's own name for each role of `NAMES` that it fills."""
    found: dict[str, str] = {}
    present = sorted(table, key=str)
    # A role's standard name comes first. A second flag of one kind is then checked like any
    # unknown flag, and so is refused only if it marks rows where no episode ends.
    for name in sorted(present, key=lambda name: rename.get(name, name) not in NAMES):
        role = role_of(rename.get(name, name))
        if role and found.setdefault(role, name) != name and role not in END_FLAGS:
            raise ValueError(
                f"{found[role]!r} and {name!r}{where} could both be the {role}: "
                f"leave one out, as with rename={{{name!r}: None}}"
            )
    for role in _REQUIRED:
        if role not in found:
            raise ValueError(
                f"the {role}{where} are missing: no array is named {' or '.join(NAMES[role])}. "
                f"There are: {', '.join(map(str, present[:20])) or 'none'}. "
                f"Name one with rename={{NAME: {role!r}}}"
            )
    return found


def matching(pattern: str, names: Sequence[str]) -> list[str]:
    """Brackets stand for themselves, as in `*_pos [rad]`, or else for a set, as in `joint_[12]`."""
    if pattern in names:
        return [pattern]
    as_text = [name for name in names if fnmatchcase(name, pattern.replace("[", "[[]"))]
    return as_text or [name for name in names if fnmatchcase(name, pattern)]


def choose(option: str, patterns: Iterable[str], names: Sequence[str]) -> list[str]:
    """The names that an option gives, whole or by patterns such as `joint_*`, in its order."""
    chosen = []
    for pattern in patterns:
        matches = matching(pattern, names)
        if not matches:
            listed = ", ".join(names[:40]) or "none"
            raise ValueError(f"{option}={pattern!r} matches nothing. There are: {listed}")
        chosen += matches
    return list(dict.fromkeys(chosen))
