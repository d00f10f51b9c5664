"""How much memory this process may use, so that too large an input is refused in advance."""

import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# The file that holds the limit, by controller. In cgroup v2 the controller's name is empty.
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}


def _group_limits(membership: Path, root: Path) -> Iterator[int]:
    """The limits of this process's control groups, which containers and cluster jobs set."""
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller in _LIMIT_FILES:
            for folder in (own := Path(group.lstrip("/")), *own.parents):
                # A container sees only its own group, and the text "max" means no limit.
                with suppress(OSError, ValueError):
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


def free_address_space() -> int | None:
    """The bytes left under `ulimit -v` or `ulimit -d`, or None without such a limit."""
    columns = {resource.RLIMIT_AS: 0, resource.RLIMIT_DATA: 5}  # each limit's column in statm
    free = [
        limit - int(Path("/proc/self/statm").read_text().split()[column]) * resource.getpagesize()
        for kind, column in columns.items()
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY
    ]
    return min(free, default=None)
