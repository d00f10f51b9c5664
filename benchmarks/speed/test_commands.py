"""Each command in a new process: on the smallest job, and on ever larger datasets."""

from statistics import median

import h5py
import pytest

from benchmarks.harness import take_turns
from benchmarks.speed.common import run_script
from benchmarks.workloads import MILLION, d4rl_arrays
from fastdt.envs.demo import HOPPER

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
    f"check {HOPPER} --max-steps 2 --timed-steps 1 {SHORT_EPISODES}": "typer, torch, envpool",
    "demo --steps 2": "typer, torch, envpool",
    f"train data {ONE_UPDATE}": TRAINING,
    f"finetune {HOPPER} --data data --env Hopper-v4 {ONLINE}": f"{TRAINING}, envpool",
    f"learn ppo --env CartPole-v1 {ONLINE}": f"{TRAINING}, envpool",
}


def command(folder, line):
    return run_script("from fastdt.cli import main; main()", *line.split(), cwd=folder)


@pytest.mark.parametrize("line", COMMANDS, ids=lambda line: line.split()[0])
def test_start_up(benchmark, report, tmp_path, line):
    command(tmp_path, f"collect {HOPPER} --env Hopper-v4 --episodes 2 --out data {SHORT_EPISODES}")
    turns = {
        "command": lambda: command(tmp_path, line)[:1],
        "imports": lambda: run_script(f"import {COMMANDS[line]}", cwd=tmp_path)[:1],
    }
    seconds, floor = map(median, benchmark.pedantic(take_turns, (turns, 3)).values())
    report.append(f"{line.split()[0]:<10}{seconds:6.2f} s; importing its libraries {floor:.2f} s")
    assert seconds < floor + 1.5


def test_dataset_sizes(benchmark, report, tmp_path):
    read = "import h5py; arrays = [column[:] for column in h5py.File('data.hdf5').values()]"

    def costs(steps):
        with h5py.File(tmp_path / "data.hdf5", "w") as file:
            file.update(d4rl_arrays(steps))
        return {
            "h5py alone": run_script(read, cwd=tmp_path),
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
