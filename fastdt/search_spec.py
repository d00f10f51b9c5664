"""How a Trajectory Transformer plans, as plain data."""

from dataclasses import dataclass
from typing import Literal

from fastdt._util.plain_data import PlainData, check_range

Objective = Literal["reward", "likelihood"]

MAX_BEAMS = 2**24
MAX_STEPS = 65_536


@dataclass(frozen=True)
class SearchSpec(PlainData):
    """docs/planning.md describes these. `Policy.load` can replace all but the discount."""

    objective: Objective = "reward"
    beam_width: int = 32
    horizon: int = 5  # steps in a plan
    history: int = 5  # earlier steps that a plan starts from; sliding attention keeps them all
    samples: int = 2  # actions drawn for each beam and step
    discard: float = 0.6  # the mass of least likely action bins that is never drawn from
    replan_every: int = 1  # steps
    time_budget: float | None = None  # seconds for one `act`
    discount: float = 0.99  # that the value tokens were trained with

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("beam_width", "samples"):
            check_range(name, getattr(self, name), 1, MAX_BEAMS)
        check_range("horizon", self.horizon, 1, MAX_STEPS)
        check_range("history", self.history, 0, MAX_STEPS)
        check_range("replan_every", self.replan_every, 1, self.horizon)
        if not 0 <= self.discard < 1:
            raise ValueError(f"discard must be at least 0 and below 1, not {self.discard}")
        if not 0 < self.discount <= 1:
            raise ValueError(f"discount must be above 0 and at most 1, not {self.discount}")
        if self.time_budget is not None and self.time_budget <= 0:
            raise ValueError(f"time_budget must be positive, in seconds, not {self.time_budget}")

    @property
    def n_candidates(self) -> int:
        """The most beams that one environment has at a time."""
        return self.beam_width * (self.samples if self.objective == "reward" else 1)


OPTIONS = tuple(name for name in SearchSpec.__dataclass_fields__ if name != "discount")
