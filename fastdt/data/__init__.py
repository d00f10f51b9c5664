"""The trajectory buffer, and the datasets that it reads."""

from fastdt.data.batches import Hindsight, Transitions, Windows
from fastdt.data.buffer import TrajectoryBuffer
from fastdt.data.environment import Environment
from fastdt.data.recording import record

__all__ = ["Environment", "Hindsight", "TrajectoryBuffer", "Transitions", "Windows", "record"]
