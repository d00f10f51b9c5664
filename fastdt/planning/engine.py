"""The engine of a policy that plans: it keeps each episode's tokens, and follows its last plan."""

import copy
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastdt.bins import Bins, Floats
from fastdt.checkpoint import Checkpoint
from fastdt.engines import EngineOptions
from fastdt.engines.create import create_token_engine
from fastdt.engines.tokens import Limits, Prefix, TokenEngine
from fastdt.planning.search import BeamSearch, Path
from fastdt.spec import TrajectorySpec


@dataclass(frozen=True)
class Plan:
    """What the policy expects, in the environment's units. Row 0 is the step it was made at."""

    timestep: int  # of that step, in its episode
    observations: Floats  # [steps, size]; a dict's values lie side by side
    actions: Floats | NDArray[np.int64]  # [steps, n_actions], or [steps] if discrete
    rewards: NDArray[np.float64]  # [steps]
    values: NDArray[np.float64]  # [steps]: the discounted rewards that follow each step
    score: float  # what it was ranked by: a discounted return, or a log-probability

    def plot(
        self, file: str | os.PathLike[str], observations: ArrayLike = (), rewards: ArrayLike = ()
    ) -> None:
        """Draws it into a .png, .svg or .pdf file, beside what happened from `timestep` on."""
        from fastdt._util.plots import plot_plan

        size = self.observations.shape[1]
        seen, earned = np.asarray(observations, float), np.asarray(rewards, float)
        if (seen.size and seen.shape[1:] != (size,)) or earned.ndim != 1:
            raise ValueError(
                f"observations and rewards must have the shapes (steps, {size}) and (steps,), "
                f"not {seen.shape} and {earned.shape}"
            )
        columns = enumerate(zip(self.observations.T, seen.reshape(-1, size).T, strict=True))
        curves = {f"observation {index}": pair for index, pair in columns}
        plot_plan(curves | {"reward": (self.rewards, earned)}, self.timestep, file)


class PlanningEngine:
    """An `Engine` whose outputs are a plan's actions, and whose inputs hold the last reward."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        options: EngineOptions,
        create: Callable[[Checkpoint, EngineOptions, Limits], TokenEngine] = create_token_engine,
    ) -> None:
        model, spec = checkpoint.spec(TrajectorySpec), checkpoint.acting.search
        assert spec is not None  # a checkpoint with bins has one
        self._model, self._spec, self._bins = model, spec, Bins.of(checkpoint.weights)
        self._first_choice = sum(checkpoint.acting.action_space_for(model).all_starts)
        self._sliding = model.attention == "sliding"
        # The earlier steps of a prefix. A sliding engine lacks only those since the last plan.
        self._n_earlier = (
            spec.replan_every if self._sliding else min(spec.history, model.context - 1)
        )
        n_slots, per_step = self._n_earlier + 1, model.tokens_per_step
        n_planned = spec.horizon if self._sliding else min(spec.horizon, model.context + 1)
        limits = Limits(spec.n_candidates, n_planned * per_step, n_slots * per_step)
        self._engine = create(checkpoint, options, limits)
        self._search = BeamSearch(checkpoint, spec, self._engine)
        self._state, self._action = slice(model.state_size), slice(model.state_size, -2)
        if self._sliding:  # `restore` needs all that the engine's caches depend on
            n_slots += model.history_steps + model.context
        self._steps = np.zeros((options.num_envs, n_slots, per_step), np.int64)  # rings
        # The step at which a sliding engine's prefix begins. It is 0 except after `restore`.
        self._origins = np.zeros(options.num_envs, np.int64)
        self.restart(0)

    @property
    def kernels(self) -> str:
        return self._engine.kernels

    def restart(self, seed: int) -> None:
        """Forgets every plan, and reseeds."""
        self.reseed(seed)
        self._plans: dict[int, tuple[int, Path]] = {}  # with the timestep that each was made at

    def reseed(self, seed: int) -> None:
        """Gives each environment its own stream of random numbers."""
        self._seed, self._generators = seed, dict[int, np.random.Generator]()

    def forget(self, env_ids: ArrayLike | None) -> None:
        """Drops the plans of these environments, or of all, whose episodes are over."""
        for env in list(self._plans) if env_ids is None else np.ravel(env_ids).tolist():
            self._plans.pop(env, None)

    def save(self) -> Any:
        """The episodes' tokens, plans and random numbers, for `restore`."""
        return copy.deepcopy((self._steps, self._plans, self._seed, self._generators))

    def restore(self, state: Any) -> None:
        self._steps, self._plans, self._seed, self._generators = state
        model = self._model
        for env, (made_at, _) in self._plans.items() if self._sliding else ():
            # Positions repeat with the period `context`, so a prefix may begin at its multiples.
            oldest = max(made_at + 1 - model.history_steps, 0)
            self._origins[env] = origin = oldest - oldest % model.context
            self._engine.extend_prefixes([Prefix(env, 0, self._tokens(env, origin, origin))])
            for step in range(origin, made_at):
                self._engine.extend_prefixes([self._continued(env, step, step + 1)])

    def step(
        self, env_ids: NDArray[np.int64], timesteps: NDArray[np.int64], inputs: Floats
    ) -> Floats:
        began = time.perf_counter()
        self._remember(env_ids, timesteps, inputs)
        self._origins[env_ids[timesteps == 0]] = 0
        rows = list(zip(env_ids.tolist(), timesteps.tolist(), strict=True))
        due = [row for row in rows if self._is_due(*row)]
        size, budget = self._engine.group_size, self._spec.time_budget
        paths = list[Path]()
        for start in range(0, len(due), size):
            group = due[start : start + size]
            deadline = budget and began + budget * (start + len(group)) / len(due)
            paths += self._search.plan(
                [self._prefix(*row) for row in group],
                [self._generator(env) for env, _ in group],
                deadline,
            )
        # Plans are stored last, so that a step that was interrupted can be given again.
        self._plans |= {env: (at, path) for (env, at), path in zip(due, paths, strict=True)}
        planned = np.array([self._planned(*row) for row in rows])
        actions = self._bins.decode(planned[:, self._action], self._action)
        if self._model.head == "categorical":
            return (actions == np.arange(self._model.n_actions)).astype(np.float32)
        return actions

    def prepare(self) -> None:
        """Nearly all of a plan depends on the next observation, so nothing can be prepared."""

    def plan(self, env: int) -> Plan:
        if env not in self._plans:
            raise ValueError("this episode has no plan yet: `act` makes one")
        timestep, (tokens, expected, score) = self._plans[env]
        values = self._bins.decode(tokens, slice(None))
        actions = values[:, self._action]
        discrete = self._model.head == "categorical"
        rewards, later = expected.T.copy()
        return Plan(
            timestep,
            values[:, self._state],
            actions[:, 0].astype(np.int64) + self._first_choice if discrete else actions,
            rewards,
            later,
            score,
        )

    def _remember(
        self, env_ids: NDArray[np.int64], timesteps: NDArray[np.int64], inputs: Floats
    ) -> None:
        n_actions, n_slots = self._model.n_actions, self._steps.shape[1]
        last = inputs[:, : n_actions + 1]  # the action, and the reward or NaN
        if self._model.head == "categorical":
            last = np.column_stack([last[:, :-1].argmax(1), last[:, -1]])
        since_state = slice(self._model.state_size, -1)
        tokens = self._bins.encode(last, since_state)
        for row in np.flatnonzero(np.isnan(last[:, -1]) & (timesteps > 0)):
            tokens[row, -1] = self._planned(int(env_ids[row]), timesteps[row] - 1)[-2]
        self._steps[env_ids, (timesteps - 1) % n_slots, since_state] = tokens
        states = self._bins.encode(inputs[:, n_actions + 1 :], self._state)
        self._steps[env_ids, timesteps % n_slots, self._state] = states

    def _is_due(self, env: int, timestep: int) -> bool:
        if timestep == 0:
            return True
        made_at, path = self._plans[env]
        return timestep - made_at >= min(self._spec.replan_every, len(path.tokens))

    def _planned(self, env: int, timestep: int) -> NDArray[np.int64]:
        made_at, path = self._plans[env]
        return path.tokens[timestep - made_at]

    def _prefix(self, env: int, timestep: int) -> Prefix:
        if self._sliding and timestep > 0:
            return self._continued(env, self._plans[env][0], timestep)
        return Prefix(env, 0, self._tokens(env, max(timestep - self._n_earlier, 0), timestep))

    def _continued(self, env: int, first: int, last: int) -> Prefix:
        """For a sliding engine that holds everything up to the state of step `first`."""
        n_states, per_step = self._model.state_size, self._model.tokens_per_step
        n_kept = (first - int(self._origins[env])) * per_step + n_states
        return Prefix(env, n_kept, self._tokens(env, first, last)[n_states:])

    def _tokens(self, env: int, first: int, last: int) -> NDArray[np.int64]:
        """From the start of step `first` to the end of the state of step `last`."""
        steps = self._steps[env].take(range(first, last + 1), 0, mode="wrap")
        return steps.ravel()[: self._model.state_size - self._model.tokens_per_step]

    def _generator(self, env: int) -> np.random.Generator:
        if env not in self._generators:
            self._generators[env] = np.random.default_rng([self._seed, env])
        return self._generators[env]
