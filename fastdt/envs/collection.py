"""Playing whole episodes into a `TrajectoryBuffer`, and saving them as a dataset."""

import itertools
import math
import operator
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from fastdt._buffer import MAX_STEPS
from fastdt._util.files import check_free
from fastdt._util.memory import PHYSICAL_MEMORY, free_address_space
from fastdt._util.progress import progress_bar
from fastdt._util.signals import StopSignals
from fastdt.data import TrajectoryBuffer, record
from fastdt.data.environment import can_state
from fastdt.data.layout import ATARI_STACK
from fastdt.envs.adapters import Envs, map_observations
from fastdt.envs.rollout import Agent, RolloutStep, rollout

_STEP_OVERHEAD = 12  # bytes, for a reward, a return-to-go and the smallest action


def collect_to_file(
    agent: Agent, envs: Envs, out: Path, overwrite: bool, episodes: int | None, steps: int | None
) -> TrajectoryBuffer:
    """After an error or a signal to stop, the finished episodes are saved as `OUT.partial`."""
    buffer = buffer_for(envs, steps)
    with StopSignals() as signals:
        try:
            with signals.interruptible(), progress_bar() as bar:
                task = bar.add_task("steps" if steps else "episodes", total=steps or episodes)
                for n_steps in collect(agent, envs, buffer, episodes, steps):
                    bar.update(task, completed=n_steps if steps else buffer.n_episodes)
                    signals.raise_if_received()
            check_free(out, overwrite)  # another program may have written it meanwhile
        except BaseException:
            if buffer.n_episodes:  # an earlier run's partial file is kept too
                names = (Path(f"{out}.partial{n if n > 1 else ''}") for n in itertools.count(1))
                buffer.save(file := next(name for name in names if not name.exists()), trim=True)
                kept = f"kept the {buffer.n_episodes:,} finished episodes in {file}"
                print(kept, file=sys.stderr)
            raise
        buffer.save(out, trim=True)
    return buffer


def collect(
    agent: Agent, envs: Envs, buffer: TrajectoryBuffer, episodes: int | None, steps: int | None
) -> Iterator[int]:
    """Fills the buffer, and yields the number of steps taken so far."""
    played, n_steps = rollout(agent, envs, episodes), 0

    def counted() -> Iterator[RolloutStep]:
        nonlocal n_steps
        for step in _finish_episodes_after(played, steps) if steps else played:
            n_steps += len(step.env_ids)
            if n_steps > buffer.capacity:  # the buffer would drop its oldest episodes
                raise MemoryError(f"This process can hold only {buffer.capacity:,} steps")
            yield step

    return (n_steps for _ in record(counted(), buffer))


def _finish_episodes_after(played: Iterator[RolloutStep], steps: int) -> Iterator[RolloutStep]:
    """`steps` steps, and the rest of the episodes begun by then.

    Cutting those off would store wrong returns, and dropping them would favour short episodes.
    """
    for step in played:
        yield step
        steps -= len(step.env_ids)
        if steps <= 0:
            break
    unfinished = ~(step.terminated | step.truncated)  # an endless rollout steps all environments
    while unfinished.any():
        step = next(played)
        keep = operator.itemgetter(unfinished)
        yield RolloutStep._make(map_observations(keep, field) for field in step)
        unfinished &= ~(step.terminated | step.truncated)


def buffer_for(envs: Envs, steps: int | None) -> TrajectoryBuffer:
    """A buffer for as many steps as this process can hold. Only those added take memory."""
    observed, allowed = envs.observation_space, envs.action_space
    capacity = min(PHYSICAL_MEMORY // (_STEP_OVERHEAD + _fewest_bytes(observed)), MAX_STEPS)
    if (free := free_address_space()) is not None:
        # The whole capacity counts against that limit at once, so leave half for other uses.
        step_bytes = _STEP_OVERHEAD + _most_bytes(observed) + _most_bytes(allowed)
        capacity = max(min(capacity, free // 2 // step_bytes), 1)
    if steps and steps > capacity:
        raise ValueError(
            f"{steps:,} steps do not fit in this process's memory, which holds {capacity:,}"
        )
    return TrajectoryBuffer(capacity, **can_state(observation_space=observed, action_space=allowed))


def _arrays(space: spaces.Space[Any]) -> list[tuple[int, spaces.Space[Any]]]:
    """Each array in dicts and tuples of any depth, after its number of values."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        inner = space.values() if isinstance(space, spaces.Dict) else space
        return [array for each in inner for array in _arrays(each)]
    return [(math.prod(space.shape or ()), space)]


def _most_bytes(space: spaces.Space[Any]) -> int:
    """An upper bound for one stored value: everything but an image takes 32-bit numbers."""
    return sum(
        size * (1 if each.dtype == np.uint8 and len(each.shape or ()) == 3 else 4)
        for size, each in _arrays(space)
    )


def _fewest_bytes(space: spaces.Space[Any]) -> int:
    """A lower bound for one stored observation: a stack of frames adds only its newest one."""
    return sum(
        size // ATARI_STACK if each.dtype == np.uint8 else 4 * size for size, each in _arrays(space)
    )
