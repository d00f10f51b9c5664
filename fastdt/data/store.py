"""A C++ buffer together with the plain data that describes it."""

import dataclasses
import functools
import math
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastdt import _buffer
from fastdt._util.memory import check_fits_in_memory
from fastdt._util.plain_data import PlainData, check_range
from fastdt.data import inference
from fastdt.data.arrays import Array, Parts, take_rows
from fastdt.data.batches import BatchRequest
from fastdt.data.environment import Environment
from fastdt.data.episodes import Episode, EpisodeBlock, PackedEpisodes
from fastdt.data.layout import Layout
from fastdt.spec.spaces import describe

MAX_SEED = 2**64 - 1
BLOCK_BYTES = 2**21  # a block of this size outweighs Python's overhead, and stays in the cache


@dataclass(frozen=True)
class BufferSettings(PlainData):
    """`TrajectoryBuffer`'s arguments."""

    capacity: int
    max_episodes: int | None = None
    discount: float = 1.0
    delayed_rewards: bool = False
    seed: int | None = None
    frame_stack: int | None = None
    discrete: bool | None = None
    observation_keys: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("capacity", "max_episodes", "frame_stack"):
            if getattr(self, name) is not None:
                check_range(name, getattr(self, name), 1, _buffer.MAX_STEPS)
        check_range("seed", self.seed or 0, 0, MAX_SEED)
        if not 0 <= self.discount <= 1:
            raise ValueError(f"discount must be between 0 and 1, not {self.discount}")

    def select(self, parts: Parts, stated: Environment) -> Parts:
        """The chosen keys in their order or, if none were chosen, all but the text, sorted."""
        if stated.tuple_keys:
            parts = _with_tuples_split(parts, stated.tuple_keys)
        if "" in parts and not self.observation_keys:
            return parts
        if missing := [key for key in self.observation_keys if key not in parts]:
            raise ValueError(f"the observations have no key {missing[0]!r}: {_found(parts)}")
        keys = self.observation_keys or sorted(k for k in parts if parts[k].dtype.kind not in "SUT")
        return {key: parts[key] for key in keys} or parts

    def infer_layout(
        self, observations: Parts, actions: Array, stated: Environment, consecutive: bool
    ) -> Layout:
        parts = self.select(observations, stated)
        if not self.observation_keys and {x.name for x in stated.observation_spaces} - set(parts):
            raise ValueError(
                f"observation_space is {describe(stated.observation_spaces)}, which the "
                f"observations do not fill: {_found(parts)}"
            )
        return inference.infer_layout(
            parts, actions, stated, self.frame_stack, self.discrete, consecutive
        )

    def layout_of(self, episodes: EpisodeBlock, stated: Environment) -> Layout:
        first = take_rows(episodes.observations, slice(episodes.lengths[0]))
        return self.infer_layout(first, episodes.actions, stated, consecutive=True)


def _found(parts: Parts) -> str:
    return "they are no dict" if "" in parts else f"their keys are {sorted(parts)}"


def _with_tuples_split(parts: Parts, names: Sequence[str]) -> Parts:
    """A Tuple whose entries are alike may have come as one array [rows, entries, ...]."""
    split: Parts = {}
    for key, part in parts.items():
        prefix = f"{key}/" * bool(key)
        if part.ndim > 1 and any(f"{name}/".startswith(f"{prefix}0/") for name in names):
            entries = {f"{prefix}{i}": part[:, i] for i in range(part.shape[1])}
            split |= _with_tuples_split(entries, names)
        else:
            split[key] = part
    return split


class Normalization(NamedTuple):
    """What `sample` applies. The fields mean what they do in `Policy.load`."""

    state_mean: Array  # [observation size]
    state_std: Array
    return_scale: float


class StoreState(NamedTuple):
    """All of a store but its finished episodes, as plain data."""

    settings: BufferSettings
    layout: Layout
    environment: Environment
    frozen: tuple[Array, Array, float] | None  # the normalisation, if it is frozen
    core: tuple[Any, ...]  # the statistics and the open episodes
    stream: tuple[int, int]  # the next seed, and how many workers have been given one


class Store:
    def __init__(self, settings: BufferSettings, layout: Layout, environment: Environment) -> None:
        self.settings, self.layout, self.environment = settings, layout, environment
        self.frozen = False
        self.split_by = ""  # how its dataset's episodes were told apart
        is_stated = layout.action_space == environment.action_space
        choices = inference.allowed_choices(layout.action_space, is_stated)
        form = layout.frame_size, layout.frame_stack, layout.images, layout.action_size
        max_episodes, seed = settings.max_episodes or settings.capacity, settings.seed or 0
        self.core = _buffer.Buffer.create(
            _buffer.Layout.create(*form, choices, layout.pixels),
            settings.capacity,
            max_episodes,
            seed,
        )
        self.core.set_return_rule(settings.discount, settings.delayed_rewards)
        cache = functools.lru_cache(maxsize=16, typed=True)
        self.request: Callable[..., BatchRequest] = cache(functools.partial(BatchRequest, layout))

    @classmethod
    def from_blocks(cls, blocks: Iterable[PackedEpisodes], state: StoreState) -> "Store":
        store = cls(state.settings, state.layout, state.environment)
        for block in blocks:
            store.core.add(block, store.core.episode_count())
        store.restore(state)
        return store

    def state(self, own_stream: bool = False) -> StoreState:
        """With `own_stream`, a copy draws other batches than this store and all earlier copies."""
        *core, seed, spawned = self.core.state()
        if own_stream:
            seed, spawned = self.core.spawn_seed(), 0
        frozen = self.core.normalization() if self.frozen else None
        described = self.settings, self.current_layout(), self.environment
        return StoreState(*described, frozen, tuple(core), (seed, spawned))

    def restore(self, state: StoreState) -> None:
        """Completes a copy that already holds the finished episodes."""
        self.layout = state.layout  # its choices include those of the open episodes
        self.core.restore(*state.core, *state.stream)
        if state.frozen:
            self.freeze(*state.frozen)

    def current_layout(self) -> Layout:
        """The layout, with an inferred discrete action space widened to the actions so far."""
        layout, space = self.layout, self.layout.action_space
        if space.kind != "discrete" or space == self.environment.action_space:
            return layout
        wider = inference.widened(space, *self.core.statistics()[3:])
        return layout if wider is space else dataclasses.replace(layout, action_space=wider)

    def layout_for(self, *observations: Parts) -> Layout:
        """The layout once these are added, since an inferred Discrete space grows to hold them."""
        layout, space = self.layout, self.layout.observation_spaces[0]
        if space.name or not space.choices or space in self.environment.observation_spaces:
            return layout
        for parts in observations:
            if "" in parts and space.choices:
                space = inference.with_states(space, parts[""])
        if space is layout.observation_spaces[0]:
            return layout
        return dataclasses.replace(layout, observation_spaces=(space,))

    def add_rows(self, env_ids: Array, parts: Parts, add: Callable[[Array], None]) -> None:
        """Calls `add` with a vector environment's observations, as the core stores them."""
        parts = self.settings.select(parts, self.environment)
        layout = self.layout_for(parts)
        frames = layout.encode_frames(parts)
        layout.check_choices(frames, lambda row: f" of environment {env_ids[row]}")
        add(frames)
        self.layout = layout

    def add(self, episodes: EpisodeBlock) -> None:
        parts = self.settings.select(episodes.observations, self.environment)
        finals = episodes.final_observations
        finals = finals and self.settings.select(finals, self.environment)
        layout = self.layout_for(parts, finals or {})
        self.core.add(layout.pack(episodes, parts, finals), episodes.first_number)
        self.layout = layout

    def episode(self, index: int) -> Episode:
        packed, layout = PackedEpisodes(*self.core.copy(np.array([index], np.int64))), self.layout
        actions = packed.actions.view(layout.action_dtype).reshape(-1, *layout.action_shape)
        terminated = bool(packed.flags[0] & _buffer.TERMINATED)
        return Episode(layout.unpack_observations(packed), actions, packed.rewards, terminated)

    def checked_seed(self, seed: int | None) -> int | None:
        """A result of None means that the core takes the next seed of its own stream."""
        if seed is not None:
            check_range("seed", seed := operator.index(seed), 0, MAX_SEED)
        elif self.settings.seed is None:  # a stored random state would repeat in forked workers
            seed = int.from_bytes(os.urandom(8))
        return seed

    def sample(
        self, arguments: tuple[Any, ...], seed: int | None, out: Any, steps: Array | None = None
    ) -> Any:
        """`arguments` are `BatchRequest`'s after the layout. `steps` replace the random draws."""
        core, request = self.core, self.request(*arguments)
        arrays = request.allocate() if out is None else request.borrow(out)
        core.sample(request.core, self.checked_seed(seed), arrays, request.reward_function, steps)
        return arrays if out is None else out

    def freeze(self, mean: Array, std: Array, return_scale: float) -> None:
        self.core.freeze(mean, std, return_scale)
        self.frozen = True

    def blocks(self, indices: Array, lengths: Array) -> Iterator[PackedEpisodes]:
        """Copies of the episodes at `indices`, of these `lengths`, a few at a time."""
        for first, stop in block_ranges(lengths, self.layout.step_bytes):
            yield PackedEpisodes(*self.core.copy(indices[first:stop].astype(np.int64)))

    def all_blocks(self) -> Iterator[PackedEpisodes]:
        lengths, _, _ = self.core.episode_table()
        return self.blocks(np.arange(len(lengths)), lengths)

    def best(self, fraction: float, limits: Mapping[str, Any]) -> "Store":
        """See `TrajectoryBuffer.best`. `limits` replace fields of the settings."""
        settings = dataclasses.replace(self.settings, **limits)
        lengths, returns, _ = self.core.episode_table()
        ranked = np.argsort(-returns, kind="stable")[: settings.max_episodes]
        share = math.floor(round(fraction * lengths.sum(), 3))  # 0.29 * 100 is just under 29
        count = max(1, count_within(lengths[ranked], min(share, settings.capacity)))
        chosen = ranked[:count][::-1]
        check_fits_in_memory("those episodes", int(lengths[chosen].sum()) * self.layout.step_bytes)
        best = Store(settings, self.current_layout(), self.environment)
        for block in self.blocks(chosen, lengths[chosen]):
            best.core.add(block, best.core.episode_count())
        if self.frozen:
            best.freeze(*self.core.normalization())
        return best


def count_within(lengths: Array, steps: int) -> int:
    """How many of the first episodes fit in this many steps."""
    return int(lengths.cumsum().searchsorted(steps, side="right"))


def block_ranges(lengths: Array, step_bytes: int) -> Iterator[tuple[int, int]]:
    """Groups episodes into blocks of about `BLOCK_BYTES`, as (first, stop) indices."""
    ends, first = lengths.cumsum(), 0
    while first < len(lengths):
        limit = ends[first] - lengths[first] + BLOCK_BYTES // max(step_bytes, 1)
        stop = max(first + 1, int(ends.searchsorted(limit, side="right")))
        yield first, stop
        first = stop
