"""Loading and saving, beside the time and memory of the bare arrays, with files in the cache."""

import os
import pickle
import subprocess
import sys
from functools import partial

import h5py
import numpy as np
import pytest

from benchmarks.harness import BRIEF_BUFFER, BUFFER, median_seconds
from benchmarks.speed.common import run_script
from benchmarks.workloads import MILLION, atari_episode, d4rl_arrays
from fastdt import TrajectoryBuffer

NEEDED = ("observations", "actions", "rewards", "terminals", "timeouts")
STORAGE = {"plain": {}, "chunked": {"chunks": True}, "gzip": {"compression": "gzip"}}


def write_d4rl(path, steps=MILLION, length=1000, **options):
    arrays = d4rl_arrays(steps, length)
    arrays["next_observations"] = np.roll(arrays["observations"], -1, 0)
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, **options)
    return path


def read_arrays(path, names):
    with h5py.File(path) as file:
        return [file[name][()] for name in names]


@pytest.mark.parametrize(
    ("storage", "length"), [("plain", 1000), ("plain", 20), ("chunked", 1000), ("gzip", 1000)]
)
def test_loading_d4rl(benchmark, compare, tmp_path, storage, length):
    path = write_d4rl(tmp_path / "data.hdf5", length=length, **STORAGE[storage])
    calls = {
        "fastdt": partial(TrajectoryBuffer.load, path),
        "h5py": partial(read_arrays, path, (*NEEDED, "next_observations")),
        "h5py, without next_observations": partial(read_arrays, path, NEEDED),
    }
    seconds = median_seconds(calls, BUFFER)
    ratio = seconds["fastdt"] / seconds["h5py"]
    benchmark.pedantic(calls["fastdt"], rounds=3)
    title = f"1M-step D4RL file, {storage}, episodes of {length}"
    compare(f"{title}: {ratio:.2f}x its arrays' time (target under 2x)", seconds)
    assert ratio < 2


MEASURE_MEMORY = """
import h5py, fastdt.data
figures.append(megabytes("VmRSS"))
buffer = fastdt.data.TrajectoryBuffer.load(sys.argv[1])
buffer.sample(64, 20)
figures.append(megabytes("VmRSS"))
"""


@pytest.mark.parametrize("storage", ["plain", "gzip"])
def test_memory(benchmark, report, tmp_path, storage):
    path = write_d4rl(tmp_path / "data.hdf5", **STORAGE[storage])
    raw = sum(array.nbytes for array in read_arrays(path, NEEDED))
    _, before, *after = benchmark.pedantic(run_script, (MEASURE_MEMORY, path))
    held, peak = (1e6 * (megabytes - before) / raw for megabytes in after)
    benchmark.extra_info.update(held=held, peak=peak)
    title = f"memory for {raw / 1e6:.0f} MB of steps from a {storage} file"
    report += ["", f"{title}: {held:.2f}x held (target 1.2x), {peak:.2f}x at the peak"]
    assert held <= 1.2


def test_other_sizes(benchmark, compare, tmp_path):
    small = write_d4rl(tmp_path / "small.hdf5", 1000, 100)
    arrays = d4rl_arrays(MILLION, 50)
    parts = np.split(arrays.pop("observations"), [11, 14], axis=1)
    keys = ("observation", "achieved_goal", "desired_goal")
    goals = arrays | {f"observations/{key}": part for key, part in zip(keys, parts, strict=True)}
    stacks, actions, rewards = atari_episode(1000)
    atari = {"observations": stacks[:-1], "actions": actions, "rewards": rewards}
    atari["terminals"] = np.arange(1000) == 999
    atari = {name: np.concatenate([array] * 10) for name, array in atari.items()}
    for name, columns in {"goals": goals, "atari": atari}.items():
        with h5py.File(tmp_path / name, "w") as file:
            file.update(columns)
    calls = {
        "1k steps": partial(TrajectoryBuffer.load, small),
        "  h5py, 1k": partial(read_arrays, small, (*NEEDED, "next_observations")),
        "1M steps of dicts": partial(TrajectoryBuffer.load, tmp_path / "goals"),
        "  h5py, dicts": partial(read_arrays, tmp_path / "goals", list(goals)),
        "10k stacks of Atari frames": partial(TrajectoryBuffer.load, tmp_path / "atari"),
        "  h5py, Atari": partial(read_arrays, tmp_path / "atari", list(atari)),
    }
    compare("loading other HDF5 files", median_seconds(calls, BRIEF_BUFFER))
    benchmark(calls["1k steps"])


def test_other_files(benchmark, compare, tmp_path):
    arrays = d4rl_arrays(MILLION)
    buffer, saved = TrajectoryBuffer.load(arrays), tmp_path / "saved"
    episodes = [{k: v[i : i + 1000] for k, v in arrays.items()} for i in range(0, MILLION, 1000)]
    (tmp_path / "data.pkl").write_bytes(pickle.dumps(episodes))
    np.savez(tmp_path / "data.npz", **arrays)
    with h5py.File(tmp_path / "minari.hdf5", "w") as file:
        for number, episode in enumerate(episodes):
            for name, array in episode.items():
                file.create_dataset(f"episode_{number}/{name}", data=array, chunks=True)
    groups = [f"episode_{number}/{name}" for number in range(1000) for name in NEEDED]

    def write_bare():
        with (tmp_path / "bare").open("wb") as file:
            file.writelines(array.data for array in arrays.values())
            file.flush()
            os.fsync(file.fileno())

    calls = {
        "save": partial(buffer.save, saved),
        "  write and fsync the arrays": write_bare,
        "load, memory-mapped": partial(TrajectoryBuffer.load, saved, memory_map=True),
        "load, into memory": partial(TrajectoryBuffer.load, saved, memory_map=False),
        "  np.fromfile": partial(np.fromfile, saved, np.uint8),
        "load a pickled list": partial(TrajectoryBuffer.load, tmp_path / "data.pkl"),
        "  pickle.load": lambda: pickle.loads((tmp_path / "data.pkl").read_bytes()),
        "load .npz": partial(TrajectoryBuffer.load, tmp_path / "data.npz"),
        "  np.load": lambda: dict(np.load(tmp_path / "data.npz")),
        "load Minari's HDF5": partial(TrajectoryBuffer.load, tmp_path / "minari.hdf5"),
        "  h5py": partial(read_arrays, tmp_path / "minari.hdf5", groups),
        "best(0.1)": partial(buffer.best, 0.1),
        "relabel_returns": partial(buffer.relabel_returns, discount=0.99),
    }
    compare("1M steps in 1,000 episodes", median_seconds(calls, BRIEF_BUFFER))
    benchmark(calls["load, memory-mapped"])


BARE_ENVPOOL = """
import envpool, numpy as np
envs, rng = envpool.make_gymnasium("Hopper-v4", num_envs=32), np.random.default_rng(0)
envs.reset()
for _ in range(20_000 // 32):
    envs.step(rng.uniform(-1, 1, (32, 3)))
"""


def test_commands(benchmark, compare, tmp_path):
    def python(*arguments):
        return partial(subprocess.check_output, [sys.executable, *map(str, arguments)])

    inspect = partial(python, "-m", "fastdt", "inspect")
    collect = partial(python, "-m", "fastdt", "collect", "--out", tmp_path / "out", "--overwrite")
    calls = {
        "inspect, 1k steps": inspect(write_d4rl(tmp_path / "small.hdf5", 1000)),
        "inspect, 1M steps": inspect(write_d4rl(tmp_path / "large.hdf5")),
        "collect 20k random Hopper steps": collect("random", "--env=Hopper-v4", "--steps=20000"),
        "  EnvPool alone": python("-Wignore", "-c", BARE_ENVPOOL),
    }
    compare("commands, start-up included", median_seconds(calls, BUFFER))
    benchmark.pedantic(calls["inspect, 1M steps"])
