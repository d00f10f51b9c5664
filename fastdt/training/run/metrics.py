"""A run's metrics: JSON Lines, TensorBoard's events if wanted, and the learning curve."""

import json
import os
from collections.abc import Mapping
from typing import Any

from fastdt._util.plots import plot_learning_curve
from fastdt.training.run.folder import CURVE, EVENTS, METRICS, RunFolder
from fastdt.training.run.learner import Position


class Metrics:
    def __init__(self, folder: RunFolder, position: Position, tensorboard: bool) -> None:
        """Drops what was logged after `position`, since those updates are made again."""
        self._folder = folder.path
        self._file = (folder.path / METRICS).open("a+b")
        self._file.seek(0)
        kept = self._file.read()[: position.metrics_bytes]
        self._file.truncate(kept.rfind(b"\n") + 1)  # A live run's copy can end within a line.
        self._events: Any = None
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._events = SummaryWriter(str(folder.path / EVENTS), purge_step=position.step + 1)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self._file.write(json.dumps({"step": step, **values}).encode() + b"\n")
        self._file.flush()
        for name, value in values.items() if self._events else ():
            self._events.add_scalar(name, value, step)

    def commit(self) -> int:
        """Puts the lines on disk, and returns their size."""
        os.fsync(self._file.fileno())
        return os.fstat(self._file.fileno()).st_size

    def lines(self) -> list[dict[str, float]]:
        self._file.seek(0)
        try:
            return [json.loads(line) for line in self._file if line.strip()]
        except ValueError as error:
            raise ValueError(f"{self._file.name} is damaged ({error}): remove it") from None

    def close(self) -> None:
        with self._file:
            if self._events:
                self._events.close()
            if lines := self.lines():
                plot_learning_curve(lines, self._folder / CURVE)
