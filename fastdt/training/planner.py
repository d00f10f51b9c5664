"""`fastdt.Planner`"""

import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from fastdt._util.plain_data import whole_number
from fastdt.checkpoint import Checkpoint
from fastdt.countdown import Countdown
from fastdt.data import Hindsight
from fastdt.data.arrays import Array, as_column, as_parts, check_rows
from fastdt.models import DecisionTransformer
from fastdt.spec import ActingSpec, ModelSpec
from fastdt.training.batches import ToModelUnits
from fastdt.training.goals import ACHIEVED, DESIRED
from fastdt.training.off_policy import critic_spec, judged
from fastdt.training.rounds import stored_buffer
from fastdt.training.run_folder import RunFolder

_N_OFFSETS = 8192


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
        self._countdown = Countdown(horizon, True, num_envs)
        self._units = ToModelUnits(model, acting, torch.device("cpu"))
        data = stored_buffer(state.tensors)
        self._layout = data.layout
        self._achieved, self._desired = (data.layout.columns[key] for key in (ACHIEVED, DESIRED))
        # Candidates lie as the goals did in training. Elsewhere, a search would find model errors.
        relabelled = Hindsight(probability=1, reward="dense")
        seen = data.sample_transitions(
            _N_OFFSETS, normalize=False, hindsight=relabelled, seed=0
        ).observations
        self._offsets = seen[:, self._desired] - seen[:, self._achieved]
        weights = {
            name.removeprefix("critic."): tensor.numpy()
            for name, tensor in state.tensors.items()
            if name.startswith("critic.")
        }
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
        steps_left = self._countdown.steps_left(first, env_ids).reshape(-1)
        observations = self._flattened(obs, len(steps_left))[:, None].repeat(self._n_candidates, 1)
        here, unit = (
            observations[..., self._achieved],
            np.array(self._acting.state_std[self._achieved]),
        )
        rng = self._rng or np.random.default_rng()
        observations[..., self._desired] = here + rng.choice(self._offsets, here.shape[:2])

        horizons = torch.from_numpy(steps_left.repeat(self._n_candidates))
        states = self._units.states(torch.from_numpy(observations).flatten(0, 1), horizons)
        with torch.inference_mode():
            unsquashed, moves = (x.numpy() for x in judged(self._networks, states))
        name = "the reward function's result"
        rewards = as_column(name, self._reward(here.reshape(moves.shape) + unit * moves))
        check_rows(name, rewards, len(moves), "its input")
        if np.isnan(rewards).any():
            raise ValueError(f"{name} holds NaN")
        best = rewards.reshape(-1, self._n_candidates).argmax(1)

        chosen = np.tanh(unsquashed[best + self._n_candidates * np.arange(len(best))])
        actions = (self._acting.action_offset + self._acting.action_scale * chosen).astype(
            np.float32
        )
        self._countdown.advance(first, env_ids)
        return actions if self._batched else actions[0]

    def reset(self, *, env_ids: ArrayLike | None = None) -> None:
        """Begins new episodes, in every environment or in `env_ids`."""
        self._countdown.reset(self._countdown.checked(None, env_ids), env_ids)

    def _flattened(self, obs: Any, n_rows: int) -> Array:
        if isinstance(obs, Mapping):  # as in `Policy.act`, other keys are ignored
            obs = {key: obs[key] for key in self._layout.columns if key in obs}
        parts = {key: x if self._batched else x[None] for key, x in as_parts("obs", obs).items()}
        flat = self._layout.encode_observations(parts, "obs")
        check_rows("obs", flat, n_rows, "the environments")
        if not np.isfinite(flat).all():
            raise ValueError("obs holds NaN or infinite values")
        return flat
