"""The user's object: observations in, actions out."""

import dataclasses
import os
import secrets
import threading
import warnings
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Self, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastdt._engine import Actor, CpuEngine
from fastdt._util.plain_data import whole_number
from fastdt.checkpoint import Checkpoint
from fastdt.compiler.binary import encode
from fastdt.compiler.rules import EpisodeRules
from fastdt.engines import Engine, EngineOptions, Precision
from fastdt.engines.create import create_engine, refill_engine
from fastdt.interop import load_checkpoint
from fastdt.planning.engine import Plan, PlanningEngine
from fastdt.spec import Attention

if TYPE_CHECKING:
    from fastdt.engines.cuda.actor import CudaActor
    from fastdt.engines.cuda.engine import CudaEngine

# A forked child must not draw the same actions as its parent and its siblings.
_unseeded: "weakref.WeakSet[Policy]" = weakref.WeakSet()


def _after_fork() -> None:
    for policy in _unseeded:
        policy._needs_seed = True


os.register_at_fork(after_in_child=_after_fork)


class Policy:
    """A trained model that keeps its own history, return-to-go and timestep."""

    @classmethod
    def load(
        cls,
        source: str | os.PathLike[str],
        *,
        device: str = "cpu",
        num_envs: int | None = None,
        threads: int = 1,
        precision: Precision = "float32",
        background: bool = True,
        seed: int | None = None,
        target_return: float | None = None,
        attention: Attention | None = None,
        sample: bool | None = None,
        **facts: Any,
    ) -> Self:
        """Loads a folder, a file or a Hugging Face Hub id, and warms it up.

        Args:
            device: "cpu", "cuda" or "cuda:1", or "reference" for the plain PyTorch model.
            num_envs: gives every argument and result a leading axis of environments.
            threads: how many work on one `act`, the caller's included.
            precision: "bfloat16", or "float16" on a GPU, trades a little accuracy for speed.
            background: whether a worker thread, or the GPU, does `prepare` between steps.
            seed: for sampled actions. Without one, each load and each forked child draws its own.
            target_return, attention, sample: replace what the checkpoint stores.
            facts: what another codebase's file leaves out, such as `context` or `state_mean`.
                One error lists all that are missing. For a Trajectory Transformer, the options
                of its search, such as `beam_width`, `horizon` or `time_budget`.
        """
        chosen = {"target_return": target_return, "attention": attention, "sample": sample}
        policy = cls(
            load_checkpoint(source, **facts, **chosen),
            device=device,
            num_envs=num_envs,
            threads=threads,
            precision=precision,
            background=background,
            seed=seed,
        )
        stored = vars(policy.checkpoint.model) | vars(policy.checkpoint.acting)
        policy._chosen = {name: stored[name] for name in chosen if chosen[name] is not None}
        return policy

    def __init__(
        self,
        checkpoint: Checkpoint,
        *,
        device: str = "cpu",
        num_envs: int | None = None,
        threads: int = 1,
        precision: Precision = "float32",
        background: bool = True,
        seed: int | None = None,
    ) -> None:
        """Runs a checkpoint that is already in memory. See `load` for the options."""
        self._options = EngineOptions(
            str(device), 1 if num_envs is None else num_envs, threads, precision, background
        )
        self._num_envs = None if num_envs is None else self._options.num_envs
        self._engine: Engine | CpuEngine | None = None
        self._checkpoint: Checkpoint
        self._in_use = threading.Lock()
        # What the caller has set outlasts a refresh: the fields of the specs that hold for all
        # environments, and then each one's own target and horizon, which are NaN and 0 if unset.
        self._chosen: dict[str, Any] = {}
        self._targets = np.full(self._options.num_envs, np.nan)
        self._horizons = np.zeros(self._options.num_envs, int)
        self._seed: int | None = None
        self._has_warned = False
        self.refresh(checkpoint, seed=seed)

    def refresh(self, checkpoint: Checkpoint, *, seed: int | None = None) -> None:
        """From now on acts as if loaded from this checkpoint. Every episode begins anew.

        The targets and horizons that were set stay, as do `load`'s `sample` and `attention`. A
        seeded policy stays repeatable. New weights for the same model are written over the old
        ones, in the running engine.
        """
        if not isinstance(checkpoint, Checkpoint):
            raise TypeError(
                f"expected a Checkpoint, not {type(checkpoint).__name__}; Policy.load opens files"
            )
        if seed is not None:
            seed = whole_number("seed", seed, 0, 2**64 - 1)
        elif self._seed is not None:  # the same seed again would repeat the same noise
            seed = int(np.random.SeedSequence(self._seed).generate_state(1, np.uint64)[0])
        with self._turn():
            self._adopt(self._as_chosen(checkpoint), secrets.randbits(64) if seed is None else seed)
            self._seed, self._needs_seed = seed, False
            (_unseeded.add if seed is None else _unseeded.discard)(self)

    def _as_chosen(self, checkpoint: Checkpoint) -> Checkpoint:
        """With what the caller has set, where this kind of policy reads it."""
        model, acting, chosen = checkpoint.model, checkpoint.acting, dict(self._chosen)
        attention = chosen.pop("attention", model.attention)
        if acting.horizon is None:
            chosen.pop("horizon", None)
        unchanged = attention == model.attention and chosen.items() <= vars(acting).items()
        if unchanged or checkpoint.plans:
            return checkpoint
        return Checkpoint(
            dataclasses.replace(model, attention=attention),
            dataclasses.replace(acting, **chosen),
            checkpoint.weights,
        )

    def _adopt(self, checkpoint: Checkpoint, seed: int) -> None:
        options, engine = self._options, self._engine
        refilled = (
            engine is not None
            and checkpoint.model == self._checkpoint.model
            and refill_engine(engine, checkpoint, options)
        )
        if engine is None or not refilled:
            engine = (PlanningEngine if checkpoint.plans else create_engine)(checkpoint, options)
        self._engine, self._checkpoint = engine, checkpoint
        self._kernels = engine.kernels
        model, acting = checkpoint.model, checkpoint.acting
        self._actor: Actor | CudaActor
        if options.on_gpu and not checkpoint.plans:
            from fastdt.engines.cuda import actor

            self._actor = actor.CudaActor(cast("CudaEngine", engine), self._num_envs)
        else:
            self._actor = Actor.create(
                encode(EpisodeRules.of(model, acting)), self._num_envs, engine
            )
        if isinstance(engine, PlanningEngine):  # a whole plan is too long a warm-up
            engine.restart(seed)
        elif not refilled:
            self._warm_up()
        self._actor.restart(seed)
        counts_rewards = model.return_token and not acting.delayed_rewards
        self._warns_of_rewards = counts_rewards and not model.reward_head and not self._has_warned
        self._actor.reset(acting.target_return if model.return_token else 0.0, None)
        if self._num_envs and len(own := np.flatnonzero(~np.isnan(self._targets))):
            self._actor.reset(self._targets[own], own)
        if self._num_envs and acting.horizon and len(own := np.flatnonzero(self._horizons)):
            self._actor.reset(None, own, self._horizons[own])

    @property
    def checkpoint(self) -> Checkpoint:
        """The specs and weights, with the last target and horizon that all environments shared."""
        return self._as_chosen(self._checkpoint)

    @property
    def num_envs(self) -> int | None:
        return self._num_envs

    @property
    def kernels(self) -> str:
        """What does the arithmetic, such as "avx512", "neon" or "triton"."""
        return self._kernels

    def act(
        self,
        obs: ArrayLike | Mapping[str, ArrayLike],
        reward: ArrayLike | None = None,
        *,
        executed: ArrayLike | None = None,
        first: ArrayLike | None = None,
        env_ids: ArrayLike | None = None,
    ) -> Any:
        """The next action: a new float32 array, or an int if actions are discrete.

        A call that is refused changes nothing. On a GPU, a CUDA tensor as `obs` gives a CUDA
        tensor, without waiting for it: see docs/gpu.md.

        Args:
            obs: the raw observation.
            reward: earned by the previous action, in raw units. Without it the policy assumes
                the reward that it predicted, or 0 if its checkpoint predicts none.
            executed: the previous action as it was really applied, if that differed.
            first: true where this observation begins a new episode.
            env_ids: the environments that the rows belong to, if not all of them in order.
        """
        with self._turn():
            if self._needs_seed:
                self._reseed()
            action = self._actor.act(obs, reward, executed, first, env_ids)
        if reward is None and self._warns_of_rewards and self._actor.missed_reward:
            self._warns_of_rewards, self._has_warned = False, True
            warnings.warn(
                "act was given no reward, and this checkpoint cannot predict one, so it counts as "
                "0 and the policy may miss its target. Pass each reward, or 0 if that is meant",
                stacklevel=2,
            )
        return action

    def reset(
        self,
        target_return: ArrayLike | None = None,
        *,
        horizon: ArrayLike | None = None,
        env_ids: ArrayLike | None = None,
    ) -> None:
        """Begins new episodes, in every environment or in `env_ids`.

        A target, one or one for each environment, holds until another is given. So does a
        horizon, for the policies that are told within how many steps to deliver.
        """
        with self._turn():
            if target_return is not None and self._checkpoint.plans:
                raise ValueError("target_return has no meaning for a Trajectory Transformer")
            self._actor.reset(target_return, env_ids, horizon)
            if isinstance(self._engine, PlanningEngine):
                self._engine.forget(env_ids)
            if horizon is not None:
                self._remember("horizon", self._horizons, horizon, env_ids)
            if target_return is not None:
                self._remember("target_return", self._targets, target_return, env_ids)

    def _remember(
        self, name: str, by_env: NDArray[Any], values: ArrayLike, env_ids: ArrayLike | None
    ) -> None:
        rows = slice(None) if env_ids is None else _values(env_ids).astype(int)
        by_env[rows] = given = _values(values)
        if given.size and (by_env == given.flat[0]).all():
            self._chosen[name] = by_env[0].item()

    def plan(self, env_id: int = 0) -> Plan:
        """The trajectory that a Trajectory Transformer expected at this episode's last plan."""
        if not isinstance(self._engine, PlanningEngine):
            raise ValueError("only a Trajectory Transformer plans")
        env_id = whole_number("env_id", env_id, 0, self._options.num_envs - 1)
        return self._engine.plan(env_id)

    def prepare(self) -> None:
        """Rebuilds the next window now, on this thread, so that the next `act` is short.

        For loops that allow no second thread (`background=False`). It never changes an action.
        """
        with self._turn():
            self._actor.prepare()

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Atomically writes `checkpoint` into the folder `path`, and returns the file."""
        return self.checkpoint.save(path)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Policy cannot be pickled or copied; its `checkpoint` can")

    def _turn(self) -> "threading.Lock":
        """To hold for a whole call: the engine's own guard covers only its part."""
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
        mean = np.resize(acting.state_mean, acting.observation_shape(model))
        obs = acting.unflatten(np.broadcast_to(mean, rows + mean.shape))
        self._actor.reset(0.0, None)
        for _ in range(3):
            self._actor.act(obs, 0.0, None, None, env_ids)


def _values(given: Any) -> NDArray[Any]:
    """NumPy cannot view every tensor."""
    return np.asarray(given.tolist() if hasattr(given, "detach") else given)
