"""Each command in a new process: on the smallest job, and on ever larger datasets."""

import subprocess
import sys
import time
from statistics import median

import h5py
import pytest

from benchmarks.buffer_cases import MILLION, d4rl_arrays
from fastdt.cli.demo import HOPPER

ONE_UPDATE = "--out run --overwrite --steps 1"
SHORT_EPISODES = "--env-option max_episode_steps=5"
ONLINE = f"{ONE_UPDATE} --eval-episodes 1 {SHORT_EPISODES}"
TRAINING = "typer, torch._dynamo, matplotlib.figure"  # PyTorch's optimisers import its compiler
# The command, and the libraries that it cannot do without.
COMMANDS = {
    "--help": "typer.rich_utils",
    "inspect data": "typer, numpy",
    f"convert {HOPPER} converted --overwrite": "typer, numpy",
    f"eval {HOPPER} --episodes 1 {SHORT_EPISODES}": "typer, envpool",
    f"collect {HOPPER} --env Hopper-v4 --episodes 1 --out more --overwrite {SHORT_EPISODES}": (
        "typer, envpool"
    ),
    f"bench {HOPPER} --steps 1": "typer, torch",
    f"check {HOPPER} --max-steps 2 --timed-steps 1": "typer, torch, envpool",
    "demo --steps 2": "typer, torch, envpool",
    f"train data {ONE_UPDATE}": TRAINING,
    f"finetune {HOPPER} --data data --env Hopper-v4 {ONLINE}": f"{TRAINING}, envpool",
    f"learn ppo --env CartPole-v1 {ONLINE}": f"{TRAINING}, envpool",
}


def run(folder, script, *arguments):
    """Seconds, and megabytes at the peak."""
    at_exit = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))\n"
    began = time.perf_counter()
    line = [sys.executable, "-c", at_exit + script, *arguments]
    status = subprocess.run(line, cwd=folder, stdout=subprocess.PIPE, check=True, text=True).stdout
    return time.perf_counter() - began, int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def command(folder, line):
    return run(folder, "from fastdt.cli import main; main()", *line.split())


@pytest.mark.parametrize("line", COMMANDS, ids=lambda line: line.split()[0])
def test_start_up(benchmark, report, tmp_path, line):
    command(tmp_path, f"collect {HOPPER} --env Hopper-v4 --episodes 2 --out data {SHORT_EPISODES}")

    def three_turns():
        imports = f"import {COMMANDS[line]}"
        return [(command(tmp_path, line)[0], run(tmp_path, imports)[0]) for _ in range(3)]

    seconds, floor = map(median, zip(*benchmark.pedantic(three_turns, rounds=1), strict=True))
    report.append(f"{line.split()[0]:<10}{seconds:6.2f} s; importing its libraries {floor:.2f} s")
    assert seconds < floor + 1.5


def test_dataset_sizes(benchmark, report, tmp_path):
    read = "import h5py; arrays = [column[:] for column in h5py.File('data.hdf5').values()]"

    def costs(steps):
        with h5py.File(tmp_path / "data.hdf5", "w") as file:
            file.update(d4rl_arrays(steps))
        return {
            "h5py alone": run(tmp_path, read),
            "inspect": command(tmp_path, "inspect data.hdf5"),
            "train": command(tmp_path, f"train data.hdf5 {ONE_UPDATE}"),
        }

    sizes = 1000, 2 * MILLION, 20 * MILLION
    _, usual, large = results = benchmark.pedantic(lambda: list(map(costs, sizes)), rounds=1)
    report += ["", f"{'steps':<12}" + "".join(f"{steps:20,}" for steps in sizes)]
    for name in usual:
        cells = (f"{each[name][0]:9.2f} s{each[name][1]:6,.0f} MB" for each in results)
        report.append(f"{name:<12}" + "".join(cells))
    for name in ("inspect", "train"):
        assert all(x <= 10 * y for x, y in zip(large[name], usual[name], strict=True))
