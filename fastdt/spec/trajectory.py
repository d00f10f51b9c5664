"""A Trajectory Transformer's architecture, and how it plans."""

from dataclasses import dataclass, fields
from typing import Literal

from fastdt._util.plain_data import PlainData, check_range
from fastdt.spec.model import MAX_CONTEXT, MAX_WIDTH, ModelSpec, TransformerSpec
from fastdt.spec.spaces import Shape

Objective = Literal["reward", "likelihood"]

MAX_BEAMS = 2**24
MAX_STEPS = 65_536


@dataclass(frozen=True)
class TrajectorySpec(TransformerSpec):
    """A model with a token for each value of a step: its state, action, reward and value."""

    head: Literal["linear", "categorical"] = "linear"  # whether actions are continuous or discrete
    bins: int = 100  # the most tokens that one dimension's values fall into

    title = "Trajectory Transformer"
    return_token = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.state_shape) != 1:
            raise ValueError("a Trajectory Transformer needs vectors or dicts, not images")
        n_choices = self.n_actions if self.head == "categorical" else 0
        check_range("bins", self.bins, max(2, n_choices), MAX_WIDTH)
        check_range("context", self.context, 2, MAX_CONTEXT)
        check_range("the tokens in a window", self.context * self.tokens_per_step, 1, MAX_CONTEXT)
        self.weight_shapes()  # which checks the backbone's sizes

    @property
    def tokens_per_step(self) -> int:
        return self.state_size + (1 if self.head == "categorical" else self.n_actions) + 2

    @property
    def tied_to_context(self) -> str:
        return "positions"

    @property
    def backbone(self) -> ModelSpec:
        """A Decision Transformer with the same blocks."""
        return ModelSpec(**{x.name: getattr(self, x.name) for x in fields(TransformerSpec)})

    def weight_shapes(self) -> dict[str, Shape]:
        per_step, width = self.tokens_per_step, self.width
        blocks = self.backbone.weight_shapes().items()
        return {name: x for name, x in blocks if name.startswith(("blocks.", "final_norm."))} | {
            "bin_starts": (per_step, self.bins),
            "bin_values": (per_step, self.bins),
            "embeddings": (per_step, self.bins, width),
            "positions": (self.context * per_step, width),
            "head.weight": (per_step * self.bins, width),
            "head.bias": (per_step * self.bins,),
        }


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


SEARCH_OPTIONS = tuple(name for name in SearchSpec.__dataclass_fields__ if name != "discount")
