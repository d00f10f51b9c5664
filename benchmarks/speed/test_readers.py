"""Other libraries' datasets: loading beside the bare read of the same arrays, and at 10x the size.

Steps have 17 observations and 6 actions, in episodes of 200. Files are in the page cache.
"""

import io
import pickle
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import av
import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from benchmarks.harness import Schedule, median_seconds
from benchmarks.speed.common import run_script
from benchmarks.workloads import d4rl_arrays
from fastdt import TrajectoryBuffer
from support.robot_files import pickle_tianshou, write_lerobot, write_nested_hdf5

LENGTH, ENVIRONMENTS = 200, 5
READING = Schedule(5)
MOST_RATIO = 2
MOST_GROWTH = 15  # at ten times the size: linear, with room for what leaves the CPU's caches


def frames(steps, side):
    """A texture that drifts, which compresses about as a camera's view does."""
    texture = np.random.default_rng(0).integers(256, size=(side // 2, side // 4, 3), dtype=np.uint8)
    view = np.asarray(Image.fromarray(texture).resize((side, 2 * side)))
    return np.stack([view[step % side :][:side] for step in range(steps)])


def transitions(steps):
    arrays = d4rl_arrays(steps, LENGTH)
    return arrays | {"next_observations": np.roll(arrays["observations"], -1, 0)}


def lerobot(path, steps, version="v3.0", camera=None):
    arrays = d4rl_arrays(steps)
    features = {"observation.state": arrays["observations"], "action": arrays["actions"]}
    features |= {"observation.image": frames(steps, 96)} if camera else {}
    cameras = {camera: ["observation.image"]} if camera else {}
    lengths = [LENGTH] * (steps // LENGTH)
    write_lerobot(path, version, features, lengths, per_file=len(lengths), **cameras)


def read_lerobot(root):
    tables, pictures = [pq.ParquetFile(file).read() for file in root.glob("data/*/*")], []
    for table in tables:
        if "observation.image" in table.column_names:
            cells = table["observation.image"].to_pylist()
            pictures += [np.asarray(Image.open(io.BytesIO(cell["bytes"]))) for cell in cells]
    for file in root.rglob("*.mp4"):
        with av.open(file) as video:
            video.streams.video[0].cctx.thread_type = "AUTO"
            pictures += [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
    return tables, pictures


def robomimic(path, steps, camera=False):
    arrays, demos = d4rl_arrays(steps, LENGTH), {}
    seen = dict(zip("abcd", np.split(arrays["observations"], [3, 7, 9], axis=1), strict=True))
    seen |= {"image": frames(steps, 84)} if camera else {}
    for number in range(steps // LENGTH):
        rows = slice(number * LENGTH, (number + 1) * LENGTH)
        demo = {name: arrays[name][rows] for name in ("actions", "rewards")}
        demo |= {name: {key: x[rows] for key, x in seen.items()} for name in ("obs", "next_obs")}
        demos[f"demo_{number}"] = demo | {"dones": arrays["timeouts"][rows]}
    write_nested_hdf5(path, {"data": demos})


def read_hdf5(path):
    def read(node):
        return node[()] if isinstance(node, h5py.Dataset) else [read(x) for x in node.values()]

    with h5py.File(path) as file:
        return read(file)


def imitation(path, steps):
    arrays, episodes = d4rl_arrays(steps), steps // LENGTH
    observations = np.concatenate([arrays["observations"], arrays["observations"][:episodes]])
    ends = {"indices": np.arange(LENGTH, steps, LENGTH), "terminal": np.ones(episodes, bool)}
    with path.open("wb") as file:  # compressed, as imitation writes it
        np.savez_compressed(
            file, obs=observations, acts=arrays["actions"], rews=arrays["rewards"], **ends
        )


def tianshou(path, steps, write):
    """A full vector buffer. Like Tianshou's, it holds each step again in its environment's ring."""
    names = ("obs", "act", "rew", "terminated", "truncated", "obs_next")
    batch = dict(zip(names, transitions(steps).values(), strict=True))
    batch["done"], size = batch["truncated"].copy(), steps // ENVIRONMENTS
    offsets = np.arange(0, steps, size)
    rings = np.array([{name: x[i : i + size] for name, x in batch.items()} for i in offsets])
    attributes = {"_offset": offsets, "_lengths": np.full(ENVIRONMENTS, size), "maxsize": steps}
    write(path, attributes | {"_meta": batch, "buffers": rings, "last_index": offsets + LENGTH - 1})


class _Unpickler(pickle.Unpickler):
    def find_class(self, module, name):
        is_absent = module.startswith("tianshou")
        return type(name, (), {}) if is_absent else super().find_class(module, name)


def read_pickle(path):
    with path.open("rb") as file:
        return _Unpickler(file).load()


def tensors(path, steps):
    torch.save({name: torch.from_numpy(x) for name, x in transitions(steps).items()}, path)


def user_block(path, steps):
    write_nested_hdf5(path, transitions(steps), userblock_size=512)


class Format(NamedTuple):
    write: Callable
    bare_read: Callable
    steps: int
    imports: str = "numpy"  # those that loading needs, whose memory is not counted


ARROW, VIDEO = "pyarrow.parquet, pyarrow.compute", "pyarrow.parquet, pyarrow.compute, av, PIL.Image"
FORMATS = {
    "LeRobot 3.0": Format(lerobot, read_lerobot, 500_000, ARROW),
    "LeRobot 2.1": Format(partial(lerobot, version="v2.1"), read_lerobot, 60_000, ARROW),
    "LeRobot, video": Format(partial(lerobot, camera="videos"), read_lerobot, 2000, VIDEO),
    "LeRobot, PNG": Format(partial(lerobot, camera="images"), read_lerobot, 2000, VIDEO),
    "robomimic": Format(robomimic, read_hdf5, 40_000, "h5py"),
    "robomimic, camera": Format(partial(robomimic, camera=True), read_hdf5, 4000, "h5py"),
    "imitation": Format(imitation, lambda path: dict(np.load(path)), 200_000),
    "Tianshou, pickle": Format(partial(tianshou, write=pickle_tianshou), read_pickle, 10**6),
    "Tianshou, HDF5": Format(partial(tianshou, write=write_nested_hdf5), read_hdf5, 10**6, "h5py"),
    "torch.save": Format(tensors, torch.load, 10**6, "fastdt.interop.torch_file"),
    "HDF5, user block": Format(user_block, read_hdf5, 10**6, "h5py"),
}

MEASURE_MEMORY = """
import fastdt.data, {}
figures.append(megabytes("VmRSS"))
buffer = fastdt.data.TrajectoryBuffer.load(sys.argv[1])
"""


@pytest.mark.parametrize("name", FORMATS)
def test_reading(benchmark, conclude, tables, tmp_path, name):
    write, bare_read, steps, imports = FORMATS[name]
    write(large := tmp_path / "large", steps)
    write(small := tmp_path / "small", steps // 10)
    calls = {
        "fastdt": partial(TrajectoryBuffer.load, large),
        "bare": partial(bare_read, large),
        "a tenth": partial(TrajectoryBuffer.load, small),
    }
    assert benchmark.pedantic(calls["fastdt"]).n_steps == steps
    seconds = median_seconds(calls, READING)
    runs = (run_script(MEASURE_MEMORY.format(imports), path) for path in (large, small))
    megabytes, tenth = (peak - before for _, before, peak in runs)
    ratio = seconds["fastdt"] / seconds["bare"]
    growths = {"time": seconds["fastdt"] / seconds["a tenth"], "memory": megabytes / tenth}
    tables["Loading other libraries' datasets"].append(
        {
            "Format": name,
            "Steps": f"{steps:,}",
            "fastdt, ms": f"{1e3 * seconds['fastdt']:,.0f}",
            "Bare read, ms": f"{1e3 * seconds['bare']:,.0f}",
            "Ratio": f"{ratio:.2f}",
            "Peak, MB": f"{megabytes:,.0f}",
            **{f"Growth of {key}": f"{growth:.1f}" for key, growth in growths.items()},
        }
    )
    conclude(
        f"{ratio:.2f}x the bare read's time (target {MOST_RATIO}x)",
        ratio <= MOST_RATIO and max(growths.values()) <= MOST_GROWTH,
        ratio=ratio,
        **growths,
    )
