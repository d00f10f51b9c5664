"""`TrajectoryBuffer`, the one store behind offline training, fine-tuning and goal relabelling."""

import copy
import dataclasses
import operator
import os
from collections.abc import Mapping, Sequence
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from fastdt import _buffer
from fastdt._util.files import atomic_write
from fastdt._util.plain_data import convert
from fastdt.data import channel_names, storage
from fastdt.data.arrays import Array, Parts, as_episode_flag, as_statistic, split_tuples
from fastdt.data.batches import Anchor, Hindsight, Padding, Transitions, Weighting, Windows
from fastdt.data.environment import Environment, stated_spaces
from fastdt.data.episodes import Episode, EpisodeTable, one_episode
from fastdt.data.layout import Layout
from fastdt.data.loading import Source, load_store
from fastdt.data.ownership import StoreOwner
from fastdt.data.read_options import RewardFunction, check_options
from fastdt.data.steps import Autoreset, parse_reset, parse_step
from fastdt.data.store import BufferSettings, Normalization, Store
from fastdt.data.window_dataset import WindowDataset, draw_steps


class TrajectoryBuffer(StoreOwner):
    """A ring of whole episodes that drops the oldest to make room. Any thread may use it.

    Shapes and types come from the first data added. A refused call changes nothing. A copy or a
    pickle has the whole state, with the open episodes and the position of a seeded random stream.

    Args:
        capacity: the most steps held. Memory is taken only as they arrive.
        max_episodes: the most episodes held.
        discount: of returns-to-go.
        delayed_rewards: sample as if each episode's whole reward came on its last step.
        seed: of the batches that are sampled without one. By default, they never repeat.
            A worker process gets a stream of its own, which the seed also fixes.
        frame_stack: the frames along an image's first axis. By default, stacks of 4 are detected.
        discrete: whether actions are choices. By default, small integers and booleans are.
        observation_keys: the keys to keep of a dict, in order. By default, all of them, sorted.
        observation_space, action_space: Gymnasium's. By default, they follow from the arrays.
    """

    def __init__(
        self,
        capacity: int,
        *,
        max_episodes: int | None = None,
        discount: float = 1.0,
        delayed_rewards: bool = False,
        seed: int | None = None,
        frame_stack: int | None = None,
        discrete: bool | None = None,
        observation_keys: Sequence[str] = (),
        observation_space: Any = None,
        action_space: Any = None,
    ) -> None:
        super().__init__(capacity)
        keys = convert("observation_keys", observation_keys, tuple[str, ...])
        self._settings = BufferSettings(
            capacity, max_episodes, discount, delayed_rewards, seed, frame_stack, discrete, keys
        )
        self._stated = Environment(**stated_spaces(observation_space, action_space))

    @classmethod
    def load(
        cls,
        source: Source,
        *,
        max_steps: int | None = None,
        max_episode_steps: int | None = None,
        env_time_limit: int | None = None,
        rename: Mapping[str, str | None] | None = None,
        memory_map: bool | None = None,
        observations: str | Sequence[str] = (),
        actions: str | Sequence[str] = (),
        rewards: str | RewardFunction | None = None,
        success: str | None = None,
        episode: str | None = None,
        rate: float | None = None,
        image_size: tuple[int, int] | None = None,
        filter_key: str | None = None,
        **options: Any,
    ) -> Self:
        """Reads a saved buffer, or a dataset in any format that docs/datasets.md lists.

        Args:
            source: a file, a folder, a Minari id or dataset, a data frame, a dict of arrays, or
                a list of episodes' dicts.
            max_steps: read only the first episodes, as many as fit in this many steps.
            max_episode_steps: the time limit, for flat arrays that do not mark time-outs.
            env_time_limit: the environment's time limit. Unlike `max_episode_steps`, it gives way
                to whatever the data show.
            rename: what to read an array as, such as {"fell": "terminals"}. None leaves it out.
            memory_map: leave a saved buffer's steps in its file until they are sampled.
                By default, if the file is over a quarter of the memory.
            observations, actions: a table's columns or a robot log's features or topics, by name
                or by a pattern such as "joint_*".
            rewards: their column, or a function from an episode's T observations and T actions to
                its T rewards.
            success: a flag to read in place of rewards. Its first true step in an episode earns 1.
            episode: the column that tells a table's episodes apart.
            rate: the steps a second to which a robot log's messages are resampled.
            image_size: the height and width to resize every image to. `act` then needs that size.
            filter_key: the list of a robomimic file's demonstrations to read, such as "train".
            options: the constructor's. They default to the saved ones, or to just enough room.
        """
        given = {name: value for name, value in options.items() if value is not None}
        function = rewards if callable(rewards) else None
        reading = check_options(
            max_episode_steps,
            env_time_limit,
            rename,
            observations,
            actions,
            rewards,
            success,
            episode,
            rate,
            image_size,
            filter_key,
        )
        return cls._from_store(load_store(source, given, max_steps, reading, function, memory_map))

    def save(self, path: str | os.PathLike[str], *, trim: bool = False) -> None:
        """Writes the finished episodes, settings, statistics and random state, atomically.

        With `trim`, the saved capacity is the number of steps held.
        """
        with self._lock:
            store = self._require_store()
            with atomic_write(Path(path).expanduser()) as file:
                storage.write(store, file, trim)

    def add_episode(
        self,
        observations: Any,
        actions: ArrayLike,
        rewards: ArrayLike | None = None,
        terminated: bool = False,
    ) -> None:
        """Adds T steps, with T + 1 observations, or T if the final one is not known."""
        terminated = as_episode_flag("terminated", terminated)
        observations = self._as_dicts(observations)
        with self._lock:
            episode = one_episode(self.n_episodes, observations, actions, rewards, terminated)
            if (store := self._store) is None:
                stated = dataclasses.replace(self._stated, has_rewards=rewards is not None)
                store = self._new_store(self._settings.layout_of(episode, stated), stated)
            elif rewards is None and self.has_rewards:
                raise ValueError("the buffer's episodes have rewards, so this one needs them too")
            store.add(episode)
            self._adopt(store)

    def start_episodes(self, observations: Any, env_ids: ArrayLike | None = None) -> None:
        """Takes what `reset` returned. Episodes that were still open are kept, as truncated."""
        resets = parse_reset(self._as_dicts(observations), env_ids)
        if len(resets.env_ids) == 0:
            return
        with self._lock:
            if self._store is not None:
                resets.add_to(self._store)
                return
            first = self._pending_resets[0] if self._pending_resets else resets
            layout = self._layout_of_rows(first.observations, np.zeros(1))
            resets.add_to(Store(self._settings, layout, self._stated))  # only to check them
            self._pending_resets.append(copy.deepcopy(resets))

    def add_steps(
        self,
        observations: Any,
        actions: ArrayLike,
        rewards: ArrayLike,
        terminated: ArrayLike,
        truncated: ArrayLike,
        env_ids: ArrayLike | None = None,
        *,
        autoreset: Autoreset | None = None,
    ) -> None:
        """Takes what a vector environment's `step` returned, and the actions that it was given.

        Args:
            autoreset: with "next_step", as in EnvPool and Gymnasium, the row after an episode's
                end is the reset: its observation begins the next episode, and its action is
                dropped. With "same_step", as in Stable-Baselines3, the row that ends an episode
                has the reset's observation. The default is "next_step", but rows that look like
                "same_step" are refused.
        """
        if autoreset not in (None, "next_step", "same_step"):
            convert("autoreset", autoreset, Autoreset)
        observations = self._as_dicts(observations)
        steps = parse_step(observations, actions, rewards, terminated, truncated, env_ids)
        if len(steps.env_ids) == 0:
            return
        with self._lock:
            first = self._pending_resets[0] if self._pending_resets else steps
            store = self._store or self._new_store(
                self._layout_of_rows(first.observations, steps.actions), self._stated
            )
            steps.add_to(store, autoreset)
            self._adopt(store)

    def end_episodes(self) -> None:
        """Stores the episodes that `add_steps` has left open, as truncated."""
        with self._lock:
            self._pending_resets.clear()
            if self._store is not None:
                self._store.core.truncate_open_episodes()

    def sample(
        self,
        batch_size: int,
        context: int,
        *,
        weighting: Weighting = "length",
        anchor: Anchor = "start",
        padding: Padding = "left",
        normalize: bool = True,
        hindsight: Hindsight | None = None,
        max_horizon: int | None = None,
        episodes: ArrayLike | None = None,
        seed: int | None = None,
        out: Windows | None = None,
    ) -> Windows:
        """Draws windows of up to `context` consecutive steps, each from one episode.

        Args:
            weighting: episodes are drawn in proportion to their "length", or "uniform"ly.
            anchor: a uniformly drawn step is the window's "start" or its "end". With "full" it
                is the start, but the window moves back if it would pass the episode's end.
            padding: the side on which a short window is filled with zeros.
            normalize: whether to apply `normalization` to observations and returns-to-go.
            hindsight: how to relabel goals, with their rewards, returns-to-go and horizons.
            max_horizon: redraws the horizon of each row's last step from 1 to this.
            episodes: the indices of those to draw from, if not all.
            seed: makes the batch a function of this number and the stored episodes alone.
            out: arrays or CPU tensors, pinned or not, to fill and return.
        """
        store, options = self._require_store(), (anchor, padding, normalize, hindsight, max_horizon)
        arguments = (Windows, batch_size, context, weighting, *options)
        if episodes is None:
            return store.sample(arguments, seed, out)
        count, seed = store.request(*arguments).shapes[0][0], store.checked_seed(seed)
        steps_seed = store.core.spawn_seed() if seed is None else seed
        steps = draw_steps(self.episodes.lengths, episodes, count, weighting, steps_seed)
        return store.sample((Windows, batch_size, context, "length", *options), seed, out, steps)

    def dataset(
        self,
        context: int,
        *,
        anchor: Anchor = "start",
        padding: Padding = "left",
        normalize: bool = True,
        hindsight: Hindsight | None = None,
    ) -> WindowDataset:
        """A PyTorch dataset with one window for each step. The arguments are those of `sample`."""
        options = (context, "length", anchor, padding, normalize, hindsight, None)
        self._require_store().request(Windows, 1, *options)  # to fail here, and not in a worker
        return WindowDataset(self, options)

    def sample_transitions(
        self,
        batch_size: int,
        *,
        weighting: Weighting = "length",
        normalize: bool = True,
        hindsight: Hindsight | None = None,
        max_horizon: int | None = None,
        seed: int | None = None,
        out: Transitions | None = None,
    ) -> Transitions:
        """Draws single steps with their successors. The arguments are those of `sample`."""
        options = (weighting, "start", "left", normalize, hindsight, max_horizon)
        return self._require_store().sample((Transitions, batch_size, 1, *options), seed, out)

    def relabel_returns(self, *, discount: float = 1.0, delayed_rewards: bool = False) -> None:
        """Recomputes every return-to-go in place from the stored rewards, which stay."""
        with self._lock:
            self._settings = settings = dataclasses.replace(
                self._settings, discount=discount, delayed_rewards=delayed_rewards
            )
            if self._store is not None:
                self._store.settings = settings
                self._store.core.set_return_rule(settings.discount, settings.delayed_rewards)

    def freeze_normalization(
        self,
        state_mean: ArrayLike | None = None,
        state_std: ArrayLike | None = None,
        return_scale: float | None = None,
    ) -> None:
        """Stops `normalization` from following the data. What is not given keeps its value."""
        with self._lock:
            mean, std, scale = self.normalization
            self._require_store().freeze(
                mean if state_mean is None else as_statistic("state_mean", state_mean, len(mean)),
                std if state_std is None else as_statistic("state_std", state_std, len(std)),
                scale if return_scale is None else convert("return_scale", return_scale, float),
            )

    def best(
        self, fraction: float = 1.0, *, max_episodes: int | None = None, capacity: int | None = None
    ) -> Self:
        """A new buffer of the highest-return episodes, worst first, so that those leave first.

        It takes as many as fit in `fraction` of the steps (at least one), in `max_episodes` and
        in `capacity`. The last two become its limits, and default to this buffer's.
        """
        if not 0 < convert("fraction", fraction, float) <= 1:
            raise ValueError(f"fraction must be above 0 and at most 1, not {fraction}")
        limits = {"max_episodes": max_episodes, "capacity": capacity}
        with self._lock:
            limits = {name: value for name, value in limits.items() if value is not None}
            return self._from_store(self._require_store().best(fraction, limits))

    def episode(self, index: int) -> Episode:
        """The stored episode at this index, which counts from the oldest."""
        with self._lock:
            store, count = self._require_store(), self.n_episodes
            if not -count <= operator.index(index) < count:
                raise IndexError(f"there is no episode {index} among {count}")
            return store.episode(index % count)

    @property
    def capacity(self) -> int:
        return self._settings.capacity

    @property
    def discount(self) -> float:
        return self._settings.discount

    @property
    def delayed_rewards(self) -> bool:
        return self._settings.delayed_rewards

    @property
    def n_steps(self) -> int:
        return 0 if self._store is None else self._store.core.steps()

    @property
    def n_episodes(self) -> int:
        return 0 if self._store is None else self._store.core.episode_count()

    @property
    def episodes(self) -> EpisodeTable:
        if self._store is None:
            return EpisodeTable(np.zeros(0, np.int64), np.zeros(0), np.zeros(0, bool))
        lengths, returns, flags = self._store.core.episode_table()
        return EpisodeTable(lengths, returns, flags & _buffer.TERMINATED != 0)

    @property
    def layout(self) -> Layout:
        """The spaces of the observations and actions, and how they are stored."""
        return self._require_store().current_layout()

    @property
    def environment(self) -> Environment:
        """What the dataset or the caller stated: the environment's id, options and spaces."""
        return self._stated if self._store is None else self._store.environment

    @property
    def observation_names(self) -> tuple[str, ...]:
        """One for each value outside the images, or none if the dataset names no channel."""
        return channel_names.observation_names(self.layout, self.environment)

    @property
    def action_names(self) -> tuple[str, ...]:
        """One for each value, or each choice if Discrete. Empty if the dataset names none."""
        return channel_names.action_names(self.layout, self.environment)

    @property
    def has_rewards(self) -> bool:
        """False if episodes came without rewards. Theirs are then sampled as zeros."""
        return self.environment.has_rewards

    @property
    def normalization(self) -> Normalization:
        """Until frozen: the mean and std of every step ever added, or 0 and 255 for images."""
        return Normalization(*self._require_store().core.normalization())

    @property
    def action_range(self) -> tuple[Array, Array]:
        """The lowest and the highest value ever added, for each dimension of the action."""
        return self._require_store().core.statistics()[3:]

    def __repr__(self) -> str:
        held = f"{self.n_episodes:,} episodes, {self.n_steps:,} of {self.capacity:,} steps"
        return f"<TrajectoryBuffer: {held}>"

    def _as_dicts(self, observations: Any) -> Any:
        keys = self._stated.tuple_keys
        return split_tuples(observations, keys) if keys else observations

    def _layout_of_rows(self, observations: Parts, actions: Array) -> Layout:
        return self._settings.infer_layout(observations, actions, self._stated, consecutive=False)


ForkingPickler.register(TrajectoryBuffer, TrajectoryBuffer._reduce_for_process)
