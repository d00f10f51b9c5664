"""What sampling returns, and how a request for it reaches the core."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastdt import _buffer
from fastdt._util.memory import check_fits_in_memory
from fastdt._util.plain_data import convert, whole_number
from fastdt.data.arrays import Array, as_column, cast, check_rows
from fastdt.data.layout import Layout
from fastdt.spec import Shape

Weighting = Literal["length", "uniform"]
Anchor = Literal["start", "end", "full"]
Padding = Literal["left", "right"]
Strategy = Literal["final", "future", "episode"]
RewardRule = Literal["sparse", "success", "dense"]


class Windows(NamedTuple):
    """B windows of K consecutive steps. Where `mask` is false, everything is zero."""

    observations: Array  # [B, K, ...] float32, or uint8 images if not normalised
    actions: Array  # [B, K, A] float32, or int64 if discrete; [B, K] for Discrete
    rewards: Array  # [B, K] float32, in raw units
    returns_to_go: Array  # [B, K] float32, the step's own reward included
    timesteps: Array  # [B, K] int64, from 0 at the episode's start
    mask: Array  # [B, K] bool
    horizons: Array  # [B, K] int64: steps left, this one included


class Transitions(NamedTuple):
    """B single steps, with the types of `Windows`."""

    observations: Array  # [B, ...]
    actions: Array  # [B, A], or [B] for Discrete
    rewards: Array  # [B]
    next_observations: Array  # [B, ...]
    terminated: Array  # [B] bool: nothing follows, so do not bootstrap
    truncated: Array  # [B] bool: the episode was cut off here
    horizons: Array  # [B]


@dataclass(frozen=True, eq=False)
class Hindsight:
    """Gives sampled rows a goal that their episode achieved. The stored steps stay as they are.

    Args:
        strategy: the goal is the episode's "final" outcome, one in the "future" of the row's
            last step (its own outcome included), or any in the "episode".
        probability: the share of rows to relabel.
        tolerance: the Euclidean distance within which a goal is reached.
        reward: "sparse" (0 at the goal, else -1), "success" (1, else 0), "dense" (minus the
            distance), or a function from achieved and desired goals, [N, G] each, to N rewards.
        ends_episode: whether reaching the goal terminates the episode.
        achieved, desired: the goals' keys in a dict observation, or their columns in a vector.
    """

    strategy: Strategy = "future"
    probability: float = 0.8
    tolerance: float | None = None
    reward: RewardRule | Callable[[Array, Array], ArrayLike] = "sparse"
    ends_episode: bool = False
    achieved: str | slice = "achieved_goal"
    desired: str | slice = "desired_goal"

    def __post_init__(self) -> None:
        convert("strategy", self.strategy, Strategy)
        convert("ends_episode", self.ends_episode, bool)
        if not callable(self.reward):
            convert("reward", self.reward, RewardRule)
        if not 0 <= convert("probability", self.probability, float) <= 1:
            raise ValueError(f"probability must be between 0 and 1, not {self.probability}")
        if self.tolerance is None and (self.ends_episode or self.reward in ("sparse", "success")):
            raise ValueError("pass tolerance, the distance within which a goal counts as reached")
        if self.tolerance is not None and convert("tolerance", self.tolerance, float) < 0:
            raise ValueError(f"tolerance must not be negative, but is {self.tolerance}")


class BatchRequest:
    """The checked arguments of a sampling call and its arrays' shapes, reused for many batches."""

    def __init__(
        self,
        layout: Layout,
        kind: type[Windows] | type[Transitions],
        batch_size: int,
        context: int,
        weighting: Weighting,
        anchor: Anchor,
        padding: Padding,
        normalize: bool,
        hindsight: Hindsight | None,
        max_horizon: int | None,
    ) -> None:
        context = whole_number("context", context, 1, _buffer.MAX_SLOTS)
        batch_size = whole_number("batch_size", batch_size, 1, _buffer.MAX_SLOTS // context)
        if max_horizon is not None:
            max_horizon = whole_number("max_horizon", max_horizon, 1, 2**32)
        self.kind = kind
        self.core = _buffer.Request.create(
            batch_size=batch_size,
            context=context,
            transitions=kind is Transitions,
            by_length=convert("weighting", weighting, Weighting) == "length",
            anchor=convert("anchor", anchor, Anchor),
            pad_left=convert("padding", padding, Padding) == "left",
            normalize=convert("normalize", normalize, bool),
            max_horizon=max_horizon or 0,
            hindsight=None if hindsight is None else _core_hindsight(hindsight, layout),
        )
        reward = hindsight.reward if hindsight else None
        self.reward_function = _checked(reward) if callable(reward) else None

        rows = (batch_size,) if kind is Transitions else (batch_size, context)
        frame_dtype = np.float32 if normalize else layout.frame_dtype
        observations = (*rows, *layout.observation_shape), frame_dtype
        actions = (*rows, *layout.action_shape), np.int64 if layout.discrete else np.float32
        forms: dict[str, tuple[Shape, Any]] = {
            **dict.fromkeys(("observations", "next_observations"), observations),
            "actions": actions,
            **dict.fromkeys(("rewards", "returns_to_go"), (rows, np.float32)),
            **dict.fromkeys(("timesteps", "horizons"), (rows, np.int64)),
            **dict.fromkeys(("mask", "terminated", "truncated"), (rows, np.bool_)),
        }
        self.shapes = [forms[name][0] for name in kind._fields]
        self.dtypes = [np.dtype(forms[name][1]) for name in kind._fields]
        pairs = zip(self.shapes, self.dtypes, strict=True)
        n_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in pairs)
        check_fits_in_memory("the batch", n_bytes)

    def allocate(self) -> Any:
        return self.kind._make(map(np.empty, self.shapes, self.dtypes))

    def borrow(self, out: Any) -> tuple[Array, ...]:
        """Checks the caller's arrays or CPU tensors, and returns NumPy views of them."""
        if not isinstance(out, self.kind):
            raise TypeError(f"out must be a {self.kind.__name__}, not {type(out).__name__}")
        arrays = []
        for name, given, shape, dtype in zip(
            out._fields, out, self.shapes, self.dtypes, strict=True
        ):
            array = given.numpy() if hasattr(given, "numpy") else given
            if not isinstance(array, np.ndarray):
                raise TypeError(f"out.{name} must be an array or a CPU tensor")
            if array.shape != shape or array.dtype != dtype:
                raise ValueError(
                    f"out.{name} must be {dtype} with shape {shape}, "
                    f"not {array.dtype} with shape {array.shape}"
                )
            if not array.flags.carray:
                raise ValueError(f"out.{name} must be contiguous, aligned and writable")
            arrays.append(array)
        return tuple(arrays)


def _checked(reward: Callable[[Array, Array], ArrayLike]) -> Callable[[Array, Array], Array]:
    def compute(achieved: Array, desired: Array) -> Array:
        name = "the reward function's result"
        rewards = as_column(name, reward(achieved, desired))
        check_rows(name, rewards, len(achieved), "its input")
        return cast(name, rewards, np.float32)

    return compute


def _core_hindsight(hindsight: Hindsight, layout: Layout) -> _buffer.Hindsight:
    if not isinstance(hindsight, Hindsight):
        raise TypeError(f"hindsight must be a Hindsight, not {type(hindsight).__name__}")
    achieved = _goal_columns(hindsight.achieved, layout)
    desired = _goal_columns(hindsight.desired, layout)
    if len(achieved) != len(desired):
        raise ValueError(
            f"the achieved goal has {len(achieved)} values, but the desired one {len(desired)}"
        )
    return _buffer.Hindsight.create(
        strategy=hindsight.strategy,
        probability=hindsight.probability,
        achieved_column=achieved.start,
        desired_column=desired.start,
        goal_size=len(achieved),
        reward="caller" if callable(hindsight.reward) else hindsight.reward,
        tolerance=hindsight.tolerance or 0.0,
        ends_episode=hindsight.ends_episode,
    )


def _goal_columns(where: str | slice, layout: Layout) -> range:
    if not isinstance(where, slice):
        if where not in layout.columns:
            keys = list(layout.columns)
            found = f"their keys are {keys}" if keys else "they are no dict"
            raise ValueError(
                f"the observations have no key {where!r}: {found}. "
                "Give Hindsight the keys or the columns of the goals"
            )
        where = layout.columns[where]
    size = layout.frame_size
    columns = range(size)[where]
    if not columns or columns.step != 1 or max(abs(where.start or 0), where.stop or 0) > size:
        raise ValueError(f"a goal must be adjacent columns of the {size} there are, not {where}")
    return columns
