"""The buffer's own file: safetensors, written a block at a time and memory-mapped if it is large.

The safetensors library does neither: it saves only whole arrays, and does not say where they lie.
"""

import dataclasses
import json
import math
import os
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from fastdt import _buffer
from fastdt._util.memory import PHYSICAL_MEMORY, check_fits_in_memory
from fastdt._util.plain_data import check_range, convert
from fastdt.data.arrays import Array
from fastdt.data.environment import Environment
from fastdt.data.layout import Layout
from fastdt.data.store import BufferSettings, Store, count_within
from fastdt.spec import Space
from fastdt.spec.spaces import MAX_CHOICES

FORMAT = "fastdt.buffer"
VERSION = 3
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
_MAP_ABOVE_BYTES = PHYSICAL_MEMORY // 4  # a smaller file is read whole, so it may change later
_DTYPES = {"F64": "<f8", "I64": "<i8", "F32": "<f4", "I32": "<i4", "U8": "u1"}
_STATISTICS = ("mean", "squared_deviations", "action_low", "action_high")


def is_buffer_file(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(256)
    return start[8:9] == b"{" and f'"{FORMAT}"'.encode() in start


def write(store: Store, file: BinaryIO, trim: bool) -> None:
    """The caller keeps other threads from adding meanwhile."""
    lengths, _, _ = store.core.episode_table()
    steps_seen, *statistics = store.core.statistics()
    state_mean, state_std, return_scale = store.core.normalization()
    steps = int(lengths.sum())
    capacity = max(steps, 1) if trim else store.settings.capacity
    seed = None if store.settings.seed is None else store.core.next_seed()
    settings = dataclasses.replace(store.settings, capacity=capacity, seed=seed)
    description = {
        "settings": dataclasses.asdict(settings),
        "layout": dataclasses.asdict(store.current_layout()),
        "steps_seen": steps_seen,
        "frozen": store.frozen,
        "return_scale": return_scale,
        "environment": dataclasses.asdict(store.environment),
    }
    metadata = {"format": FORMAT, "version": str(VERSION), "description": json.dumps(description)}
    entries = _entries(store.layout, len(lengths), steps)
    header = json.dumps({"__metadata__": metadata, **entries}).encode()
    header += b" " * (-(8 + len(header)) % 64)
    positions = {name: 8 + len(header) + e["data_offsets"][0] for name, e in entries.items()}

    def extend(arrays: dict[str, Array]) -> None:
        for name, array in arrays.items():
            file.seek(positions[name])
            positions[name] += file.write(array.data)

    file.write(len(header).to_bytes(8, "little") + header)
    extend(dict(zip(_STATISTICS, statistics, strict=True)))
    extend({"state_mean": state_mean, "state_std": state_std})
    for block in store.all_blocks():
        extend(block._asdict())


def read(
    file: BinaryIO,
    options: dict[str, Any],
    max_steps: int | None,
    memory_map: bool | None,
    stated: dict[str, Any] | None = None,
) -> Store:
    """`options` replace the saved settings, and `stated` fields of the saved environment."""
    opened = os.fstat(file.fileno())
    entries, description, start = _read_header(file)
    layout = Layout(**description["layout"])
    settings = BufferSettings(**description["settings"] | options)
    _check_keeps_layout(options, settings, layout)
    (episodes,), (steps,) = entries["lengths"]["shape"], entries["rewards"]["shape"]
    check_range("the number of episodes", episodes, 0, steps)
    check_range("the number of steps", steps, 0, _buffer.MAX_STEPS)
    if entries != _entries(layout, episodes, steps):
        raise ValueError("its arrays do not match its description")
    size = start + max(entry["data_offsets"][1] for entry in entries.values())
    if opened.st_size != size:
        raise ValueError(f"it has {opened.st_size:,} bytes, but its header describes {size:,}")

    if memory_map is None:
        memory_map = size > _MAP_ABOVE_BYTES

    def array(name: str) -> Array:
        first, stop = entries[name]["data_offsets"]
        check_fits_in_memory(name, stop - first)
        data = _read_at(file, start + first, stop - first)
        return np.frombuffer(data, _DTYPES[entries[name]["dtype"]]).reshape(entries[name]["shape"])

    lengths = array("lengths")
    if lengths.sum() != steps:
        raise ValueError(f"its episodes add up to {lengths.sum():,} steps, not {steps:,}")
    kept = episodes if max_steps is None else count_within(lengths, max_steps)
    kept_steps = int(lengths[:kept].sum())
    check_room(settings, kept, kept_steps)
    check_fits_in_memory("it", kept_steps * (4 if memory_map else layout.step_bytes))
    store = Store(settings, layout, Environment(**description["environment"] | (stated or {})))
    store.core.load(
        lengths[:kept],
        array("flags")[:kept],
        array("edges")[:kept],
        file.fileno(),
        [start + entries[name]["data_offsets"][0] for name in ("frames", "actions", "rewards")],
        memory_map,
        (convert("steps_seen", description["steps_seen"], int), *map(array, _STATISTICS)),
    )
    if description["frozen"]:
        store.freeze(array("state_mean"), array("state_std"), description["return_scale"])
    if os.fstat(file.fileno()).st_mtime_ns != opened.st_mtime_ns:
        raise ValueError("it was overwritten while it was being read")
    return store


def check_room(settings: BufferSettings, episodes: int, steps: int) -> None:
    """Refuses a dataset that does not fit, since loading must not drop episodes silently."""
    for name, needed in (("capacity", steps), ("max_episodes", episodes)):
        if needed > (getattr(settings, name) or needed):
            raise ValueError(
                f"it does not fit in {name}={getattr(settings, name):,}. Pass max_steps to read "
                "only its first episodes, or load it whole and call best()"
            )


def _check_keeps_layout(options: dict[str, Any], settings: BufferSettings, layout: Layout) -> None:
    stored = {
        "frame_stack": layout.frame_stack,
        "discrete": layout.discrete,
        "observation_keys": tuple(layout.columns),
    }
    for name in stored.keys() & options.keys():
        if getattr(settings, name) != stored[name]:
            raise ValueError(f"it was saved with {name}={stored[name]}, which cannot be changed")


def _read_at(file: BinaryIO, position: int, size: int) -> bytes:
    """Leaves the file's position alone, which the workers that read one snapshot share."""
    starts = range(0, size, 2**30)  # one call reads less than 2 GiB
    return b"".join(os.pread(file.fileno(), min(size - i, 2**30), position + i) for i in starts)


def _read_header(file: BinaryIO) -> tuple[dict[str, Any], dict[str, Any], int]:
    """The arrays' entries, the description, and where the arrays begin."""
    length = int.from_bytes(_read_at(file, 0, 8), "little")
    check_range("its header's length", length, 2, _MAX_HEADER_BYTES)
    entries = json.loads(_read_at(file, 8, length))
    metadata = entries.pop("__metadata__")
    if metadata["version"] not in map(str, range(1, VERSION + 1)):
        raise ValueError(
            f"it has format version {metadata['version']}, but this fastdt reads up to version "
            f"{VERSION}. Upgrade fastdt"
        )
    description = json.loads(metadata["description"])
    if metadata["version"] == "1":  # version 1 stored no environment
        description["environment"] = {}
    if metadata["version"] in ("1", "2"):
        n_choices = description["environment"].get("n_choices")
        description["layout"] = _with_spaces(description["layout"], n_choices)
    return entries, description, 8 + length


def _with_spaces(old: dict[str, Any], n_choices: int | None) -> dict[str, Any]:
    """The fields of a `Layout`, from the shapes that versions 1 and 2 have in place of spaces."""
    dtype = np.uint8 if old["images"] else np.float32
    lone = Space.of_array("", tuple(old["observation_shape"]), dtype)
    choices = Space.discrete(min(n_choices or 1, MAX_CHOICES))  # the store adds those of the steps
    return {
        "observation_spaces": old["observation_keys"] or (lone,),
        "action_space": choices if old["discrete"] else Space("", (old["action_size"],)),
        "uint8_keys": ("",) if old["images"] else (),
        "frame_stack": old["frame_stack"],
    }


def _entries(layout: Layout, episodes: int, steps: int) -> dict[str, Any]:
    """Where each array lies. Wider types come first, which aligns them all."""
    shape, stack = layout.observation_shape, layout.frame_stack
    frame = [layout.frame_bytes] if layout.pixels else [shape[0] // stack, *shape[1:]]
    frame_type = "U8" if layout.images or layout.pixels else "F32"
    moments = [layout.n_floats]
    arrays = {
        "lengths": ("I64", [episodes]),
        "mean": ("F64", moments),
        "squared_deviations": ("F64", moments),
        "action_low": ("F32", [layout.action_size]),
        "action_high": ("F32", [layout.action_size]),
        "state_mean": ("F32", [math.prod(shape)]),
        "state_std": ("F32", [math.prod(shape)]),
        "rewards": ("F32", [steps]),
        "actions": ("I32" if layout.discrete else "F32", [steps, *layout.action_shape]),
        "edges": (frame_type, [episodes, stack, *frame]),
        "frames": (frame_type, [steps, *frame]),
        "flags": ("U8", [episodes]),
    }
    entries, position = {}, 0
    for name, (dtype, dimensions) in arrays.items():
        stop = position + math.prod(dimensions) * np.dtype(_DTYPES[dtype]).itemsize
        entries[name] = {"dtype": dtype, "shape": dimensions, "data_offsets": [position, stop]}
        position = stop
    return entries
