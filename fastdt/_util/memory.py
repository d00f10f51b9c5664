"""Refusing what cannot fit, before it is allocated."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# By controller: version 2 of Linux's control groups names none.
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}


def _group_limits(membership: Path, root: Path) -> Iterator[int]:
    """Those of a container or a cluster's job: of each control group that this process is in."""
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller in _LIMIT_FILES:
            for folder in (own := Path(group.lstrip("/")), *own.parents):
                with suppress(OSError, ValueError):  # a container sees only its own; "max" is none
                    yield int((root / controller / folder / _LIMIT_FILES[controller]).read_text())


PHYSICAL_MEMORY = min(
    [
        os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        *_group_limits(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")),
    ]
)


class TooLargeError(ValueError):
    pass


def check_fits_in_memory(name: str, n_bytes: int, advice: str = "") -> None:
    if n_bytes > PHYSICAL_MEMORY:
        raise TooLargeError(
            f"{name} would take {n_bytes / 1e9:,.1f} GB, "
            f"but this process can have {PHYSICAL_MEMORY / 1e9:,.1f} GB of memory{advice}"
        )
