"""The Trajectory Transformer's update: predict every token of the data from those before it."""

from dataclasses import fields, replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fastdt.bins import Bins
from fastdt.checkpoint import Checkpoint
from fastdt.data import TrajectoryBuffer, Windows
from fastdt.data.arrays import Array
from fastdt.models.trajectory_transformer import TrajectoryTransformer
from fastdt.planning.search import goal_dimensions
from fastdt.spec import ActingSpec, ModelSpec, SearchSpec, TrajectorySpec, TransformerSpec
from fastdt.training import channels
from fastdt.training.goals import ACHIEVED, DESIRED, hindsight_of
from fastdt.training.imitation import Imitation
from fastdt.training.parts.dropout import seed_dropout
from fastdt.training.processes import Processes
from fastdt.training.specs import check_can_train
from fastdt.training.trajectory_config import PAPER_MODEL, TrajectoryConfig

_MOST_FITTED_STEPS = 2**20
_DRAWS_A_STEP = 16  # so that a small dataset's rarest value is still seen


def initialized(
    decision: ModelSpec, acting: ActingSpec, data: TrajectoryBuffer, config: TrajectoryConfig
) -> Checkpoint:
    """New weights and bins, from the specs that a Decision Transformer would get."""
    discrete = decision.head == "categorical"
    sizes = {
        name: default if (given := getattr(config, name)) is None else given
        for name, default in PAPER_MODEL.items()
    }
    shared = {x.name: getattr(decision, x.name) for x in fields(TransformerSpec)}
    shared["head"] = "categorical" if discrete else "linear"
    model = TrajectorySpec(**shared | sizes)
    acting = ActingSpec(
        observation_keys=acting.observation_keys,
        action_low=acting.action_low,
        action_high=acting.action_high,
        dataset_best_return=acting.dataset_best_return,
        env_id=acting.env_id,
        env_options=acting.env_options,
        search=replace(
            SearchSpec(discard=0) if discrete else SearchSpec(), **config.search_settings
        ),
    )
    check_can_train(model)
    bins = _fit_bins(_as_learned(data, model, acting, config), model, acting, config)
    torch.default_generator.manual_seed(config.seed)
    return Checkpoint(
        model, acting, TrajectoryTransformer(model).unchecked_weights() | bins.weights()
    )


def adapt(start: Checkpoint, config: TrajectoryConfig) -> Checkpoint:
    """A trained checkpoint under this config's search. It keeps its bins."""
    search = cast(SearchSpec, start.acting.search)
    for name, stored in (("bins", start.spec(TrajectorySpec).bins), ("discount", search.discount)):
        if (given := getattr(config, name)) not in (None, stored):
            raise ValueError(f"{name} is {stored} in the starting checkpoint, not {given}")
    search = replace(search, **config.search_settings)
    return replace(start, acting=replace(start.acting, search=search))


class TokenPrediction(Imitation):
    _MODEL = TrajectoryTransformer

    def __init__(
        self,
        start: Checkpoint,
        data: TrajectoryBuffer,
        config: TrajectoryConfig,
        device: torch.device,
        processes: Processes,
    ) -> None:
        spec = start.spec(TrajectorySpec)
        data = _as_learned(data, spec, start.acting, config)
        super().__init__(start, data, config, device, processes)
        self._bins = Bins.of(start.weights)
        self._loss_weights = torch.ones(spec.tokens_per_step, device=device)
        self._loss_weights[spec.state_size : -2] = config.action_weight
        self._loss_weights[list(goal_dimensions(start))] = 0

    def _summed_loss(self, size: int, seed: int, model: nn.Module) -> Tensor:
        # Every step is labelled: one near a window's start is like one early in an episode.
        windows = self.data.sample(
            size,
            self._n_steps + 1,
            weighting=self._config.weighting,
            padding="right",
            hindsight=self._hindsight,
            normalize=False,
            seed=seed,
        )
        tokens, mask = (
            torch.from_numpy(x).to(self._device)
            for x in (self._bins.encode(_steps(windows, self._acting), slice(None)), windows.mask)
        )
        seed_dropout(seed, self._device)
        with torch.autocast(self._device.type, torch.bfloat16, self._mixed):
            logits = model(tokens[:, :-1]).float().flatten(1, 2)
        # The last label begins the step after the window. A search needs it before it crops.
        labels, weights = (
            x.flatten(1)[:, 1 : 1 + logits.shape[1]].flatten()
            for x in (tokens, mask[..., None] * self._loss_weights)
        )
        losses = functional.cross_entropy(logits.flatten(0, 1), labels, reduction="none")
        loss = losses @ weights
        return torch.stack([loss, loss, weights.sum()])


def _steps(windows: Windows, acting: ActingSpec) -> Array:
    """[B, T, tokens a step]. The last step's value is not known, and means nothing."""
    actions = windows.actions
    if actions.ndim == 2:
        actions = actions[..., None]
    elif acting.action_low and acting.action_high:  # datasets may hold them as they were before
        actions = actions.clip(acting.action_low, acting.action_high)
    outcomes = np.stack([windows.rewards, np.roll(windows.returns_to_go, -1, 1)], -1)
    return np.concatenate([windows.observations, actions, outcomes], -1, dtype=np.float32)


def _fit_bins(
    data: TrajectoryBuffer, model: TrajectorySpec, acting: ActingSpec, config: TrajectoryConfig
) -> Bins:
    windows = data.sample(
        min(_DRAWS_A_STEP * data.n_steps, _MOST_FITTED_STEPS),
        2,
        padding="right",
        hindsight=hindsight_of(config),
        normalize=False,
        seed=0,
    )
    steps = _steps(windows, acting)[:, 0]
    states = steps[:, : model.state_size]  # so that neither rounding nor an outlier takes bins
    states.clip(*channels.state_bounds(channels.survey_states(data, config), data.layout), states)
    if config.hindsight:  # one is relabelled as the other, so a token should mean the same in both
        achieved, desired = (data.layout.columns[key] for key in (ACHIEVED, DESIRED))
        steps[::2, achieved] = steps[::2, desired]
        steps[:, desired] = steps[:, achieved]
    return Bins.fit(steps, model.bins, config.spacing)


def _as_learned(
    data: TrajectoryBuffer, model: TrajectorySpec, acting: ActingSpec, config: TrajectoryConfig
) -> TrajectoryBuffer:
    """A copy with discounted returns, in which a terminated episode stays put and earns nothing.

    A plan runs on past a termination, and would otherwise earn what the model never saw.
    """
    n_still, layout = model.context - 1, data.layout
    copy = TrajectoryBuffer(
        data.n_steps + n_still * int(data.episodes.terminated.sum()),
        discount=cast(SearchSpec, acting.search).discount,
        discrete=layout.discrete,
        observation_keys=[key.name for key in layout.observation_keys],
    )
    for index in range(data.n_episodes):
        observations, actions, rewards, terminated = data.episode(index)
        if terminated:
            if config.termination_reward is not None:
                rewards[-1] = config.termination_reward
            observations, actions = _held(observations, n_still), _held(actions, n_still)
            rewards = np.pad(rewards, (0, n_still))
        copy.add_episode(observations, actions, rewards, terminated)
    return copy


def _held(rows: Any, count: int) -> Any:
    """With the last row repeated."""
    if isinstance(rows, dict):
        return {key: _held(part, count) for key, part in rows.items()}
    return np.concatenate([rows, rows[-1:].repeat(count, 0)])
