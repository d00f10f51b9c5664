"""Storing a rollout's steps as they are played."""

from collections.abc import Iterable, Iterator
from typing import Any

from fastdt.data.arrays import Parts, as_parts, take_rows
from fastdt.data.buffer import TrajectoryBuffer


def record[Step: tuple[Any, ...]](
    steps: Iterable[Step], buffer: TrajectoryBuffer
) -> Iterator[Step]:
    """Adds each step of `fastdt.envs.rollout` to the buffer, then passes it on.

    If the buffer already holds dict observations, only the keys that it has are added.
    """
    keys = list(buffer.layout.columns) if buffer.n_episodes else []
    playing: set[int] = set()
    for step in steps:
        ids, observations, actions, rewards, following, terminated, truncated = step
        if keys:
            observations, following = _only(keys, observations), _only(keys, following)
        if not playing.issuperset(ids.tolist()):
            is_new = [env_id not in playing for env_id in ids.tolist()]
            firsts = take_rows(as_parts("observations", observations), is_new)
            buffer.start_episodes(firsts.get("", firsts), ids[is_new])
            playing.update(ids.tolist())
        buffer.add_steps(
            following, actions, rewards, terminated, truncated, ids, autoreset="next_step"
        )
        playing.difference_update(ids[terminated | truncated].tolist())
        yield step


def _only(keys: list[str], observations: Any) -> Parts:
    parts = as_parts("observations", observations)
    return {key: part for key, part in parts.items() if key in keys} or parts
