"""The user's object: observations in, actions out."""

import copy
import dataclasses
import os
import secrets
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
from numpy.typing import ArrayLike

from fastdt._util.gil import sharing_the_gil
from fastdt._util.plain_data import whole_number
from fastdt.actor_owner import ActorOwner, encoded_rules
from fastdt.checkpoint import Checkpoint
from fastdt.engines import EngineOptions, Precision
from fastdt.engines.create import create_engine
from fastdt.health import Health
from fastdt.interop import load_checkpoint, program_file, stable_baselines
from fastdt.introspection import AttentionMaps, Distribution, attention_of, distribution_of
from fastdt.planning.engine import Plan, PlanningEngine
from fastdt.spec import Attention

_KEPT_BY_SWAP = "target_return", "horizon", "sample"

# Facts about the robot rather than the model: those given to `load` also hold for later models.
_ROBOT_FACTS = (
    "action_low",
    "action_high",
    "data_low",
    "data_high",
    "observation_names",
    "action_names",
)


class Policy(ActorOwner):
    """A trained model that keeps its own history, return-to-go and timestep."""

    @classmethod
    def load(
        cls,
        source: str | os.PathLike[str] | Checkpoint,
        *,
        device: str = "cpu",
        num_envs: int | None = None,
        threads: int = 1,
        precision: Precision = "float32",
        background: bool = True,
        busy_wait: bool = False,
        seed: int | None = None,
        deadline: float | None = None,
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
            precision: "int16" and "int8" on the CPU, "float16" on a GPU, and "bfloat16" on both
                trade a little accuracy for speed.
            background: whether a worker thread, or the GPU, does `prepare` between steps.
            busy_wait: the CPU's workers never sleep, so each takes a whole core.
            seed: for sampled actions. Without one, each load and each forked child draws its own.
            deadline: in seconds. `health` counts the calls that take longer.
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
            busy_wait=busy_wait,
            seed=seed,
            deadline=deadline,
        )
        stored = vars(policy.checkpoint.model) | vars(policy.checkpoint.acting)
        policy._overrides.shared = {
            name: stored[name] for name in chosen if chosen[name] is not None
        }
        policy._overrides.facts = {name: facts[name] for name in _ROBOT_FACTS if name in facts}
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
        busy_wait: bool = False,
        seed: int | None = None,
        deadline: float | None = None,
    ) -> None:
        """Runs a checkpoint that is already in memory. See `load` for the options."""
        of_subclass = {*vars(self)}
        count = 1 if num_envs is None else num_envs
        options = EngineOptions(str(device), count, threads, precision, background, busy_wait)
        super().__init__(options, num_envs is not None, deadline)
        self.refresh(checkpoint, seed=seed)
        self._own_attributes = {*vars(self), "_own_attributes"} - of_subclass

    def refresh(self, checkpoint: Checkpoint, *, seed: int | None = None) -> None:
        """From now on acts as if loaded from this checkpoint. Every episode begins anew.

        The targets and horizons that were set stay, as do `load`'s `sample`, `attention`, action
        limits, ranges and names. A seeded policy stays repeatable. New weights for the same model
        are written over the old ones, in the running engine.
        """
        if not isinstance(checkpoint, Checkpoint):
            raise TypeError(
                f"expected a Checkpoint, not {type(checkpoint).__name__}; Policy.load opens files, "
                "and fastdt.trace compiles a PyTorch model"
            )
        if seed is not None:
            seed = whole_number("seed", seed, 0, 2**64 - 1)
        elif self._seed is not None:  # the same seed again would repeat the same noise
            seed = int(np.random.SeedSequence(self._seed).generate_state(1, np.uint64)[0])
        if self._overrides.facts:
            checkpoint = load_checkpoint(checkpoint, **self._overrides.facts)
        with self._changing_model, self._exclusive():
            self._adopt(
                self._overrides.applied_to(checkpoint),
                secrets.randbits(64) if seed is None else seed,
            )
            self._seed, self._needs_seed = seed, False

    def swap(self, source: str | os.PathLike[str] | Checkpoint, **facts: Any) -> None:
        """Changes the model in the middle of the episodes. Any thread may call it.

        The calling thread loads the model and gives it the history, while `act` goes on with the
        old one. From the next `act` on, the actions are those of the new model after the same
        observations, actions and rewards. Targets, horizons and `sample` stay as they are, as do
        the action limits, ranges and names that `load` was given.

        Raises:
            ValueError: the file is bad, or the new model could not go on exactly: it has an LSTM,
                a longer history, or other observations or actions. Nothing has changed.
        """
        for name in facts.keys() & _KEPT_BY_SWAP:
            raise TypeError(f"swap takes no {name}: the running policy's stays")
        with self._changing_model, sharing_the_gil():
            actor, old = self._host_actor, self._checkpoint.acting
            actor.keeps_gil = True
            try:
                new = self._overrides.applied_to(
                    load_checkpoint(source, **self._overrides.facts | facts)
                )
                actor.check_swap(encoded_rules(new))
                kept: dict[str, Any] = {name: getattr(old, name) for name in _KEPT_BY_SWAP}
                new = dataclasses.replace(new, acting=dataclasses.replace(new.acting, **kept))
                engine = create_engine(new, self._options)
                self._actor.swap(encoded_rules(new), cast(Any, engine))
                self._set_model(new, engine)
            finally:
                actor.keeps_gil = False

    @property
    def checkpoint(self) -> Checkpoint:
        """The specs and weights, with the last target and horizon that all environments shared."""
        return self._overrides.applied_to(self._checkpoint)

    @property
    def num_envs(self) -> int | None:
        return self._num_envs

    @property
    def kernels(self) -> str:
        """What does the arithmetic, such as "avx512", "neon" or "triton"."""
        return self._kernels

    @property
    def timestep(self) -> Any:
        """The steps taken in the episode so far. Any thread may read it."""
        timesteps = self._actor.episodes()[0]
        return timesteps if self._num_envs else timesteps.item()

    @property
    def return_to_go(self) -> Any:
        """The target less the rewards so far, in raw units. Any thread may read it."""
        returns = self._actor.episodes()[1]
        return returns if self._num_envs else returns.item()

    def act(
        self,
        obs: Any,
        reward: ArrayLike | None = None,
        *,
        executed: ArrayLike | None = None,
        first: ArrayLike | None = None,
        env_ids: ArrayLike | None = None,
        action_mask: Any = None,
    ) -> Any:
        """The next action, as the action space has it: a new array, or an int if it is Discrete.

        A call that is refused changes nothing. On a GPU, a CUDA tensor as `obs` gives a CUDA
        tensor, without waiting for it: see docs/gpu.md.

        Args:
            obs: the raw observation, as the environment gives it.
            reward: earned by the previous action, in raw units. Without it the policy assumes
                the reward that it predicted, or 0 if its checkpoint predicts none.
            executed: the previous action as it was really applied, if that differed.
            first: true where this observation begins a new episode.
            env_ids: the environments that the rows belong to, if not all of them in order.
            action_mask: true for each legal choice. For several discrete values, their masks side
                by side, or a tuple of them.
        """
        if action_mask is not None:
            action_mask = self._joined(action_mask)
        with self._exclusive():
            if self._needs_seed:
                self._reseed()
            action = self._actor.act(obs, reward, executed, first, env_ids, action_mask)
        if reward is None and self._warns_of_rewards and self._actor.missed_reward:
            self._warn_of_rewards()
        return action

    def act_without_obs(
        self,
        reward: ArrayLike | None = None,
        *,
        executed: ArrayLike | None = None,
        env_ids: ArrayLike | None = None,
        action_mask: Any = None,
    ) -> Any:
        """`act` for a dropped sensor frame: the last observation stands in for the missing one."""
        with self._exclusive():
            if self._needs_seed:
                self._reseed()
            action = self._actor.act_without_obs(
                reward, executed, env_ids, self._joined(action_mask)
            )
        if reward is None and self._warns_of_rewards:
            self._warn_of_rewards()
        return action

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: ArrayLike | None = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        """`act` without a reward, as Stable-Baselines3 calls it. It returns the action and `state`.

        It takes one observation, or a batch of up to `num_envs`. With `deterministic`, even a
        policy that samples takes its likeliest action.
        """

        def act(obs: Any, first: Any, env_ids: Any, mask: Any) -> Any:
            with self._exclusive():
                if self._needs_seed:
                    self._reseed()
                return self._actor.act(obs, None, None, first, env_ids, mask, bool(deterministic))

        spaces = self._checkpoint.acting.observation_spaces(self._checkpoint.model)
        actions = stable_baselines.predict(
            act, self._num_envs, spaces, observation, episode_start, action_masks
        )
        if self._warns_of_rewards and self._actor.missed_reward:
            self._warn_of_rewards()
        return actions, state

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
        with self._exclusive():
            if target_return is not None and self._checkpoint.plans:
                raise ValueError("target_return has no meaning for a Trajectory Transformer")
            self._actor.reset(target_return, env_ids, horizon)
            if isinstance(self._engine, PlanningEngine):
                self._engine.forget(env_ids)
            self._overrides.note_reset(target_return, horizon, env_ids)

    def health(self) -> Health:
        """Latencies, missed deadlines and implausible sensors. Any thread may call it."""
        return Health(**self._host_actor.health())

    def clear_health(self) -> None:
        """Counts from zero again. Any thread may call it."""
        self._clear_health()

    def plan(self, env_id: int = 0) -> Plan:
        """The trajectory that a Trajectory Transformer expected at this episode's last plan."""
        if not isinstance(self._engine, PlanningEngine):
            raise ValueError("only a Trajectory Transformer plans")
        env_id = whole_number("env_id", env_id, 0, self._options.num_envs - 1)
        return self._engine.plan(env_id)

    def distribution(self) -> Distribution:
        """The last step's logits, or mean and spread, and the log-probability of its action.

        An environment whose episode has not begun has NaN.
        """
        model, acting = self._checkpoint.model, self._checkpoint.acting
        if self._checkpoint.plans or model.head not in ("categorical", "gaussian"):
            raise ValueError(
                "this policy gives its actions directly, with no distribution. "
                "For continuous actions, train a Decision Transformer with --head gaussian"
            )
        with self._exclusive():
            rows = self._actor.distributions()
            rows[self._actor.episodes()[0] == 0] = np.nan
        return distribution_of(rows if self._num_envs else rows[0], acting.action_space_for(model))

    def attention_maps(self, env_id: int = 0) -> AttentionMaps:
        """Runs the PyTorch model on the steps that this episode's last action depended on."""
        env_id = whole_number("env_id", env_id, 0, self._options.num_envs - 1)
        with self._changing_model, self._exclusive():
            checkpoint, inputs = self._checkpoint, self._actor.window(env_id)
            n_steps = int(self._actor.episodes()[0][env_id])
        if not n_steps:
            raise ValueError("this episode has taken no step yet")
        return attention_of(checkpoint, inputs, n_steps)

    def prepare(self) -> None:
        """Rebuilds the next window now, on this thread, so that the next `act` is short.

        For loops that allow no second thread (`background=False`). It never changes an action.
        """
        with self._exclusive():
            self._actor.prepare()

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Atomically writes `checkpoint` into the folder `path`, and returns the file.

        A path that ends in .fastdt gets the program file, which the C library loads.
        """
        file = Path(path).expanduser()
        if file.suffix == ".onnx" and not file.is_dir():
            raise ValueError(
                f"save writes no ONNX. Save to a folder, then: fastdt convert FOLDER {path}"
            )
        if file.suffix == program_file.SUFFIX and not file.is_dir():
            return program_file.write(self.checkpoint, file)
        return self.checkpoint.save(path)

    def __getstate__(self) -> dict[str, Any]:
        """A copy goes on with the same episodes, and counts its health from zero."""
        with self._changing_model, self._exclusive():
            options = vars(self._options) | {"num_envs": self._num_envs}
            planner = self._engine if isinstance(self._engine, PlanningEngine) else None
            return {
                "checkpoint": self._checkpoint,
                "options": options | {"seed": self._seed, "deadline": self._deadline or None},
                "overrides": copy.deepcopy(self._overrides),
                "episodes": self._actor.save(),
                "plans": planner and planner.save(),
                "attributes": {
                    name: x for name, x in vars(self).items() if name not in self._own_attributes
                },
            }

    def __setstate__(self, state: dict[str, Any]) -> None:
        Policy.__init__(self, state["checkpoint"], **state["options"])
        # Ray unpickles arrays as read-only views, so these are copied.
        self._overrides, plans = copy.deepcopy((state["overrides"], state["plans"]))
        self._actor.restore(state["episodes"])
        if isinstance(self._engine, PlanningEngine):
            self._engine.restore(plans)
        self._needs_seed = self._seed is None  # as in a forked child
        vars(self).update(state["attributes"])
