"""Creates a policy's engine and actor, and keeps them safe across threads and forks."""

import os
import secrets
import threading
import warnings
import weakref
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from fastdt._engine import Actor, CpuEngine
from fastdt._util.plain_data import convert
from fastdt.checkpoint import Checkpoint
from fastdt.compiler.binary import encode
from fastdt.compiler.rules import EpisodeRules
from fastdt.engines import Engine, EngineOptions
from fastdt.engines.create import create_engine, refill_engine
from fastdt.health import warn_out_of_range
from fastdt.overrides import Overrides
from fastdt.planning.engine import PlanningEngine

if TYPE_CHECKING:
    from fastdt.engines.cuda.actor import CudaActor
    from fastdt.engines.cuda.engine import CudaEngine


class ActorOwner:
    """The private half of `Policy`."""

    def __init__(self, options: EngineOptions, batched: bool, deadline: float | None) -> None:
        self._options, self._num_envs = options, options.num_envs if batched else None
        self._engine: Engine | CpuEngine | None = None
        self._checkpoint: Checkpoint
        self._in_use = threading.Lock()
        self._changing_model = threading.Lock()
        self._overrides = Overrides(options.num_envs)
        self._deadline = 0.0 if deadline is None else convert("deadline", deadline, float)
        if deadline is not None and self._deadline <= 0:
            raise ValueError(f"deadline must be a positive time in seconds, not {deadline}")
        self._seed: int | None = None
        self._has_warned = self._needs_seed = False

    def _set_model(self, checkpoint: Checkpoint, engine: Engine | CpuEngine) -> None:
        self._engine, self._checkpoint, self._kernels = engine, checkpoint, engine.kernels
        model = checkpoint.model
        counts_rewards = model.return_token and not checkpoint.acting.delayed_rewards
        self._warns_of_rewards = counts_rewards and not model.reward_head and not self._has_warned

    def _adopt(self, checkpoint: Checkpoint, seed: int) -> None:
        options, engine = self._options, self._engine
        refilled = (
            engine is not None
            and checkpoint.model == self._checkpoint.model
            and refill_engine(engine, checkpoint, options)
        )
        if engine is None or not refilled:
            engine = (PlanningEngine if checkpoint.plans else create_engine)(checkpoint, options)
        self._set_model(checkpoint, engine)
        self._actor: Actor | CudaActor
        if options.on_gpu and not checkpoint.plans:
            from fastdt.engines.cuda import actor

            self._actor = actor.CudaActor(
                cast("CudaEngine", engine), self._num_envs, self._deadline
            )
            self._host_actor = self._actor.host
        else:
            self._actor = self._host_actor = Actor.create(
                encoded_rules(checkpoint), self._num_envs, engine, self._deadline
            )
        if isinstance(engine, PlanningEngine):  # a whole plan is too long a warm-up
            engine.restart(seed)
        elif not refilled:
            self._warm_up()
        self._actor.restart(seed)
        self._clear_health()
        _policies.add(self)
        targets, horizons = self._overrides.targets, self._overrides.horizons
        acting = checkpoint.acting
        self._actor.reset(acting.target_return if checkpoint.model.return_token else 0.0, None)
        if self._num_envs and len(own := np.flatnonzero(~np.isnan(targets))):
            self._actor.reset(targets[own], own)
        if self._num_envs and acting.horizon and len(own := np.flatnonzero(horizons)):
            self._actor.reset(None, own, horizons[own])

    def _clear_health(self) -> None:
        self._host_actor.clear_health()
        self._host_actor.on_out_of_range = warn_out_of_range

    def _joined(self, mask: Any) -> Any:
        if not isinstance(mask, tuple):
            return mask
        space = self._checkpoint.acting.action_space_for(self._checkpoint.model)
        return space.joined_mask(mask, batched=self._num_envs is not None)

    def _warn_of_rewards(self) -> None:
        self._warns_of_rewards, self._has_warned = False, True
        warnings.warn(
            "act was given no reward, and this checkpoint cannot predict one, so it counts as "
            "0 and the policy may miss its target. Pass each reward, or 0 if that is meant",
            stacklevel=3,
        )

    def _exclusive(self) -> "threading.Lock":
        """The lock to hold for a whole call, since the engine's own guards only the C++ part."""
        if self._in_use.locked():
            raise RuntimeError("another thread is using this policy; give each thread its own")
        return self._in_use

    def _reseed(self) -> None:
        seed, self._needs_seed = secrets.randbits(64), False
        self._actor.reseed(seed)
        if isinstance(self._engine, PlanningEngine):
            self._engine.reseed(seed)

    def _warm_up(self) -> None:
        """Runs the code of a step once, so that the first real one is no slower than the rest."""
        model, acting = self._checkpoint.model, self._checkpoint.acting
        env_ids = None if self._num_envs is None else np.arange(min(self._num_envs, 8))
        rows = () if env_ids is None else env_ids.shape
        mean = np.resize(acting.state_mean, model.state_size)
        obs = acting.observation_near(model, np.broadcast_to(mean, rows + mean.shape))
        self._actor.reset(0.0, None)
        for _ in range(3):
            self._actor.act(obs, 0.0, None, None, env_ids)


def encoded_rules(checkpoint: Checkpoint) -> bytes:
    return encode(EpisodeRules.of(checkpoint.model, checkpoint.acting))


_policies: "weakref.WeakSet[ActorOwner]" = weakref.WeakSet()


def _after_fork() -> None:
    for policy in _policies:
        # The threads that held these do not exist in the child.
        policy._in_use, policy._changing_model = threading.Lock(), threading.Lock()
        policy._host_actor.keeps_gil = False
        # It must not draw the same actions as its parent and its siblings.
        policy._needs_seed = policy._seed is None


os.register_at_fork(after_in_child=_after_fork)
