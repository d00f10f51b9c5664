"""Online Decision Transformer (Zheng et al., 2022): `fastdt.finetune`."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastdt.checkpoint import Checkpoint
from fastdt.data import TrajectoryBuffer
from fastdt.data.arrays import Array
from fastdt.data.loading import Source
from fastdt.envs import Envs
from fastdt.envs.evaluation import check_fits, environment_for
from fastdt.policy import Policy
from fastdt.spec import PolicySpec
from fastdt.training import channels, goals, loop, offline, specs
from fastdt.training.imitation import Imitation
from fastdt.training.launch import FilePath, Setup, launch
from fastdt.training.losses import entropy
from fastdt.training.online_configs import FinetuneConfig
from fastdt.training.reward_head import with_reward_head
from fastdt.training.rounds import Rounds, open_envs
from fastdt.training.settings import gather_settings, with_preset

_TEMPERATURE = "temperature."
_DISCRETE_ENTROPY = 0.2  # of a uniform choice's


def finetune(
    checkpoint: FilePath | Policy | Checkpoint,
    dataset: Source | TrajectoryBuffer,
    out: FilePath,
    *,
    config: FilePath | None = None,
    resume: bool = False,
    overwrite: bool = False,
    **settings: Any,
) -> loop.Result:
    """Improves a policy in the environment `env`, starting from the dataset's best episodes.

    The arguments are those of `train`, and docs/methods.md has the further settings.
    """

    def prepare(setup: Setup[FinetuneConfig]) -> tuple[loop.Learner, str]:
        config, start = setup.config, offline.as_checkpoint(checkpoint)
        config = replace(
            config, env_options=environment_for(start, config.env, config.env_options)[1]
        )
        if start.plans:
            raise ValueError("this fine-tunes Decision Transformers, not a Trajectory Transformer")
        if not start.model.return_token:
            raise ValueError("the checkpoint has no return token, so it cannot be asked for more")
        with open_envs(config, 1, np.random.default_rng(0)) as envs:
            try:
                check_fits(start, envs)
            except ValueError as error:
                raise ValueError(f"the checkpoint does not fit {config.env}: {error}") from None
            data = offline.read(dataset, config)
            resumed, fingerprint = setup.resumed_on(data)
            start = resumed or start
            target = (
                start.acting.target_return if config.target_return is None else config.target_return
            )
            config = replace(config, target_return=target)
            start = specs.adapt(start, data, config)
            specs.check_data_fits(data, start.model, start.acting)
            specs.check_actions_fit(data, start, envs)
            data = data.best(
                config.best_fraction,
                max_episodes=config.buffer_episodes,
                capacity=config.buffer_steps,
            )
            if config.hindsight:
                data.relabel_returns(delayed_rewards=False)
                goals.check_rule_fits(data, config)
                start = goals.with_relabelled_target(start, data, config)
            data.relabel_returns(delayed_rewards=start.acting.delayed_rewards)
            student = OnlineDT(start, envs, data, setup)
        return Rounds(student, config, setup.processes), fingerprint

    given = with_preset(FinetuneConfig, gather_settings(config, settings), has_model=True)
    return launch(lambda _: (FinetuneConfig, given), prepare, out, config, resume, overwrite)


class OnlineDT(Imitation):
    """Imitates its own episodes under the returns that they really earned, and keeps exploring."""

    _MEASURES = ("loss", "negative_log_likelihood", "entropy")

    def __init__(
        self, start: Checkpoint, envs: Envs, data: TrajectoryBuffer, setup: Setup[FinetuneConfig]
    ) -> None:
        config = self._settings = setup.config
        trained = with_distribution(start, data, envs)
        if not (setup.saved and setup.saved.position.step):
            trained = channels.with_varying_channels(trained, data, config)
            trained = with_reward_head(trained, data, config)
        super().__init__(trained, data, config, setup.device, setup.processes)
        self._untouched: Checkpoint | None = start  # so that it is evaluated, and kept, as given
        self._least_entropy = _least_entropy(start.model, config.target_entropy)
        self._log_temperature = torch.tensor(math.log(config.temperature), requires_grad=True)
        self._dual = torch.optim.Adam([self._log_temperature], config.temperature_rate)

    def update(self, step: int) -> dict[str, float]:
        self._untouched = None
        metrics, temperature = super().update(step), self._temperature()
        # Of temperature * (entropy - least), so that it grows only while the entropy is too low.
        gradient = temperature * (metrics["entropy"] - self._least_entropy)
        self._log_temperature.grad = torch.tensor(gradient)
        self._dual.step()
        return metrics | {"temperature": temperature}

    def checkpoint(self) -> Checkpoint:
        if self._untouched:
            return self._untouched
        self._raise_target()
        return super().checkpoint()

    def behavior(self) -> Checkpoint:
        self._raise_target()
        return replace(super().checkpoint(), acting=replace(self._acting, sample=True))

    def explore(self, policy: Policy, rng: np.random.Generator) -> Policy:
        raised = self._settings.exploration_return
        if raised is None and not self._hindsight:
            raised = self._best_asked() + self.data.episodes.returns.std()
        policy.reset(raised)
        return policy

    def tensors(self) -> dict[str, Tensor]:
        state = self._dual.state[self._log_temperature] | {"log": self._log_temperature.detach()}
        return super().tensors() | {_TEMPERATURE + key: value for key, value in state.items()}

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        state = {
            name.removeprefix(_TEMPERATURE): value
            for name, value in tensors.items()
            if name.startswith(_TEMPERATURE)
        }
        self._log_temperature.data.copy_(state.pop("log"))
        self._dual.state[self._log_temperature] = state
        super().restore({k: x for k, x in tensors.items() if not k.startswith(_TEMPERATURE)})

    def _measure(self, outputs: Tensor, actions: Tensor, seed: int) -> list[Tensor]:
        (surprise,) = super()._measure(outputs, actions, seed)
        spread = entropy(self._model.spec.head, outputs, seed)
        return [surprise - self._temperature() * spread, surprise, spread]

    def _temperature(self) -> float:
        return math.exp(self._log_temperature.item())

    def _raise_target(self) -> None:
        """Asked for no more than the offline data's best, the policy would deliver no more.

        With goals, the best return shows only that some goal lay near, so no target is raised.
        """
        if self._settings.target_return is None and not self._hindsight:
            self._acting = replace(self._acting, target_return=self._best_asked())

    def _best_asked(self) -> float:
        assert self._acting.target_return is not None
        return max(self.data.episodes.returns.max(), self._acting.target_return)


def _least_entropy(model: PolicySpec, given: float | None) -> float:
    discrete = model.head == "categorical"
    uniform = math.log(model.n_actions) if discrete else model.n_actions * math.log(2)
    if given is None:
        return _DISCRETE_ENTROPY * uniform if discrete else -model.n_actions
    if given >= uniform:  # the temperature would grow without end
        raise ValueError(
            f"target_entropy must be below that of uniform actions, {uniform:.3g}, not {given}"
        )
    return given


def with_distribution(start: Checkpoint, data: TrajectoryBuffer, envs: Envs) -> Checkpoint:
    """A deterministic head becomes the mean of a squashed Gaussian, with a deviation of 0.22."""
    if start.model.head in ("gaussian", "categorical"):
        return start
    if start.model.head == "linear":
        units = specs.action_units(data, envs)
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
