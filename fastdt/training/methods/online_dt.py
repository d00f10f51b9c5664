"""Online Decision Transformer (Zheng et al., 2022): `fastdt.finetune`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated as Setting
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastdt.checkpoint import Checkpoint
from fastdt.data import TrajectoryBuffer
from fastdt.data.arrays import Array
from fastdt.envs import Envs
from fastdt.policy import Policy
from fastdt.spec import ModelSpec
from fastdt.training.methods.decision_transformer import Imitation
from fastdt.training.parts import channels, environment, goals, matching, offline, specs
from fastdt.training.parts.config import (
    POSITIVE,
    DatasetConfig,
    GoalConfig,
    ImitationConfig,
    ReplayConfig,
    RunConfig,
)
from fastdt.training.parts.losses import entropy
from fastdt.training.parts.reward_head import with_reward_head
from fastdt.training.run.learner import Learner, Setup, add_prefix, split_prefix
from fastdt.training.run.rounds import OnlineLearner, Rounds, open_envs

_TEMPERATURE = "temperature."
_DISCRETE_ENTROPY = 0.2  # of a uniform choice's


@dataclass(frozen=True)
class FinetuneConfig(ReplayConfig, ImitationConfig, GoalConfig, DatasetConfig):
    target_return: Setting[float | None, "By default, the checkpoint's or the best so far."] = None
    exploration_return: Setting[
        float | None, "By default, one standard deviation of the buffer's above the target."
    ] = None
    target_entropy: Setting[
        float | None, "The least; by default -1 a dimension, or a fifth of a uniform choice's."
    ] = None
    temperature: Setting[float, "The entropy's weight at first.", POSITIVE] = 0.1
    temperature_rate: Setting[float, "The learning rate of its logarithm.", POSITIVE] = 1e-3
    eval_episodes: Setting[int, "They decide which policy is kept as the best.", POSITIVE] = 10
    learning_rate: float = 3e-4
    weight_decay: float = 0.01

    evaluates_start = True


def prepare(setup: Setup[FinetuneConfig], dataset: offline.Dataset, start: Checkpoint) -> Learner:
    if not start.spec(ModelSpec).return_token:
        raise ValueError("the checkpoint has no return token, so it cannot be asked for more")
    config = setup.config = environment.with_policy_options(setup.config, start)
    with open_envs(config, 1, np.random.default_rng(0)) as envs:
        environment.check_fits(start, envs, f"the checkpoint does not fit {config.env_name}")
        data = offline.read(dataset, config, environment.time_limit(config))
        offline.require_rewards(data, "fine-tuning", "collect episodes (fastdt collect)")
        start = setup.resumed(data) or start
        if config.target_return is None:
            config = replace(config, target_return=start.acting.target_return)
        matching.check_names_agree(data, start)
        start = specs.adapt(start, data, config)
        matching.check_data_fits(data, start)
        specs.check_actions_fit(data, start, envs, config)
        data = data.best(
            config.best_fraction, max_episodes=config.buffer_episodes, capacity=config.buffer_steps
        )
        if config.hindsight:
            data.relabel_returns(delayed_rewards=False)
            goals.check_rule_fits(data, config)
            start = goals.with_relabelled_target(start, data, config)
        data.relabel_returns(delayed_rewards=start.acting.delayed_rewards)
        return Rounds(OnlineDT(start, envs, data, setup), setup)


class OnlineDT(Imitation[FinetuneConfig], OnlineLearner):
    """Imitates its own episodes under the returns that they really earned, and keeps exploring."""

    _metric_names = ("loss", "negative_log_likelihood", "entropy")

    def __init__(
        self, start: Checkpoint, envs: Envs, data: TrajectoryBuffer, setup: Setup[FinetuneConfig]
    ) -> None:
        config = setup.config
        trained = with_distribution(start, data, envs, config)
        if not (setup.saved and setup.saved.position.step):
            trained = channels.with_varying_channels(trained, data, config)
            trained = with_reward_head(trained, data, config)
        super().__init__(trained, data, config, setup.device, setup.processes)
        # Until the first update, the checkpoint is the given one, with its own head.
        self._given: Checkpoint | None = start
        self._target_entropy = _target_entropy(start, config.target_entropy)
        self._log_temperature = torch.tensor(math.log(config.temperature), requires_grad=True)
        self._temperature_optimizer = torch.optim.Adam(
            [self._log_temperature], config.temperature_rate
        )

    def update(self, step: int) -> dict[str, float]:
        self._given = None
        metrics, temperature = super().update(step), self._temperature()
        # The temperature minimises temperature * (entropy - target), so low entropy raises it.
        gradient = temperature * (metrics["entropy"] - self._target_entropy)
        self._log_temperature.grad = torch.tensor(gradient)
        self._temperature_optimizer.step()
        return metrics | {"temperature": temperature}

    def checkpoint(self) -> Checkpoint:
        if self._given:
            return self._given
        self._raise_target()
        return super().checkpoint()

    def behavior(self) -> Checkpoint:
        self._raise_target()
        return replace(super().checkpoint(), acting=replace(self._acting, sample=True))

    def explore(self, policy: Policy, rng: np.random.Generator) -> Policy:
        raised = self._config.exploration_return
        if raised is None and not self._hindsight:
            raised = self._best_return() + self.data.episodes.returns.std()
        policy.reset(raised)
        return policy

    def tensors(self) -> dict[str, Tensor]:
        state = self._temperature_optimizer.state[self._log_temperature] | {
            "log": self._log_temperature.detach()
        }
        return super().tensors() | add_prefix(state, _TEMPERATURE)

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        state, others = split_prefix(tensors, _TEMPERATURE)
        self._log_temperature.data.copy_(state.pop("log"))
        self._temperature_optimizer.state[self._log_temperature] = state
        super().restore(others)

    def _action_losses(self, outputs: Tensor, actions: Tensor, seed: int) -> list[Tensor]:
        (neg_log_probs,) = super()._action_losses(outputs, actions, seed)
        entropies = entropy(self._model.spec.head, outputs, self._to_model_units.choices, seed)
        return [neg_log_probs - self._temperature() * entropies, neg_log_probs, entropies]

    def _temperature(self) -> float:
        return math.exp(self._log_temperature.item())

    def _raise_target(self) -> None:
        """Asks for the best return so far, since the policy earns no more than it is asked for.

        With goals, the best return shows only that some goal lay near, so no target is raised.
        """
        if self._config.target_return is None and not self._hindsight:
            self._acting = replace(self._acting, target_return=self._best_return())

    def _best_return(self) -> float:
        assert self._acting.target_return is not None
        return max(self.data.episodes.returns.max(), self._acting.target_return)


def _target_entropy(policy: Checkpoint, given: float | None) -> float:
    model = policy.model
    discrete = policy.acting.action_space_for(model).all_choices
    uniform = sum(map(math.log, discrete)) if discrete else model.n_actions * math.log(2)
    if given is None:
        return _DISCRETE_ENTROPY * uniform if discrete else -model.n_actions
    if given >= uniform:  # The temperature would grow without end.
        raise ValueError(
            f"target_entropy must be below that of uniform actions, {uniform:.3g}, not {given}"
        )
    return given


def with_distribution(
    start: Checkpoint, data: TrajectoryBuffer, envs: Envs, config: RunConfig
) -> Checkpoint:
    """A deterministic head becomes the mean of a squashed Gaussian, with a deviation of 0.22."""
    if start.model.head in ("gaussian", "categorical"):
        return start
    if start.model.head == "linear":
        units = specs.action_units(data, envs, config, start.acting.action_names)
        start = _in_units(start, units["action_offset"], units["action_scale"])
    weights = dict(start.weights)
    for name in ("head.weight", "head.bias"):
        weights[name] = np.concatenate([weights[name], np.zeros_like(weights[name])])
    return Checkpoint(replace(start.model, head="gaussian"), start.acting, weights)


def _in_units(start: Checkpoint, middle: Array, half: Array) -> Checkpoint:
    """The same linear policy, with the actions' bounds at ±1, where tanh will put them."""
    acting = start.acting
    weights: dict[str, Any] = dict(start.weights)
    gain, shift = acting.action_scale / half, (acting.action_offset - middle) / half
    weights["head.weight"] = weights["head.weight"] * gain[:, None]
    weights["head.bias"] = weights["head.bias"] * gain + shift
    weights["embed_action.weight"] = embed = weights["embed_action.weight"] / gain
    weights["embed_action.bias"] = weights["embed_action.bias"] - embed @ shift
    for name in ("reward_head.weight", "reward_head.bias") if start.model.reward_head else ():
        slopes = weights[name][:-1].T / gain
        weights[name] = np.concatenate([slopes.T, [weights[name][-1] - slopes @ shift]])
    return Checkpoint(
        start.model,
        replace(acting, action_offset=tuple(middle), action_scale=tuple(half)),
        {name: weight.astype(np.float32) for name, weight in weights.items()},
    )
