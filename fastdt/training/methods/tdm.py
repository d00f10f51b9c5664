"""Temporal difference models (Pong et al., 2018), and `fastdt.Planner`, which plans with one."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Annotated as Setting
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from fastdt._util.plain_data import whole_number
from fastdt.checkpoint import Checkpoint
from fastdt.data import Hindsight, TrajectoryBuffer
from fastdt.data.arrays import Array, as_column, as_parts, check_rows
from fastdt.envs import Envs
from fastdt.models import DecisionTransformer
from fastdt.spec import MAX_HORIZON, ActingSpec, ModelSpec
from fastdt.spec.spaces import ACHIEVED, DESIRED, action_space_of, spaces_of
from fastdt.training.parts import specs
from fastdt.training.parts.batches import ToModelUnits
from fastdt.training.parts.config import OffPolicyConfig, between
from fastdt.training.parts.off_policy import (
    ActorCritic,
    TransitionBatch,
    critic_spec,
    run_actor_critic,
)
from fastdt.training.run.folder import RunFolder
from fastdt.training.run.learner import Learner, Setup, split_prefix
from fastdt.training.run.rounds import Rounds, random_episodes, stored_buffer

_N_OFFSETS = 8192


@dataclass(frozen=True)
class TDMConfig(OffPolicyConfig):
    horizon: Setting[int, "The most steps ahead that it predicts.", between(1, MAX_HORIZON)] = 10


def prepare(setup: Setup[TDMConfig]) -> Learner:
    def is_continuous(envs: Envs) -> None:
        if action_space_of(envs.action_space).all_choices:
            raise ValueError(
                f"TDM needs continuous actions, but {setup.config.env_name}'s are discrete"
            )
        if any(x.choices for x in spaces_of(envs.observation_space) if x.name == ACHIEVED):
            raise ValueError(
                f"TDM needs continuous goals, but {setup.config.env_name}'s are discrete"
            )

    data, envs, env_steps = random_episodes(setup.config, is_continuous)
    return Rounds(TDM(data, envs, setup), setup, env_steps)


class TDM(ActorCritic[TDMConfig]):
    """The critic predicts how the achieved goal will have moved when the horizon runs out.

    If f is that prediction, Q(s, a, g, τ) = -|f - g| has an entry for each of the goal's values.
    The TD target is for f and not for Q, which does not say on which side of the goal f lies.
    """

    def __init__(self, data: TrajectoryBuffer, envs: Envs, setup: Setup[TDMConfig]) -> None:
        columns = data.layout.columns
        self._achieved, self._desired = columns[ACHIEVED], columns[DESIRED]
        self._n_critic_outputs = self._achieved.stop - self._achieved.start
        super().__init__(data, envs, setup)

    def _policy_specs(self, envs: Envs) -> tuple[ModelSpec, ActingSpec]:
        horizon = self._config.horizon
        model, acting = specs.with_horizon(*super()._policy_specs(envs), horizon, horizon / 4)
        return model, replace(acting, horizon_restarts=True)

    def _td_target(self, batch: TransitionBatch) -> Tensor:
        _, later = run_actor_critic(self._targets, batch.next_states)
        goes_on = (batch.horizons > 1) & ~batch.terminated
        return (batch.next_states - batch.states)[:, self._achieved] + later * goes_on[:, None]

    def _q_values(self, states: Tensor, outputs: Tensor) -> Tensor:
        return -(states[:, self._achieved] + outputs - states[:, self._desired]).abs()


class Planner:
    """Pursues any reward with the model of a `fastdt learn tdm` run, in PyTorch.

    At each step it draws goals, predicts where the policy would be at the horizon if it pursued
    each, and takes the first action towards the one whose prediction pays best.

    Args:
        run: the run's folder.
        reward: from achieved goals [N, G], in the environment's units, to N rewards.
        num_envs: gives every argument and result a leading axis of environments.
        horizon: how far ahead the first plan looks, up to the run's own. It counts down to 1,
            and then begins again.
        candidates: goals drawn a step.
    """

    def __init__(
        self,
        run: str | os.PathLike[str],
        reward: Callable[[Array], ArrayLike],
        *,
        num_envs: int | None = None,
        horizon: int | None = None,
        candidates: int = 256,
        seed: int | None = None,
    ) -> None:
        state = RunFolder(run).load()
        if state is None or state.data_fingerprint != "tdm":
            raise ValueError(f"{run} holds no run of `fastdt learn tdm`")
        model, acting = state.checkpoint.spec(ModelSpec), state.checkpoint.acting
        assert acting.horizon
        horizon = acting.horizon if horizon is None else horizon
        horizon = whole_number("horizon", horizon, 1, acting.horizon)
        candidates = whole_number("candidates", candidates, 1, 2**16)
        if num_envs is not None:
            num_envs = whole_number("num_envs", num_envs, 1, 2**12)
        self._reward, self._acting, self._n_candidates = reward, acting, candidates
        self._batched = num_envs is not None
        # Without a seed none is kept, since forked workers would all draw alike from it.
        self._rng = None if seed is None else np.random.default_rng(seed)
        self._horizon, self._elapsed = horizon, np.zeros(num_envs or 1, int)
        self._units = ToModelUnits(model, acting, torch.device("cpu"))
        data = stored_buffer(state.tensors)
        self._layout = data.layout
        self._achieved, self._desired = (data.layout.columns[key] for key in (ACHIEVED, DESIRED))
        # Candidates are drawn as in training. Elsewhere, a search would exploit the model's errors.
        relabelled = Hindsight(probability=1, reward="dense")
        seen = data.sample_transitions(
            _N_OFFSETS, normalize=False, hindsight=relabelled, seed=0
        ).observations
        self._offsets = seen[:, self._desired] - seen[:, self._achieved]
        weights = {name: x.numpy() for name, x in split_prefix(state.tensors, "critic.")[0].items()}
        critic = Checkpoint(critic_spec(model, self._offsets.shape[1]), ActingSpec(), weights)
        self._networks = {
            "policy": DecisionTransformer.from_checkpoint(state.checkpoint),
            "critic": DecisionTransformer.from_checkpoint(critic),
        }

    def act(
        self,
        obs: Mapping[str, ArrayLike],
        reward: ArrayLike | None = None,
        *,
        first: ArrayLike | None = None,
        env_ids: ArrayLike | None = None,
    ) -> Array:
        """As `Policy.act`. The observation's desired goal and the earned reward play no part."""
        rows, first = self._rows(env_ids), np.asarray(False if first is None else first)
        if first.shape not in ((), rows.shape):
            raise ValueError(f"first has shape {first.shape}, expected {rows.shape}")
        elapsed = np.where(first, 0, self._elapsed[rows])
        steps_left = (self._horizon - elapsed % self._horizon).reshape(-1)
        observations = self._flattened(obs, len(steps_left))[:, None].repeat(self._n_candidates, 1)
        here = observations[..., self._achieved]
        unit = np.array(self._acting.state_std[self._achieved])
        rng = self._rng or np.random.default_rng()
        observations[..., self._desired] = here + rng.choice(self._offsets, here.shape[:2])

        horizons = torch.from_numpy(steps_left.repeat(self._n_candidates))
        states = self._units.states(torch.from_numpy(observations).flatten(0, 1), horizons)
        with torch.inference_mode():
            unsquashed, moves = (x.numpy() for x in run_actor_critic(self._networks, states))
        name = "the reward function's result"
        rewards = as_column(name, self._reward(here.reshape(moves.shape) + unit * moves))
        check_rows(name, rewards, len(moves), "its input")
        if np.isnan(rewards).any():
            raise ValueError(f"{name} holds NaN")
        best = rewards.reshape(-1, self._n_candidates).argmax(1)

        chosen = np.tanh(unsquashed[best + self._n_candidates * np.arange(len(best))])
        actions = self._acting.action_offset + self._acting.action_scale * chosen
        actions = actions.astype(np.float32)
        self._elapsed[rows] = elapsed + 1  # last, so that a refused step does not count
        return actions if self._batched else actions[0]

    def reset(self, *, env_ids: ArrayLike | None = None) -> None:
        """Begins new episodes, in every environment or in `env_ids`."""
        self._elapsed[self._rows(env_ids)] = 0

    def _rows(self, env_ids: ArrayLike | None) -> NDArray[Any]:
        """[n], or [] without `num_envs`."""
        count = len(self._elapsed)
        if env_ids is None:
            return np.arange(count) if self._batched else np.array(0)
        if not self._batched:
            raise ValueError("env_ids needs a policy that was loaded with num_envs")
        ids = np.asarray(env_ids)
        if ids.size and (ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= count):
            raise ValueError(f"env_ids must be a list of integers from 0 to {count - 1}")
        return ids.astype(int)

    def _flattened(self, obs: Any, n_rows: int) -> Array:
        if isinstance(obs, Mapping):  # as in `Policy.act`, other keys are ignored
            obs = {key: obs[key] for key in self._layout.columns if key in obs}
        parts = {key: x if self._batched else x[None] for key, x in as_parts("obs", obs).items()}
        flat = self._layout.encode_observations(parts, "obs")
        check_rows("obs", flat, n_rows, "the environments")
        if not np.isfinite(flat).all():
            raise ValueError("obs holds NaN or infinite values")
        return flat
