"""Episodes of small environments, and the flat tables that people make of them."""

from typing import NamedTuple

import numpy as np

from fastdt.data import TrajectoryBuffer


class Played(NamedTuple):
    observations: np.ndarray  # T + 1
    actions: np.ndarray
    rewards: np.ndarray
    terminated: bool


def play(rng, length, terminated, kind="smooth"):
    """`smooth` drifts away from its start, `noise` has no dynamics, and `grid` repeats itself."""
    actions = rng.uniform(-1, 1, (length, 2))
    if kind == "smooth":
        moves = 1 + 0.3 * actions[:, [0, 1, 0, 1]] + 0.02 * rng.normal(size=(length, 4))
        observations = np.vstack([rng.normal(size=4) / 10, moves]).cumsum(0)
    elif kind == "noise":
        observations = rng.normal(size=(length + 1, 4))
    else:
        observations = np.vstack([[0, 0], rng.integers(-1, 2, (length, 2))]).cumsum(0) % 5
    arrays = (observations, actions, rng.normal(size=length))
    return Played(*(array.astype(np.float32) for array in arrays), terminated)


def play_all(lengths, limit, kind="smooth", seed=0):
    """The episodes of `limit` steps time out, and the others terminate."""
    rng = np.random.default_rng(seed)
    return [play(rng, length, length != limit, kind) for length in lengths]


def columns_of(episode, number=0):
    steps = np.arange(len(episode.rewards))
    is_last = steps == steps[-1]
    return {
        "observations": episode.observations[:-1],
        "actions": episode.actions,
        "rewards": episode.rewards,
        "next_observations": episode.observations[1:],
        "terminals": is_last & episode.terminated,
        "timeouts": is_last & (not episode.terminated),
        "dones": is_last,
        "episode_starts": steps == 0,
        "episode_ends": is_last,
        "episode_ids": np.full(len(steps), number),
    }


def only(table, *optional):
    return {name: table[name] for name in ("observations", "actions", "rewards", *optional)}


def joined(tables):
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}


def flat(episodes, n_envs=1, turn=1):
    """Every array, as `n_envs` environments write them, `turn` steps at a time."""
    tables = [columns_of(episode, number) for number, episode in enumerate(episodes)]
    streams = [joined(tables[env::n_envs]) for env in range(n_envs)]
    sizes = [len(stream["rewards"]) for stream in streams]
    table = joined(streams) | {"env_ids": np.repeat(np.arange(n_envs), sizes)}
    order = np.argsort(np.concatenate([np.arange(size) // turn for size in sizes]), kind="stable")
    return {name: array[order] for name, array in table.items()}


def lengths_of(source, **options):
    return TrajectoryBuffer.load(source, **options).episodes.lengths.tolist()


def assert_holds(buffer, episodes, check_terminated=True):
    """In any order, and with or without each final observation."""
    assert sorted(buffer.episodes.lengths) == sorted(len(episode.rewards) for episode in episodes)
    by_rewards = {episode.rewards.tobytes(): episode for episode in episodes}
    for index in range(buffer.n_episodes):
        observations, actions, rewards, terminated = buffer.episode(index)
        expected = by_rewards.pop(rewards.tobytes())
        np.testing.assert_array_equal(observations, expected.observations[: len(observations)])
        np.testing.assert_array_equal(actions, expected.actions)
        assert terminated == expected.terminated or not check_terminated
