"""Feeds the C library damaged and hostile files, under sanitizers and a memory limit.

A case depends only on its number. FASTDT_FUZZ_CASES=50000 runs more, and 700:701 repeats one.
"""

import copy
import dataclasses
import math
import os
import random
import struct
import subprocess
from collections import Counter, defaultdict

import numpy as np
import pytest

from fastdt import Policy
from fastdt._engine import checksum
from fastdt.compiler.binary import decode, encode
from fastdt.compiler.program import Program
from fastdt.interop.program_file import ProgramFile
from support.builds import built
from tests.episodes import MEMORY_VARIANTS, VARIANTS, random_checkpoint
from tests.native.library import Status

CASES = range(*map(int, os.environ.get("FASTDT_FUZZ_CASES", "1000").split(":")))
# These limits are well above fuzz.cpp's memory_limit, and catch the memory that escapes it.
ASAN_OPTIONS = "max_allocation_size_mb=128:hard_rss_limit_mb=600:quarantine_size_mb=32"
INTEGERS = [0, 1, -1, 2, 255, 4096, 2**16, 2**20, 2**24, 2**28, 2**30, 2**31 - 1, -(2**31)]
DOUBLES = [0.0, -1.0, 5e-324, 1e-30, 1e12, 1e30, 1e308, -1e308, math.inf, -math.inf, math.nan]


@pytest.fixture(scope="module")
def valid_files(tmp_path_factory, random_programs, policy_files):
    folder, variants = tmp_path_factory.mktemp("valid"), VARIANTS | MEMORY_VARIANTS
    names = "small_image", "d3rlpy_discrete", "torchrl", "spans", "coberl", "online_dt"
    named = {"action_names": ("x", "y", "z"), "horizon": 5, "sample": True}
    files = [
        Policy(random_checkpoint(variants[name], **named if name == "online_dt" else {})).save(
            folder / f"{name}.fastdt"
        )
        for name in names
    ]
    return [*files, *random_programs, policy_files("traced"), policy_files("hopper")]


def other_integer(value, rng):
    near = [value + 1, value - 1, value + 12, value - 12, 2 * value, value // 2, rng.randrange(80)]
    return int(np.int64(rng.choice(rng.choice([near, INTEGERS]))).astype(np.int32))


def other_array(array, rng):
    if rng.random() < 0.5:
        shape, axis = list(array.shape), rng.randrange(array.ndim)
        shape[axis] = rng.choice([1, shape[axis] + 1, max(shape[axis] - 1, 0), 2 * shape[axis]])
        return np.resize(array, shape)
    array = array.copy()
    if array.size:
        place = rng.randrange(array.size)
        integer = array.dtype.kind == "i"
        with np.errstate(over="ignore"):
            array.flat[place] = (
                other_integer(int(array.flat[place]), rng) if integer else rng.choice(DOUBLES)
            )
    return array


def other_sequence(items, rng):
    """Without an item, with one twice, with one moved, or empty."""
    result = list(items)
    if result:
        item = result.pop(rng.randrange(len(result)))
        for _ in range(rng.randrange(3)):
            result.insert(rng.randint(0, len(result)), item)
    return type(items)(result if rng.random() < 0.9 else [])


MUTATIONS = {
    bool: lambda value, _: not value,
    int: other_integer,
    float: lambda _, rng: rng.choice(DOUBLES),
    np.ndarray: other_array,
    list: other_sequence,
    tuple: other_sequence,
}


def parts_of(value):
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(enumerate(value)) if isinstance(value, list | tuple) else {}


def places(value, path=()):
    yield path, value
    for key, part in parts_of(value).items():
        yield from places(part, (*path, key))


def changed(value, path, change):
    if not path:
        return change(value)
    parts = parts_of(value)
    parts[path[0]] = changed(parts[path[0]], path[1:], change)
    if dataclasses.is_dataclass(value):
        vars(value := copy.copy(value)).update(parts)
        return value
    return getattr(value, "_make", type(value))(parts.values())


def with_other_field(contents, rng):
    """Every kind of field is as likely as any other, however many there are of it."""
    by_name = defaultdict(list)
    for path, value in places(contents):
        if type(value) in MUTATIONS:
            by_name[tuple(key for key in path if isinstance(key, str))[-2:]].append((path, value))
    path, old = rng.choice(rng.choice([each for name, each in by_name.items() if name]))
    new = MUTATIONS[type(old)](old, rng)
    paths = [path]
    if type(old) is int and rng.random() < 0.3:  # sizes that must agree change together
        paths = [path for path, value in places(contents) if type(value) is int and value == old]
    for path in paths:
        contents = changed(contents, path, lambda _: new)
    return contents


def hostile(data, rng):
    """A file with a right checksum, and wrong fields or wrong words."""
    if rng.random() < 0.75:
        file = decode(data, ProgramFile)
        contents = [file.rules, decode(file.program, Program)]
        for _ in range(rng.choice([1, 1, 2, 3])):
            contents = with_other_field(contents, rng)
        return ProgramFile("", contents[0], encode(contents[1])).to_bytes()
    # Counts and choices are small integers, unlike nearly all weights.
    words = np.frombuffer(data[:-16], "<i4").copy()
    place = rng.choice(np.flatnonzero((words[:-1] > 0) & (words[:-1] < 2**16))) + rng.randrange(2)
    words[place] = other_integer(int(words[place]), rng)
    return words.tobytes() + struct.pack("<2Q", *checksum(words.tobytes()))


def damaged(data, rng):
    place = rng.choice(
        [rng.randrange(len(data)), rng.randrange(40), len(data) - rng.randint(1, 20)]
    )
    flipped = bytearray(data)
    for each in {place, rng.choice([place, rng.randrange(len(data))])}:
        flipped[each] ^= 1 << rng.randrange(8)
    return rng.choice([flipped, flipped, data[:place], data + data[place:]])


def statuses(mutate, valid_files, folder):
    """How often a load gave each status. A file that ends the process stays in `folder`."""
    counts, findings, process = Counter(), [], None
    for case in CASES:
        process = process or subprocess.Popen(
            built("fuzz", "address"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=os.environ | {"ASAN_OPTIONS": ASAN_OPTIONS},
            text=True,
        )
        rng, file = random.Random(case), folder / f"{case}.fastdt"
        valid = rng.choice(valid_files)
        file.write_bytes(mutate(valid.read_bytes(), rng))
        print(f'{case} "{file}" "{valid}"', file=process.stdin, flush=True)
        if answer := process.stdout.readline():
            counts[Status(int(answer))] += 1
            file.unlink()
        else:
            report = process.communicate()[1][:1500]
            findings.append(f"{file}, from {valid.name}: status {process.returncode}\n{report}")
            process = None
    if process and (leaks := process.communicate()[1]):
        findings.append(leaks)
    print(counts)
    if findings:
        pytest.fail("\n".join(findings), pytrace=False)
    return counts


def test_a_damaged_file_is_refused(valid_files, tmp_path):
    assert set(statuses(damaged, valid_files, tmp_path)) == {Status.BAD_FILE}


def test_a_hostile_file_is_refused_or_runs_within_bounds(valid_files, tmp_path):
    counts = statuses(hostile, valid_files, tmp_path)
    assert counts[Status.OK] >= len(CASES) // 10  # or the engine would hardly be tested
