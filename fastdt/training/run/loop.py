"""The loop around any method's update: progress, metrics, evaluation, saving and stopping."""

import math
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch

from fastdt._util.progress import progress_bar
from fastdt.checkpoint import Checkpoint
from fastdt.policy import Policy
from fastdt.training.parts import data_range
from fastdt.training.parts.config import RunConfig
from fastdt.training.run.folder import RunFolder
from fastdt.training.run.learner import Learner, State
from fastdt.training.run.metrics import Metrics
from fastdt.training.run.processes import Processes
from fastdt.training.run.record import BEST

_DIVERGED_GROWTH = 100  # A loss this many times the first one counts as divergence.
_SMALL_LOSS = 0.01
_EVAL_ENVS = 32


Callback = Callable[[dict[str, float]], object]
Callbacks = Callback | Iterable[Callback]


@dataclass(frozen=True)
class Result:
    checkpoint: Path  # the last update's policy
    steps: int
    seconds: float  # over all resumptions
    loss: float | None = None
    mean_return: float | None = None
    # The policy that evaluated best or, without evaluation, had the least validation loss.
    best_checkpoint: Path | None = None
    best_return: float | None = None
    validation_loss: float | None = None
    best_validation_loss: float | None = None
    best_step: int | None = None


def checked_callbacks(callbacks: Callbacks) -> list[Callback]:
    listed = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
    if not all(map(callable, listed)):
        raise ValueError("callbacks must be functions that take a dict of metrics")
    return listed


def run(
    learner: Learner,
    start: State,
    config: RunConfig,
    folder: RunFolder,
    processes: Processes,
    callbacks: list[Callback],
) -> Result:
    """Goes on from `start`, which the folder already holds."""
    with _stop_requests() as stop:
        if processes.rank == 0:
            with closing(Metrics(folder, start.position, config.tensorboard)) as metrics:
                main = _MainProcess(learner, start, config, folder, metrics, callbacks)
                return main.run(processes, stop)
        step = start.position.step
        while step < config.steps:
            learner.update(step)
            step += 1
            if processes.any(stop.is_set()):
                raise KeyboardInterrupt
            if callbacks and processes.any(False):  # A callback has ended the run.
                break
    return Result(folder.latest, step, 0.0)


class _MainProcess:
    """The first process, which alone reports, evaluates and writes."""

    def __init__(
        self,
        learner: Learner,
        start: State,
        config: RunConfig,
        folder: RunFolder,
        metrics: Metrics,
        callbacks: list[Callback],
    ) -> None:
        self._learner, self._saved, self._config = learner, start, config
        self._folder, self._metrics, self._callbacks = folder, metrics, callbacks
        self._position = start.position  # Its step and seconds are those of the last save.
        self._unreported: dict[str, float] = {}  # what was logged since the callbacks last ran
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
            ends = self._report(first, [])
            if first == 0 and stop.is_set():  # An update would replace the unevaluated policy.
                self._say("stopped before the first update: continue with --resume")
                raise KeyboardInterrupt
            if ends and processes.count == 1:  # Any other process has begun the next update.
                self._say(f"a callback ended the run after update {first:,}")
                return self._result()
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
                    self._log_updates(step, recent)
                stopping = processes.any(stop.is_set())
                self._assess_and_save(step, stop, must_save=last or stopping)
                if stopping or (last and stop.is_set()):  # It may come in the last evaluation.
                    self._say(f"stopped after update {step:,}: continue with --resume")
                    raise KeyboardInterrupt
                if self._callbacks and processes.any(self._report(step, recent)):
                    self._say(f"a callback ended the run after update {step:,}")
                    break
        return self._result()

    def _result(self) -> Result:
        position = self._saved.position
        lines = (line for line in self._metrics.lines() if line["step"] == position.step)
        latest = {name: value for line in lines for name, value in line.items()}
        return Result(
            self._folder.latest,
            position.step,
            position.seconds,
            latest.get("loss"),
            latest.get("mean_return"),
            self._folder.path / BEST if position.has_best else None,
            position.best_return,
            latest.get("validation_loss"),
            position.best_validation_loss,
            position.best_step,
        )

    def _assess_and_save(self, step: int, stop: threading.Event, must_save: bool) -> None:
        evaluates = self._evaluates_after(step)
        loss = self._validate(step) if self._validates_after(step) else None
        least = self._position.best_validation_loss
        # A return says more than a loss, so the loss decides only where there is none.
        decides = not self._config.evaluates and self._position.best_return is None
        improved = decides and loss is not None and (least is None or loss < least)
        overdue = time.perf_counter() - self._saved_at >= self._config.save_seconds
        if evaluates or improved or overdue or must_save:
            checkpoint = self._checked_checkpoint(step)
            if evaluates:
                self._evaluate(checkpoint, step, stop)
            if improved:
                self._keep_as_best(checkpoint, step, best_validation_loss=loss)
            self._save(checkpoint, step)

    def _report(self, step: int, recent: list[dict[str, float]]) -> bool:
        """Gives the callbacks what was logged at this step. Returns whether one ends the run."""
        line, self._unreported, ends = self._unreported, {}, True
        try:
            answers = [call({"step": step, **line}) for call in self._callbacks if line]
            ends = any(answer is True or answer is np.True_ for answer in answers)
        finally:  # An error in a callback loses no work either.
            if ends and recent:
                self._log_updates(step, recent)
            if ends:
                self._save(self._checked_checkpoint(step), step)
        return ends

    def _evaluates_after(self, step: int) -> bool:
        config = self._config
        period = config.eval_every or math.ceil(config.steps / 10)
        return config.evaluates and (step % period == 0 or step == config.steps)

    def _validates_after(self, step: int) -> bool:
        """It costs about four updates, and a small dataset can be overfitted within hundreds."""
        config = self._config
        period = config.eval_every or min(math.ceil(config.steps / 10), config.log_every)
        return step % period == 0 or step == config.steps

    def _validate(self, step: int) -> float | None:
        loss = self._learner.validate()
        if loss is None:
            return None
        if not math.isfinite(loss):
            self._check_divergence({"loss": self._learner.probe(step)}, step)
            raise ValueError(f"the loss is {loss} on the held-out episodes, but finite in training")
        self._log(step, {"validation_loss": loss})
        return loss

    def _check_divergence(self, values: Mapping[str, float], step: int) -> None:
        loss, finite = values["loss"], all(map(math.isfinite, values.values()))
        if self._position.first_loss is None and finite:
            self._position = replace(self._position, first_loss=loss)
        limit = _DIVERGED_GROWTH * max(abs(self._position.first_loss or 0), 1)
        # A tanh head bounds the loss, so its divergence shows as a gradient of zero.
        saturated = values.get("head_gradient_norm") == 0 and loss > _SMALL_LOSS
        if saturated or not finite or loss > limit:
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

    def _log(self, step: int, values: Mapping[str, float]) -> None:
        line = {**values, **self._learner.progress()}
        self._metrics.log(step, line)
        self._unreported |= line

    def _log_updates(self, step: int, recent: list[dict[str, float]]) -> None:
        means = {name: fmean(each[name] for each in recent) for name in recent[0]}
        timing = {"updates_per_second": 1 / means["seconds"], "seconds": self._seconds()}
        self._log(step, means | timing)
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
        self._log(step, known)
        self._say(f"update {step:,}: mean return {result.mean_return:,.5g}")
        # Where returns have a ceiling, the policy that has trained longer wins a tie.
        if (best := self._position.best_return) is None or result.mean_return >= best:
            self._keep_as_best(checkpoint, step, best_return=result.mean_return)

    def _keep_as_best(self, checkpoint: Checkpoint, step: int, **score: Any) -> None:
        checkpoint.save(self._folder.path / BEST)
        self._learner.note_best()
        self._position = replace(self._position, best_step=step, **score)

    def _save(self, checkpoint: Checkpoint, step: int) -> None:
        n_bytes = self._metrics.commit()
        position = replace(
            self._position, step=step, seconds=self._seconds(), metrics_bytes=n_bytes
        )
        state = replace(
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
