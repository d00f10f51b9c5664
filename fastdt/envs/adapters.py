"""EnvPool and Gymnasium behind one interface, in which nothing resets by itself."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, nullcontext
from typing import Any, NamedTuple, Protocol

import gymnasium
import numpy as np
from gymnasium.spaces import Dict, Tuple
from numpy.typing import NDArray

from fastdt.envs.assumptions import SAME_STEP_RESET, SEVERAL_AGENTS, VECTOR_REWARD, refusal
from fastdt.envs.envpool_tasks import checked_options, in_envpool
from fastdt.spec.spaces import spaces_of

Ids = NDArray[np.int64]
Observations = NDArray[Any] | dict[str, Any]  # with a leading axis of environments
EnvSource = str | gymnasium.Env[Any, Any] | Callable[..., gymnasium.Env[Any, Any]]


class StepResult(NamedTuple):
    observations: Observations
    rewards: NDArray[np.floating]
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]


class Envs(Protocol):
    """Arrays have a row for each of `ids`. A finished environment must be reset before a step.

    A tuple observation comes as a dict with the keys "0", "1" and so on. Text is left out.
    """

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
    """EnvPool's `env` if it has one of that id; else Gymnasium's, or those that `env()` makes.

    An environment that is already made is a batch of one, and stays open for its owner.
    """
    # EnvPool would give environment i the seed `seed + i`, so nearby seeds would share streams.
    seeds = (np.random.SeedSequence(seed).generate_state(num_envs) >> 1).tolist()
    if not isinstance(env, str):
        if not callable(env):
            if options:
                raise ValueError("env_options cannot change an environment that is already made")
            return _GymnasiumEnvs("the environment", [env], seeds[:1], owned=False)
        name = getattr(env, "__name__", "the environment")
        return _GymnasiumEnvs(name, [env(**options) for _ in seeds], seeds)

    pooled = env not in BATCHED_ENVS and in_envpool(env)
    try:
        if pooled:
            return _EnvPoolEnvs(env, seeds, options)
        if env in BATCHED_ENVS:
            return BATCHED_ENVS[env](seeds, **options)
        return _GymnasiumEnvs(env, [gymnasium.make(env, **options) for _ in seeds], seeds)
    except (gymnasium.error.Error, ImportError, TypeError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"neither EnvPool nor Gymnasium can make {env!r}: {reason}") from error


def declared_time_limit(env: Any, options: Mapping[str, Any]) -> int | None:
    """Of a Gymnasium environment, or of one that this function makes."""
    with closing(env(**options)) if callable(env) else nullcontext(env) as made:
        while isinstance(made, gymnasium.Wrapper) and "_max_episode_steps" not in vars(made):
            made = made.env
        return getattr(made, "_max_episode_steps", None)


def map_observations(function: Callable[..., NDArray[Any]], *observations: Any) -> Observations:
    """Applies `function` to the arrays or, for dicts of any depth, to each key's arrays."""
    if isinstance(observations[0], Mapping):
        return {
            key: map_observations(function, *(each[key] for each in observations))
            for key in observations[0]
        }
    return function(*observations)


class _EnvPoolEnvs:
    def __init__(self, env_id: str, seeds: list[int], options: Mapping[str, Any]) -> None:
        import envpool

        options = checked_options(env_id, options)
        self.num_envs = len(seeds)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*precision lowered")  # about EnvPool's own spaces
            self._pool = envpool.make(
                env_id, "gymnasium", num_envs=self.num_envs, env_seed=seeds, **options
            )
            self.observation_space = self._pool.observation_space
            self.action_space = self._pool.action_space
        if len(self._pool.spec.state_array_spec["reward"].shape) > 1:  # the first axis is agents
            self.close()
            raise refusal(env_id, VECTOR_REWARD)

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

    @staticmethod
    def _check_order(info: Mapping[str, Any], ids: Ids) -> None:
        """A synchronous pool must answer in the order asked, which some releases did not do."""
        if not (info["env_id"] == ids).all():
            raise RuntimeError(f"EnvPool answered for environments {info['env_id']}, not {ids}")


class _GymnasiumEnvs:
    def __init__(
        self,
        name: str,
        envs: Sequence[gymnasium.Env[Any, Any]],
        seeds: list[int],
        owned: bool = True,
    ) -> None:
        self._name, self._envs, self._owned = name, envs, owned
        if isinstance(envs[0], gymnasium.vector.VectorEnv) or hasattr(envs[0], "step_async"):
            self.close()
            raise ValueError(f"{name} is a vector environment: give a function that makes one env")
        if hasattr(envs[0], "possible_agents"):  # PettingZoo's interface
            self.close()
            raise refusal(name, SEVERAL_AGENTS)
        self._unused_seeds = dict(enumerate(seeds))
        self.num_envs = len(envs)
        self.observation_space, self.action_space = envs[0].observation_space, envs[0].action_space
        self._stack = _stacker(self.observation_space)

    def reset(self, ids: Ids) -> Observations:
        results = [self._envs[i].reset(seed=self._unused_seeds.pop(i, None)) for i in ids]
        return self._stack([observation for observation, _ in results])

    def step(self, actions: NDArray[Any], ids: Ids) -> StepResult:
        # A space does not contain integers that are wider than its own.
        dtype = self.action_space.dtype if actions.dtype.kind == "i" else actions.dtype
        actions = actions.astype(dtype)  # a copy, since some environments scale theirs in place
        results = [self._envs[i].step(action) for i, action in zip(ids, actions, strict=True)]
        observations, rewards, terminated, truncated, infos = zip(*results, strict=True)
        # Gymnasium does not declare these properties, so only a step can reveal them.
        if np.size(terminated[0]) > 1:
            raise refusal(self._name, SEVERAL_AGENTS)
        if np.size(rewards[0]) > 1:
            raise refusal(self._name, VECTOR_REWARD)
        if any("final_obs" in info or "final_observation" in info for info in infos):
            raise refusal(self._name, SAME_STEP_RESET)
        return StepResult(
            self._stack(observations),
            np.array([np.asarray(reward, float).item() for reward in rewards]),
            np.array(terminated, bool),
            np.array(truncated, bool),
        )

    def render(self) -> NDArray[np.uint8]:
        return np.asarray(self._envs[0].render())

    def close(self) -> None:
        for env in self._envs if self._owned else ():
            env.close()


def _stacker(space: gymnasium.Space[Any]) -> Callable[[Sequence[Any]], Observations]:
    """The function that makes a batch of this space's observations."""
    if not isinstance(space, Dict | Tuple):
        return lambda observations: map_observations(lambda *rows: np.stack(rows), *observations)
    entries = space.items() if isinstance(space, Dict) else enumerate(space)
    stackers = {key: _stacker(part) for key, part in entries if spaces_of(part)}
    return lambda observations: {
        str(key): stack([each[key] for each in observations]) for key, stack in stackers.items()
    }
