"""`fastdt.validate`: how closely a policy reproduces logged actions."""

import os
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from fastdt._util import plots
from fastdt._util.plain_data import whole_number
from fastdt._util.progress import progress_bar
from fastdt._util.tables import format_table
from fastdt.checkpoint import Checkpoint
from fastdt.data import TrajectoryBuffer
from fastdt.data.arrays import Array
from fastdt.data.channel_names import indexed_names
from fastdt.data.loading import Source
from fastdt.engines import Precision
from fastdt.experiments.replay import MOST_ENVS, Replayed, replay
from fastdt.interop import load_checkpoint
from fastdt.policy import Policy
from fastdt.training.parts import data_range
from fastdt.training.parts.config import reading_options
from fastdt.training.parts.matching import check_data_fits, checked_buffer
from fastdt.training.run.record import DataRecord, RunRecord, episode_hashes, read_record

_PLOTTED_STEPS, _PLOTTED_CHANNELS = 500, 32
_LIMITS = """\
This cannot show that the policy succeeds, or that it is safe. At every step it was
given the logged history, so its mistakes never added up. And another action than the
logged one may be just as good."""


@dataclass(frozen=True)
class Validation:
    """The scores have a value for each action channel. Printing it gives a table."""

    metric: str  # "rmse", the root mean square error in raw units, or "accuracy" if discrete
    channels: tuple[str, ...]
    policy: Array
    mean_action: Array  # of always giving these episodes' mean action, or their most frequent
    previous_action: Array  # of repeating the logged action of the step before
    trained_on: Array | None  # the policy's, on as many of the episodes that it was trained on
    # Whether training saw none of the scored episodes. Only a run's own folder can tell.
    held_out: bool | None
    predicted: Array  # [steps, channels], the scored episodes end to end
    logged: Array
    lengths: Array

    def __str__(self) -> str:
        is_error = self.metric == "rmse"
        columns = {
            "policy": self.policy,
            "mean action" if is_error else "most frequent": self.mean_action,
            "previous action": self.previous_action,
        }
        if self.trained_on is not None:
            columns["policy, trained episodes"] = self.trained_on
        rows = zip(self.channels, *columns.values(), strict=True)
        table = format_table(
            ["RMS error" if is_error else "accuracy", *columns],
            ([name, *(format(x, ".4g" if is_error else ".1%") for x in xs)] for name, *xs in rows),
        )
        origin = {
            True: "that training never saw",
            False: "that the policy was trained on, so these scores flatter it",
            None: "that the policy may have been trained on",
        }[self.held_out]
        plural = "s" * (len(self.lengths) > 1)
        count = f"{len(self.lengths):,} episode{plural} ({len(self.logged):,} steps)"
        return f"Replayed {count} {origin}.\n\n{table}\n\n{_LIMITS}"

    def plot(self, file: str | os.PathLike[str]) -> None:
        """Draws predicted against logged actions into a .png, .svg or .pdf file.

        It shows the first 500 steps, of the first 32 channels.
        """
        steps, ends = slice(_PLOTTED_STEPS), self.lengths.cumsum()[:-1]
        curves = {
            name: (self.predicted[steps, index], self.logged[steps, index])
            for index, name in enumerate(self.channels[:_PLOTTED_CHANNELS])
        }
        plots.plot_actions(curves, ends[ends < _PLOTTED_STEPS].tolist(), file)


def validate(
    policy: str | os.PathLike[str] | Policy | Checkpoint,
    dataset: Source | TrajectoryBuffer,
    *,
    episodes: int | None = None,
    target_return: float | None = None,
    facts: dict[str, Any] | None = None,
    device: str = "cpu",
    threads: int = 1,
    precision: Precision = "float32",
    **reading: Any,
) -> Validation:
    """Replays logged episodes through the engine, and compares its actions with theirs.

    Args:
        policy: what `Policy.load` takes. A run's folder also tells how its dataset was read, and
            which episodes it trained on. Those are then scored apart.
        episodes: the most to replay, spread evenly over the dataset. By default, all.
        target_return: by default, each episode is asked for the return that it had.
        facts, device, threads, precision: as in `Policy.load`.
        reading: the options of `TrajectoryBuffer.load`. None unsets one of the run's.
    """
    source = policy.checkpoint if isinstance(policy, Policy) else policy
    record = read_record(source)
    checkpoint = load_checkpoint(source, **facts or {})
    limit = None if episodes is None else whole_number("episodes", episodes, 1, 2**40)
    data = _read(dataset, reading, record)
    check_data_fits(data, checkpoint)
    reads_returns = checkpoint.model.return_token and not checkpoint.plans
    checkpoint.check_takes_target(target_return)
    if reads_returns and target_return is None and not data.has_rewards:
        raise ValueError(
            "the policy reads a return-to-go, but the dataset has no rewards. Name them "
            "(--rewards, --success), or give a target (--target)"
        )

    scored, trained_on, held_out = _episodes_to_score(data, checkpoint, record and record.data)
    scored = _spread(scored, limit)
    trained_on = _spread(trained_on, len(scored))
    greedy = replace(checkpoint, acting=replace(checkpoint.acting, sample=False))
    runner = Policy(
        data_range.unchecked(greedy),
        num_envs=min(len(scored), MOST_ENVS),
        device=device,
        threads=threads,
        precision=precision,
        seed=0,
    )
    with progress_bar() as bar:
        task = bar.add_task("steps", total=data.episodes.lengths[[*scored, *trained_on]].sum())
        run = partial(
            replay, runner, data, target_return=target_return, advance=partial(bar.advance, task)
        )
        replayed, trained = run(scored), run(trained_on) if len(trained_on) else None
    return _scored(checkpoint, replayed, trained, held_out)


def _read(
    dataset: Source | TrajectoryBuffer, given: dict[str, Any], record: RunRecord | None
) -> TrajectoryBuffer:
    if isinstance(dataset, TrajectoryBuffer):
        return checked_buffer(dataset, given)
    stored, used = reading_options(record.settings) if record else {}, record and record.data
    if given.get("rewards") or given.get("success"):  # Either replaces the other.
        stored = {name: x for name, x in stored.items() if name not in ("rewards", "success")}
    elif used and used.has_reward_function and "rewards" not in given:
        raise ValueError(
            "the run's rewards came from a function: pass it again (rewards= in Python), "
            "or name a column (--rewards)"
        )
    stored["env_time_limit"] = used and used.env_time_limit
    options = {name: x for name, x in (stored | given).items() if x is not None}
    return TrajectoryBuffer.load(dataset, **options)


def _episodes_to_score(
    data: TrajectoryBuffer, policy: Checkpoint, used: DataRecord | None
) -> tuple[Array, Array, bool | None]:
    """Those to score, those to score apart as trained on, and `Validation.held_out`."""
    indices = np.arange(data.n_episodes)
    if used is None:
        return indices, indices[:0], None
    hashes = episode_hashes(data, policy)
    seen = np.isin(hashes, used.seen)
    # The policy was never meant to reproduce what `best_fraction` discarded.
    if len(new := indices[~seen & ~np.isin(hashes, used.discarded)]):
        return new, indices[seen], used.is_complete or None
    return (indices[seen], new, False) if seen.any() else (indices, new, used.is_complete or None)


def _spread(indices: Array, limit: int | None) -> Array:
    if limit is None or len(indices) <= limit:
        return indices
    return indices[np.arange(limit) * len(indices) // limit]


def _scored(
    checkpoint: Checkpoint, replayed: Replayed, trained: Replayed | None, held_out: bool | None
) -> Validation:
    space = checkpoint.acting.action_space_for(checkpoint.model)
    predicted, logged, lengths = replayed

    def score(actions: Array, truth: Array = logged) -> Array:
        if space.all_choices:
            return (actions == truth).mean(0)
        return np.sqrt(np.square(actions - truth, dtype=float).mean(0))

    if space.all_choices:
        counted = (np.unique_counts(column) for column in logged.T)
        usual = np.array([values[counts.argmax()] for values, counts in counted])
    else:
        usual = logged.mean(0, dtype=float)
    previous = np.roll(logged, 1, 0)
    previous[lengths.cumsum() - lengths] = usual  # An episode's first step has none before it.
    names = checkpoint.acting.action_names if space.shape else ()  # A Discrete's name its choices.
    return Validation(
        "accuracy" if space.all_choices else "rmse",
        names or tuple(indexed_names(space, "action")),
        score(predicted),
        score(usual),
        score(previous),
        None if trained is None else score(trained.predicted, trained.logged),
        held_out,
        *replayed,
    )
