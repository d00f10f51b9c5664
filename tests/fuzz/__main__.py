"""Fuzzes the file readers and the bindings under a memory cap.

    python -m tests.fuzz [TARGET ...] [--cases N] [--first K]

A case depends only on its target and its number, so `--first K --cases 1` repeats it. For
sanitizers, build the extensions with them in a copy of the checkout:

    export CXXFLAGS="-fsanitize=address,undefined -fno-sanitize-recover=all"
    LDFLAGS=$CXXFLAGS python setup.py build_ext --inplace
    LD_PRELOAD="$(gcc -print-file-name=libasan.so) $(gcc -print-file-name=libstdc++.so)" \\
        ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 python -m tests.fuzz --no-cap
"""

import argparse
import faulthandler
import random
import resource
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

from fastdt._util import memory
from tests.fuzz import bindings, logs, readers

TARGETS = {
    target.__name__: target
    for target in (
        *(readers.checkpoints, readers.foreign_checkpoints, readers.runs, readers.buffers),
        *(readers.datasets, readers.hdf5_datasets, readers.minari_datasets, readers.atari_shards),
        *(readers.other_libraries, readers.lerobot_datasets, logs.tables, logs.bags),
        *(bindings.actors, bindings.window_engines, bindings.buffer_cores),
        bindings.training_kernels,
    )
}
PRETENDED_MEMORY = 2**28  # what a file claims beyond this is to be refused, not allocated
MOST_GROWTH = 2 * PRETENDED_MEMORY
CAP = 2**32
MOST_SECONDS = 60


def peak_memory():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def fuzz(name, numbers, folder, capped):
    """Whether every case worked or was refused, and not all were refused."""
    case, counts = TARGETS[name](folder), {"worked": 0, "refused": 0, "failed": 0}
    for number in numbers:
        print(f"{name} {number}", end="\r", file=sys.stderr)  # the last one shown has crashed
        faulthandler.dump_traceback_later(MOST_SECONDS, exit=True)
        before = peak_memory()
        try:
            try:
                case(random.Random(f"{name} {number}"))
                counts["worked"] += 1
            except (ValueError, FileNotFoundError):
                counts["refused"] += 1
            assert not capped or peak_memory() - before < MOST_GROWTH, "it took too much memory"
        except Exception:
            counts["failed"] += 1
            print(f"{name} {number}: {traceback.format_exc(-3, chain=False)}")
    print(f"{name}: {counts}", flush=True)
    return not counts["failed"] and counts["worked"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("targets", nargs="*", default=TARGETS, help=", ".join(TARGETS))
    parser.add_argument("--cases", type=int, default=2000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--no-cap", action="store_true", help="sanitizers reserve terabytes")
    options = parser.parse_args()
    faulthandler.enable()
    warnings.simplefilter("ignore")
    memory.PHYSICAL_MEMORY = PRETENDED_MEMORY
    if not options.no_cap:
        resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))
    numbers, passed = range(options.first, options.first + options.cases), []
    for name in options.targets:
        with tempfile.TemporaryDirectory() as folder:
            passed.append(fuzz(name, numbers, Path(folder), not options.no_cap))
    sys.exit(not all(passed))


main()
