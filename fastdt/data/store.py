"""A C++ buffer together with the plain data that describes it."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastdt import _buffer
from fastdt._util.memory import check_fits_in_memory
from fastdt._util.plain_data import PlainData, check_range
from fastdt.data.arrays import Array, Parts, take_rows
from fastdt.data.environment import Environment
from fastdt.data.episodes import EpisodeBlock, PackedEpisodes
from fastdt.data.layout import Layout, infer_layout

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

    def select(self, parts: Parts) -> Parts:
        """The chosen keys in their order or, if none were chosen, all keys sorted."""
        if missing := [key for key in self.observation_keys if key not in parts]:
            found = "they are no dict" if "" in parts else f"their keys are {sorted(parts)}"
            raise ValueError(f"the observations have no key {missing[0]!r}: {found}")
        return {key: parts[key] for key in self.observation_keys or sorted(parts)}

    def infer_layout(self, observations: Parts, actions: Array, consecutive: bool) -> Layout:
        return infer_layout(
            self.select(observations), actions, self.frame_stack, self.discrete, consecutive
        )

    def layout_of(self, episodes: EpisodeBlock) -> Layout:
        first = take_rows(episodes.observations, slice(episodes.lengths[0]))
        return self.infer_layout(first, episodes.actions, consecutive=True)


class StoreState(NamedTuple):
    """All of a store but its finished episodes, as plain data."""

    settings: BufferSettings
    layout: Layout
    environment: Environment
    frozen: tuple[Array, Array, float] | None  # the normalisation, if it is
    core: tuple[Any, ...]  # the statistics and the open episodes
    stream: tuple[int, int]  # the next seed, and how many workers have been given one


class Store:
    def __init__(
        self, settings: BufferSettings, layout: Layout, environment: Environment | None = None
    ) -> None:
        self.settings, self.layout = settings, layout
        self.environment = environment or Environment()
        self.frozen = False
        max_episodes, seed = settings.max_episodes or settings.capacity, settings.seed or 0
        self.core = _buffer.Buffer.create(layout.to_core(), settings.capacity, max_episodes, seed)
        self.core.set_return_rule(settings.discount, settings.delayed_rewards)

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
        described = self.settings, self.layout, self.environment
        return StoreState(*described, frozen, tuple(core), (seed, spawned))

    def restore(self, state: StoreState) -> None:
        """Completes a copy that already holds the finished episodes."""
        self.core.restore(*state.core, *state.stream)
        if state.frozen:
            self.freeze(*state.frozen)

    def encode_observations(self, parts: Parts) -> Array:
        return self.layout.encode_observations(self.settings.select(parts))

    def pack(self, episodes: EpisodeBlock) -> PackedEpisodes:
        if self.settings.observation_keys:
            finals = episodes.final_observations
            episodes = dataclasses.replace(
                episodes,
                observations=self.settings.select(episodes.observations),
                final_observations=finals and self.settings.select(finals),
            )
        return self.layout.pack(episodes)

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
        best = Store(settings, self.layout, self.environment)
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
