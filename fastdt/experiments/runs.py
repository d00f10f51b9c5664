"""`fastdt.compare`: several runs' returns, as one table."""

import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from fastdt._util import plots
from fastdt._util.plain_data import whole_number
from fastdt._util.progress import progress_bar
from fastdt._util.tables import format_table
from fastdt.engines import Precision
from fastdt.envs.adapters import EnvSource
from fastdt.envs.evaluation import MAX_EPISODES, environment_for, evaluate
from fastdt.experiments.groups import group_runs
from fastdt.experiments.intervals import estimate
from fastdt.interop import load_checkpoint
from fastdt.policy import Policy

Run = str | os.PathLike[str]

_ENOUGH_RUNS = 10


class Group(NamedTuple):
    """Runs that differ only in their seed."""

    name: str
    runs: list[str]
    mean_returns: list[float]  # of each run
    iqm: float  # their interquartile mean
    low: float  # of its 95% interval
    high: float


@dataclass(frozen=True)
class Comparison:
    """Printing it gives a table."""

    groups: list[Group]
    episodes: int  # of each run

    def __str__(self) -> str:
        digits = max(4 - len(str(int(max(max(-x.low, x.high) for x in self.groups)))), 0)
        number = f"{{:,.{digits}f}}".format
        rows = []
        for group in self.groups:
            interval = f"{number(group.low)} to {number(group.high)}"
            rows.append([group.name, str(len(group.runs)), number(group.iqm), interval])
            pairs = zip(group.runs, group.mean_returns, strict=True)
            rows += [[f"  {run}", "", number(mean), ""] for run, mean in pairs]
        text = format_table(["", "runs", "return", "95% interval"], rows)
        text += (
            f"\n\nA run's return is the mean of {self.episodes:,} episodes, and a group's is the "
            "interquartile mean of its runs'."
        )
        if min(len(group.runs) for group in self.groups) < _ENOUGH_RUNS:
            text += (
                f"\nWith under {_ENOUGH_RUNS} runs in a group, a bootstrap interval is too narrow."
            )
        return text

    def plot(self, file: str | os.PathLike[str]) -> None:
        """Draws each group's interval and runs into a .png, .svg or .pdf file."""
        rows = [(x.name, x.mean_returns, x.iqm, x.low, x.high) for x in self.groups]
        plots.plot_intervals(rows, file)


def compare(
    runs: Iterable[Run] | Mapping[str, Iterable[Run]],
    env: EnvSource | None = None,
    episodes: int = 10,
    *,
    seed: int = 0,
    env_options: Mapping[str, Any] | None = None,
    num_envs: int = 128,
    device: str = "cpu",
    threads: int = 1,
    precision: Precision = "float32",
    **facts: Any,
) -> Comparison:
    """Evaluates each run from the same starts, and gives each group's interquartile mean.

    Args:
        runs: folders or files. Those that differ only in their seed make a group.
            A dict names the groups itself.
        env, episodes, seed, env_options: as in `fastdt.envs.evaluate`.
        facts: as in `Policy.load`, such as `target_return`. So are the other options.
    """
    episodes = whole_number("episodes", episodes, 1, MAX_EPISODES)
    named = {str(k): _listed(x) for k, x in runs.items()} if isinstance(runs, Mapping) else {}
    names = _listed([run for own in named.values() for run in own] or runs)
    checkpoints = {run: load_checkpoint(run, **facts) for run in names}
    groups = named or group_runs(checkpoints)
    tasks = {run: environment_for(x, env, env_options or {}) for run, x in checkpoints.items()}
    first, first_options = tasks[names[0]]
    for run, (task, options) in tasks.items():
        checkpoints[run].check_takes_target(facts.get("target_return"))
        # An imported policy states no options, and gets the defaults that the others state.
        differing = (x for x in options if options[x] != first_options.get(x, options[x]))
        if fault := "its id (--env)" if task != first else next(differing, None):
            raise ValueError(
                f"the environments of {names[0]} and {run} differ in {fault}, so their returns "
                "cannot be compared. Set that for all runs"
            )

    returns = {}
    with progress_bar() as bar, redirect_stdout(sys.stderr):  # Environments may print.
        for run in bar.track(names, description="runs"):
            try:
                policy = Policy(
                    checkpoints[run],
                    num_envs=min(num_envs, episodes),
                    device=device,
                    threads=threads,
                    precision=precision,
                    seed=seed,
                )
                played = evaluate(policy, env, episodes, seed=seed, env_options=env_options)
            except ValueError as error:
                raise ValueError(f"{run}: {error}") from error
            returns[run] = played

    def summary(name: str, own: list[str]) -> Group:
        means = [returns[run].mean_return for run in own]
        return Group(name, own, means, *estimate([returns[run].returns for run in own]))

    return Comparison([summary(*each) for each in groups.items()], episodes)


def _listed(runs: Run | Iterable[Run]) -> list[str]:
    names = [os.fspath(run) for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
    if not names:
        raise ValueError("there is no run to compare")
    places = [Path(name).expanduser().resolve() for name in names]
    for name in (
        name for name, place in zip(names, places, strict=True) if places.count(place) > 1
    ):
        raise ValueError(f"{name} is given twice, which would make its interval too narrow")
    return names
