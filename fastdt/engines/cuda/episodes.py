"""The rules of csrc/engine/episodes.cpp, for observations that are already on the GPU.

It is plain torch code on fixed buffers, captured in one graph with the step. The host sees no
values, so a row that the C++ code would refuse is skipped, and noted for a later call to raise.
"""

import math

import numpy as np
import torch
from torch import Tensor

from fastdt.checkpoint import Checkpoint
from fastdt.compiler.ops import Conv
from fastdt.engines import EngineOptions
from fastdt.engines.cuda.gpu import Gpu
from fastdt.engines.cuda.network import PolicyNetwork
from fastdt.models.choices import Choices
from fastdt.spec.spaces import with_columns

_LARGEST_INPUT = 1e12
_PROBLEMS = (
    "first was not a mask of true and false",
    "executed was not finite, too large, or not one of the actions",
    "the reward was not finite, or too large",
    "the observation was not finite, too large, or not one of its choices",
    "action_mask left no choice",
    "the model's output overflowed",
)


def _unusable(values: Tensor) -> Tensor:
    return ~(values.abs() <= _LARGEST_INPUT)


class DeviceEpisodes:
    """Callers fill the public buffers, each with a row for every environment, and call `act`."""

    def __init__(
        self, checkpoint: Checkpoint, options: EngineOptions, gpu: Gpu, network: PolicyNetwork
    ) -> None:
        self._gpu, self._network = gpu, network
        self._model = model = checkpoint.model
        program = network.program
        self._acting = acting = checkpoint.acting
        self._discrete = model.head == "categorical"
        n, device = options.num_envs, gpu.device
        self._space = acting.action_space_for(model)
        self._choices, action_shape = Choices.of(self._space), self._space.shape
        spaces = acting.observation_spaces(model)

        def zeros(*shape: int, dtype: torch.dtype = torch.float64) -> Tensor:
            return torch.zeros((n, *shape), dtype=dtype, device=device)

        def constant(values: tuple[float, ...]) -> Tensor:
            return torch.tensor(values, dtype=torch.float64, device=device)

        with self._gpu.working():
            # Pixels are exact in float32, and a batch of images is large.
            has_images = any(isinstance(op, Conv) for op in program.encode.ops)
            state_dtype = torch.float32 if has_images else torch.float64
            self.observations = zeros(*acting.observation_shape(model), dtype=state_dtype)
            self.rewards, self.first, self.executed = zeros(), zeros(), zeros(*action_shape)
            self.stepping, self.was_executed = zeros(dtype=torch.bool), zeros(dtype=torch.bool)
            self.has_reward = zeros(dtype=torch.bool)
            self.actions = zeros(
                *action_shape, dtype=torch.int64 if self._discrete else torch.float32
            )
            self.timesteps, self.targets = zeros(dtype=torch.int64), zeros()

            self.returns_to_go = zeros()
            self._last_actions = zeros(model.n_actions, dtype=torch.float32)  # in model units
            self._reward_outputs = zeros(model.n_reward_outputs, dtype=torch.float32)
            self._noise = zeros(model.n_actions, dtype=torch.float32)
            self._problems = zeros(dtype=torch.int64)  # 1 + an index into _PROBLEMS, until raised
            self._any_problem = self._gpu.pinned((1,), torch.bool)
            self._advanced = torch.full((2, n), -1, dtype=torch.int64, device=device)
            self._env_ids = torch.arange(n, device=device)
            self.action_mask = ~zeros(model.n_actions if self._discrete else 0, dtype=torch.bool)
            self._discrete_parts = [x for x in with_columns(spaces) if x[0].all_choices]
            self._mean = constant(acting.state_mean).to(state_dtype)
            self._gain = (1 / constant(acting.state_std)).to(state_dtype)
            self._state_low = constant(acting.state_low or (-math.inf,)).to(state_dtype)
            self._state_high = constant(acting.state_high or (math.inf,)).to(state_dtype)
            self._offset = constant(acting.action_offset)
            self._scale = constant(acting.action_scale)
            self._low = constant(acting.action_low or (-math.inf,))
            self._high = constant(acting.action_high or (math.inf,))

            # Only the GPU knows where `first` is set, and a padded step 0 needs a rebuild too.
            ahead = options.background and program.padding is None
            self._rebuilds_first = self._network.rebuilds and not ahead
            self._step_graph, self._rebuild_graph = self._gpu.capture(self._step), None
            if self._network.rebuilds and ahead:
                self._rebuild_graph = self._gpu.capture(
                    lambda: self._network.rebuild(self._advanced)
                )
        self._problem_flag = self._any_problem.numpy()
        self._generator = torch.Generator(device)

    def reseed(self, seed: int) -> None:
        self._generator.manual_seed(seed)

    def restart(self, seed: int) -> None:
        """Forgets the actions and problems of earlier episodes."""
        self.reseed(seed)
        with self._gpu.working():
            self._problems.zero_()
            neutral = self._offset.clamp(self._low, self._high).expand(self._model.n_actions)
            if self._discrete:
                neutral = self._choices.best(neutral)
            self.actions.copy_(neutral.view(self._space.shape))
        self._problem_flag[0] = False

    def act(self) -> None:
        """The result is in `actions`, once the caller's stream gets there."""
        if self._acting.sample:
            draw = self._noise.exponential_ if self._discrete else self._noise.normal_
            draw(generator=self._generator)
        self._gpu.run_in_callers_order(self._step_graph, afterwards=self._rebuild_graph)

    def raise_problems(self) -> None:
        """Raises once for the rows that finished steps have skipped. Only then does it wait."""
        if not self._problem_flag[0]:
            return
        with self._gpu.working():
            problems = self._problems.cpu().numpy().copy()
            self._problems.zero_()
        self._problem_flag[0] = False
        first, *others = np.flatnonzero(problems)
        also = f", as were {len(others)} more environments" if others else ""
        raise ValueError(
            f"environment {first}: in an earlier call, {_PROBLEMS[problems[first] - 1]}. It was "
            f"not stepped and was given its previous action again{also}"
        )

    def _step(self) -> None:
        timesteps = self.timesteps.masked_fill(self.first == 1, 0)
        last_actions, bad_action = self._stage_actions()
        left, return_tokens, bad_reward = self._stage_returns(timesteps, last_actions)
        states = self._stage_states()
        bad_first = (self.first != 0) & (self.first != 1)
        bad_state = _unusable(states).any(1)
        for space, columns in self._discrete_parts:
            given = self.observations.view(len(states), -1)[:, columns]
            bad_state = bad_state | (Choices.of(space).one_hot(given).sum(1) < space.size)
        bad_mask = torch.zeros_like(bad_first)
        for part in self.action_mask.split(list(self._choices.counts), 1) if self._discrete else ():
            bad_mask = bad_mask | ~part.any(1)
        bad_inputs = [bad_first, bad_action, bad_reward, bad_state, bad_mask]
        accepted = self.stepping & ~torch.stack(bad_inputs).any(0)

        env_ids = self._env_ids.masked_fill(~accepted, -1)
        if self._rebuilds_first:
            self._network.rebuild(torch.stack([env_ids, timesteps - 1]))
        last_actions = last_actions * (timesteps > 0)[:, None]
        inputs = torch.cat([last_actions, return_tokens[:, None], states], 1)
        n_outputs = self._model.n_outputs
        outputs = inputs.new_empty(len(inputs), n_outputs + self._model.n_reward_outputs)
        self._network.step(torch.stack([env_ids, timesteps]), inputs, outputs)
        overflowed = _unusable(outputs).any(1)
        advanced = accepted & ~overflowed

        actions, fed_back = self._choose(outputs[:, :n_outputs])
        if self._model.reward_head:
            kept = outputs[:, n_outputs:].where(advanced[:, None], self._reward_outputs)
            self._reward_outputs.copy_(kept)
        kept_actions = self.actions.view(len(actions), -1)
        kept_actions.copy_(actions.where(advanced[:, None], kept_actions))
        self._last_actions.copy_(fed_back.where(advanced[:, None], self._last_actions))
        self.returns_to_go.copy_(left.where(advanced, self.returns_to_go))
        self.timesteps.copy_(timesteps.where(accepted, self.timesteps) + advanced)
        self._advanced.copy_(torch.stack([env_ids.masked_fill(overflowed, -1), timesteps]))

        problems = torch.stack([*bad_inputs, overflowed]).int().argmax(0) + 1  # the first of them
        self._problems.copy_(problems.where(self.stepping & ~advanced, self._problems))
        self._any_problem.copy_(self._problems.any()[None], non_blocking=True)

    def _stage_actions(self) -> tuple[Tensor, Tensor]:
        given = self.executed.view(len(self.executed), -1)
        if self._discrete:
            executed = self._choices.one_hot(given).float()
            bad = executed.sum(1) < self._space.size
        else:
            executed = ((given - self._offset) / self._scale).float()
            bad = _unusable(executed).any(1)
        actions = executed.where(self.was_executed[:, None], self._last_actions)
        return actions, bad & self.was_executed

    def _stage_states(self) -> Tensor:
        given = self.observations.view(len(self.observations), -1)
        if self._acting.state_low or self._acting.state_high:
            given = given.clamp(self._state_low, self._state_high).where(given.isfinite(), given)
        return ((given - self._mean) * self._gain).float()

    def _stage_returns(self, timesteps: Tensor, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        acting, rewards = self._acting, self.rewards
        if self._model.reward_head:
            slopes, intercepts = self._reward_outputs[:, :-1], self._reward_outputs[:, -1]
            predicted = (slopes * actions).sum(1, dtype=torch.float64) + intercepts
            given = self.has_reward | (timesteps == 0)
            rewards = rewards.where(given, acting.reward_scale * predicted)
        left = self.returns_to_go if acting.delayed_rewards else self.returns_to_go - rewards
        left = left.where(timesteps > 0, self.targets)
        bad = _unusable(rewards / acting.return_scale) | _unusable(left / acting.return_scale)
        low = -math.inf if acting.return_low is None else acting.return_low
        high = math.inf if acting.return_high is None else acting.return_high
        # CUDA divides by a Python number through its reciprocal, and 49 * (1 / 49) truncates to 0.
        tokens = left.clamp(low, high) / torch.full_like(left, acting.return_scale)
        return left, (tokens.trunc() if acting.whole_returns else tokens).float(), bad

    def _choose(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """The actions in the environment's units, and as the next step is to see them."""
        acting, n_actions = self._acting, self._model.n_actions
        if self._discrete:  # minus the log of exponential noise is Gumbel noise
            scores = outputs - self._noise.log() if acting.sample else outputs
            best = self._choices.best(scores.where(self.action_mask, -math.inf))
            return best, self._choices.one_hot(best).float()
        values = outputs[:, :n_actions]
        if acting.sample:
            values = values + (-5 + 3.5 * (outputs[:, n_actions:].tanh() + 1)).exp() * self._noise
        if self._model.head != "linear":
            values = values.tanh()
        actions = (self._offset + self._scale * values).clamp(self._low, self._high)
        fed_back = (actions - self._offset) / self._scale if acting.feed_back_clipped else values
        return actions.float(), fed_back.float()
