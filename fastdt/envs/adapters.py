"""EnvPool and Gymnasium behind one interface, in which nothing resets by itself."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import gymnasium
import numpy as np
from numpy.typing import NDArray

from fastdt._plain_data import convert, whole_number
from fastdt.engines import MAX_THREADS
from fastdt.envs.trial import check_survives

Ids = NDArray[np.int64]
Observations = NDArray[Any] | dict[str, Any]  # with a leading axis of environments
EnvSource = str | Callable[..., gymnasium.Env[Any, Any]]


class StepResult(NamedTuple):
    observations: Observations
    rewards: NDArray[np.floating]
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]


class Envs(Protocol):
    """Rows always follow `ids`. An environment that is done must be reset before it steps."""

    num_envs: int
    observation_space: gymnasium.Space[Any]  # of one environment
    action_space: gymnasium.Space[Any]

    def reset(self, ids: Ids) -> Observations: ...
    def step(self, actions: NDArray[Any], ids: Ids) -> StepResult: ...
    def render(self) -> NDArray[np.uint8]:
        """The first environment as [height, width, 3], if made with `render_mode="rgb_array"`."""

    def close(self) -> None: ...


# Environments that step a whole batch themselves. Each is made from the seeds and the options.
BATCHED_ENVS: dict[str, Callable[..., Envs]] = {}


def make_envs(env: EnvSource, num_envs: int, seed: int, /, **options: Any) -> Envs:
    """EnvPool's `env` if it has one of that id; else Gymnasium's, or those that `env()` makes."""
    # EnvPool would give environment i the seed `seed + i`, so nearby seeds would share streams.
    seeds = (np.random.SeedSequence(seed).generate_state(num_envs) >> 1).tolist()
    if not isinstance(env, str):
        return _GymnasiumEnvs([env(**options) for _ in seeds], seeds)

    import envpool

    try:
        if env in BATCHED_ENVS:
            return BATCHED_ENVS[env](seeds, **options)
        if env in envpool.list_all_envs():
            return _EnvPoolEnvs(env, seeds, options)
        return _GymnasiumEnvs([gymnasium.make(env, **options) for _ in seeds], seeds)
    except (gymnasium.error.Error, ImportError, TypeError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"neither EnvPool nor Gymnasium can make {env!r}: {reason}") from error


def map_observations(function: Callable[..., NDArray[Any]], *observations: Any) -> Observations:
    """`function` of the given arrays, or of each key's arrays, however deep."""
    if isinstance(observations[0], Mapping):
        return {
            key: map_observations(function, *(each[key] for each in observations))
            for key in observations[0]
        }
    return function(*observations)


class _EnvPoolEnvs:
    _OURS = ("num_envs", "batch_size", "seed", "env_seed")
    # EnvPool takes 0 and less for these, and then crashes the process or plays nonsense.
    _COUNTS = (
        *("max_episode_steps", "max_num_players", "frame_skip", "stack_num", "noop_max"),
        *("img_height", "img_width"),
    )

    def __init__(self, env_id: str, seeds: list[int], options: Mapping[str, Any]) -> None:
        import envpool

        defaults = envpool.make_spec(env_id).config._asdict() | {"render_mode": ""}
        for name in options:
            if name not in defaults or name in self._OURS:
                known = ", ".join(key for key in defaults if key not in self._OURS)
                raise ValueError(f"{env_id} has no option {name!r}; it has {known}")
        options = {
            name: self._checked(name, x, type(defaults[name])) for name, x in options.items()
        }
        # A trial takes a second, so switches, real numbers and checked counts go without.
        safe = (*self._COUNTS, "num_threads", "render_mode")
        if any(name not in safe and not isinstance(x, bool | float) for name, x in options.items()):
            check_survives(env_id, options)
        self.num_envs = len(seeds)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*precision lowered")  # of EnvPool's own bounds
            self._pool = envpool.make(
                env_id, "gymnasium", num_envs=self.num_envs, env_seed=seeds, **options
            )
            self.observation_space = self._pool.observation_space
            self.action_space = self._pool.action_space

    def reset(self, ids: Ids) -> Observations:
        observations, info = self._pool.reset(ids.astype(np.int32))
        self._check_order(info, ids)
        return observations

    def step(self, actions: NDArray[Any], ids: Ids) -> StepResult:
        *result, info = self._pool.step(actions, ids.astype(np.int32))
        self._check_order(info, ids)
        return StepResult(*result)

    def render(self) -> NDArray[np.uint8]:
        return self._pool.render(0)[0]

    def close(self) -> None:
        self._pool.close()

    @classmethod
    def _checked(cls, name: str, value: Any, kind: type) -> Any:
        label = f"the option {name}"
        if name == "num_threads":
            return whole_number(label, value, 0, MAX_THREADS)
        if kind is int:
            return whole_number(label, value, 1 if name in cls._COUNTS else -(2**31), 2**31 - 1)
        if kind is float and value in (-math.inf, math.inf):  # a bound that never applies
            return value
        return convert(label, value, kind) if kind in (bool, str, float) else value

    @staticmethod
    def _check_order(info: Mapping[str, Any], ids: Ids) -> None:
        """A synchronous pool answers in the order asked; releases have got this wrong silently."""
        if not (info["env_id"] == ids).all():
            raise RuntimeError(f"EnvPool answered for environments {info['env_id']}, not {ids}")


class _GymnasiumEnvs:
    def __init__(self, envs: Sequence[gymnasium.Env[Any, Any]], seeds: list[int]) -> None:
        self._envs = envs
        self._unused_seeds = dict(enumerate(seeds))
        self.num_envs = len(envs)
        self.observation_space, self.action_space = envs[0].observation_space, envs[0].action_space

    def reset(self, ids: Ids) -> Observations:
        results = [self._envs[i].reset(seed=self._unused_seeds.pop(i, None)) for i in ids]
        return self._stack([observation for observation, _ in results])

    def step(self, actions: NDArray[Any], ids: Ids) -> StepResult:
        actions = actions.copy()  # some environments scale theirs in place
        results = [self._envs[i].step(action) for i, action in zip(ids, actions, strict=True)]
        observations, rewards, terminated, truncated, _ = zip(*results, strict=True)
        return StepResult(
            self._stack(observations),
            np.array(rewards, float),
            np.array(terminated, bool),
            np.array(truncated, bool),
        )

    def render(self) -> NDArray[np.uint8]:
        return np.asarray(self._envs[0].render())

    def close(self) -> None:
        for env in self._envs:
            env.close()

    @staticmethod
    def _stack(observations: Sequence[Any]) -> Observations:
        return map_observations(lambda *rows: np.stack(rows), *observations)
