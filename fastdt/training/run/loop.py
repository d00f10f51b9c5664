"""The loop around any method's update: progress, metrics, evaluation, saving and stopping."""

import dataclasses
import math
import signal
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from fastdt._util.progress import progress_bar
from fastdt.checkpoint import Checkpoint
from fastdt.policy import Policy
from fastdt.training.parts import data_range
from fastdt.training.parts.config import RunConfig
from fastdt.training.run.folder import BEST, RunFolder
from fastdt.training.run.learner import Learner, Position, State
from fastdt.training.run.metrics import Metrics
from fastdt.training.run.processes import Processes

_DIVERGED_GROWTH = 100  # A loss this many times the first one counts as divergence.
_SMALL_LOSS = 0.01
_EVAL_ENVS = 32


@dataclass(frozen=True)
class Result:
    checkpoint: Path  # the last update's policy
    steps: int
    seconds: float  # over all resumptions
    loss: float | None = None
    mean_return: float | None = None
    best_checkpoint: Path | None = None  # the policy that evaluated best
    best_return: float | None = None


def run(
    learner: Learner, start: State, config: RunConfig, folder: RunFolder, processes: Processes
) -> Result:
    """Goes on from `start`, which the folder already holds."""
    with _stop_requests() as stop:
        if processes.rank == 0:
            with closing(Metrics(folder, start.position, config.tensorboard)) as metrics:
                return _MainProcess(learner, start, config, folder, metrics).run(processes, stop)
        for step in range(start.position.step, config.steps):
            learner.update(step)
            if processes.any(stop.is_set()):
                raise KeyboardInterrupt
    return Result(folder.latest, config.steps, 0.0)


class _MainProcess:
    """The first process, which alone reports, evaluates and writes."""

    def __init__(
        self, learner: Learner, start: State, config: RunConfig, folder: RunFolder, metrics: Metrics
    ) -> None:
        self._learner, self._saved, self._config = learner, start, config
        self._folder, self._metrics = folder, metrics
        self._first_loss, self._best_return = start.position.first_loss, start.position.best_return
        self._saved_at = time.perf_counter()
        self._began = self._saved_at - start.position.seconds
        self._bar = progress_bar()

    def run(self, processes: Processes, stop: threading.Event) -> Result:
        config, first = self._config, self._saved.position.step
        evaluated = {line["step"] for line in self._metrics.lines() if "mean_return" in line}
        due = self._evaluates_after(first) if first else config.evaluates_start
        if due and first not in evaluated:  # The run is new, or was stopped in an evaluation.
            checkpoint = self._checked_checkpoint(first)
            self._evaluate(checkpoint, first, stop)
            self._save(checkpoint, first)
            if first == 0 and stop.is_set():  # An update would replace the unevaluated policy.
                self._say("stopped before the first update: continue with --resume")
                raise KeyboardInterrupt
        recent: list[dict[str, float]] = []
        with self._bar as bar:
            task = bar.add_task("updates", total=config.steps, completed=first)
            for step in range(first + 1, config.steps + 1):
                began, last = time.perf_counter(), step == config.steps
                values = self._learner.update(step - 1)
                self._check_divergence(values, step)
                recent.append(values | {"seconds": time.perf_counter() - began})
                means = {
                    name: fmean(each[name] for each in recent[-100:])
                    for name in ("loss", "seconds")
                }
                description = f"loss {means['loss']:.4g}, {1 / means['seconds']:.1f} updates/s"
                bar.update(task, completed=step, description=description)
                if step % config.log_every == 0 or last:
                    self._log(step, recent)
                stopping = processes.any(stop.is_set())
                evaluates = self._evaluates_after(step)
                overdue = time.perf_counter() - self._saved_at >= config.save_seconds
                if evaluates or overdue or last or stopping:
                    checkpoint = self._checked_checkpoint(step)
                    if evaluates:
                        self._evaluate(checkpoint, step, stop)
                    stopping |= last and stop.is_set()  # The request came in the last evaluation.
                    self._save(checkpoint, step)
                if stopping:
                    self._say(f"stopped after update {step:,}: continue with --resume")
                    raise KeyboardInterrupt
        lines = (line for line in self._metrics.lines() if line["step"] == config.steps)
        latest = {name: value for line in lines for name, value in line.items()}
        return Result(
            self._folder.latest,
            self._saved.position.step,
            self._saved.position.seconds,
            latest.get("loss"),
            latest.get("mean_return"),
            None if self._best_return is None else self._folder.path / BEST,
            self._best_return,
        )

    def _evaluates_after(self, step: int) -> bool:
        config = self._config
        period = config.eval_every or math.ceil(config.steps / 10)
        return bool(config.env and config.eval_episodes) and (
            step % period == 0 or step == config.steps
        )

    def _check_divergence(self, values: Mapping[str, float], step: int) -> None:
        loss, finite = values["loss"], all(map(math.isfinite, values.values()))
        if self._first_loss is None and finite:
            self._first_loss = loss
        # A tanh head bounds the loss, so its divergence shows as a gradient of zero.
        saturated = values.get("head_gradient_norm") == 0 and loss > _SMALL_LOSS
        if saturated or not finite or loss > _DIVERGED_GROWTH * max(abs(self._first_loss or 0), 1):
            raise ValueError(
                f"training diverged at update {step:,}, with a loss of {loss:.3g}"
                f"{' and no gradient' * saturated}. "
                f"{self._folder.path} keeps the policy of update {self._saved.position.step:,}. "
                "Try a lower --learning-rate"
            )

    def _checked_checkpoint(self, step: int) -> Checkpoint:
        """An update's loss is from before its step, so the new weights are tested on a batch."""
        self._check_divergence({"loss": self._learner.probe(step)}, step)
        return self._learner.checkpoint()

    def _log(self, step: int, recent: list[dict[str, float]]) -> None:
        means = {name: fmean(each[name] for each in recent) for name in recent[0]}
        timing = {"updates_per_second": 1 / means["seconds"], "seconds": self._seconds()}
        self._metrics.log(step, means | timing | self._learner.progress())
        recent.clear()

    def _evaluate(self, checkpoint: Checkpoint, step: int, stop: threading.Event) -> None:
        from fastdt.envs import evaluate

        def check_stop(*_: int) -> None:
            if stop.is_set():
                raise InterruptedError

        config = self._config
        num_envs = min(config.eval_episodes, _EVAL_ENVS)
        threads = min(torch.get_num_threads(), num_envs)
        unchecked = data_range.unchecked(checkpoint)
        policy = Policy(unchecked, num_envs=num_envs, threads=threads, seed=config.seed)
        try:
            with redirect_stdout(sys.stderr):  # Environments may print.
                result = evaluate(
                    policy,
                    config.env,
                    config.eval_episodes,
                    seed=config.seed,
                    env_options=config.env_options,
                    progress=check_stop,
                )
        except InterruptedError:
            return
        values = {
            name: getattr(result, name)
            for name in ("mean_return", "standard_error", "normalized_score")
        }
        known = {name: value for name, value in values.items() if value is not None}
        self._metrics.log(step, known | self._learner.progress())
        self._say(f"update {step:,}: mean return {result.mean_return:,.5g}")
        # Where returns have a ceiling, the policy that has trained longer wins a tie.
        if self._best_return is None or result.mean_return >= self._best_return:
            checkpoint.save(self._folder.path / BEST)
            self._best_return = result.mean_return

    def _save(self, checkpoint: Checkpoint, step: int) -> None:
        position = Position(
            step, self._seconds(), self._first_loss, self._best_return, self._metrics.commit()
        )
        state = dataclasses.replace(
            self._saved, position=position, checkpoint=checkpoint, tensors=self._learner.tensors()
        )
        self._folder.save(state)
        self._saved, self._saved_at = state, time.perf_counter()

    def _seconds(self) -> float:
        return time.perf_counter() - self._began

    def _say(self, text: str) -> None:
        self._bar.console.out(text, highlight=False)


@contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Ctrl-C and SIGTERM wait for the update to end and be saved. A second Ctrl-C does not."""
    stop = threading.Event()

    def request(number: int, _frame: Any) -> None:
        if stop.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        stop.set()

    may_handle = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if may_handle else ()
    before = {number: signal.signal(number, request) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
