"""The Trajectory Transformer (Janner et al., 2021): predict each token from those before it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated as Setting
from typing import Any, Literal, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fastdt.bins import Bins, Spacing
from fastdt.checkpoint import Checkpoint
from fastdt.data import TrajectoryBuffer, Windows
from fastdt.data.arrays import Array
from fastdt.models.trajectory_transformer import TrajectoryTransformer
from fastdt.planning.search import goal_dimensions
from fastdt.spec import (
    ActingSpec,
    ModelSpec,
    Objective,
    SearchSpec,
    Space,
    TrajectorySpec,
    TransformerSpec,
)
from fastdt.spec.spaces import ACHIEVED, DESIRED, describe, sensors
from fastdt.training.parts import channels, offline
from fastdt.training.parts.config import (
    POSITIVE,
    GoalConfig,
    SizeConfig,
    SupervisedConfig,
    ValidationConfig,
    field_names,
    hindsight_of,
)
from fastdt.training.parts.held_out import Split
from fastdt.training.parts.specs import check_can_train
from fastdt.training.parts.supervised import SupervisedLearner
from fastdt.training.run.learner import Learner, Setup
from fastdt.training.run.processes import Processes

_MOST_FITTED_STEPS = 2**20
_DRAWS_A_STEP = 16  # so that a small dataset's rarest value is still seen

# The model of Janner et al. (2021), for the settings that are not given.
PAPER_MODEL: dict[str, Any] = {
    "bins": 100,
    "n_layers": 4,
    "n_heads": 4,
    "context": 10,
    "activation": "gelu",
}


@dataclass(frozen=True)
class TrajectoryConfig(SupervisedConfig, SizeConfig, GoalConfig, ValidationConfig):
    """With `init`, the defaults of the model, its bins and its search are the checkpoint's."""

    model: Literal["trajectory"] = "trajectory"
    bins: Setting[int | None, "Tokens for each dimension; 100 by default.", POSITIVE] = None
    spacing: Setting[Spacing, "Bins of equal counts (quantile), equal widths, or mixed."] = "mixed"
    discount: Setting[float | None, "The value tokens' discount; 0.99 by default."] = None
    termination_reward: Setting[float | None, "Replaces a terminated episode's last reward."] = None
    action_weight: Setting[float, "Weighs action tokens in the loss; others have 1.", POSITIVE] = 5

    objective: Setting[Objective | None, "What plans are ranked by; reward by default."] = None
    beam_width: Setting[int | None, "Plans kept at each depth; 32 by default."] = None
    horizon: Setting[int | None, "Steps in a plan; 5 by default."] = None
    history: Setting[int | None, "Earlier steps that a plan starts from; 5 by default."] = None
    samples: Setting[int | None, "Actions drawn for each beam and step; 2 by default."] = None
    discard: Setting[
        float | None, "The mass of unlikely actions not drawn; 0.6 by default, or 0 if discrete."
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.search(SearchSpec())  # It checks the search's settings.

    def search(self, defaults: SearchSpec) -> SearchSpec:
        given, names = self.given(), field_names(SearchSpec)
        return replace(defaults, **{name: given[name] for name in names if name in given})


def prepare(
    setup: Setup[TrajectoryConfig], dataset: offline.Dataset, init: Checkpoint | None
) -> Learner:
    config = setup.config
    init = init and _with_search(init, config)
    search = cast(SearchSpec, init.acting.search) if init else config.search(SearchSpec())
    by_likelihood = "rank plans by likelihood (--objective likelihood)"
    by_likelihood *= search.objective == "reward"
    new_policy = partial(_new_policy, config=config)
    start, data, split = offline.begin(setup, dataset, init, new_policy, by_likelihood)
    return TokenPrediction(start, data, config, setup.device, setup.processes, split)


def _new_policy(
    decision: ModelSpec, acting: ActingSpec, data: TrajectoryBuffer, config: TrajectoryConfig
) -> Checkpoint:
    """New weights and bins, from the specs that a Decision Transformer would get."""
    discrete, observed = decision.head == "categorical", acting.observation_spaces(decision)
    _check_spaces(observed, acting.action_space_for(decision))
    sizes = {name: config.given().get(name, default) for name, default in PAPER_MODEL.items()}
    # A choice's number means nothing, so no two may share a bin.
    most_choices = max((count for space in observed for count in space.choices), default=0)
    if config.bins is None:
        sizes["bins"] = max(sizes["bins"], most_choices)
    elif config.bins < most_choices:
        raise ValueError(f"bins must be at least {most_choices}, one for each observed choice")
    shared = {name: getattr(decision, name) for name in field_names(TransformerSpec)}
    shared["head"] = "categorical" if discrete else "linear"
    model = TrajectorySpec(**shared | sizes)
    acting = ActingSpec(
        observation_keys=acting.observation_keys,
        action_space=acting.action_space,
        observation_names=acting.observation_names,
        action_names=acting.action_names,
        action_low=acting.action_low,
        action_high=acting.action_high,
        dataset_best_return=acting.dataset_best_return,
        env_id=acting.env_id,
        env_options=acting.env_options,
        search=config.search(SearchSpec(discard=0) if discrete else SearchSpec()),
    )
    acting.check_fits(model)  # before the warnings use its names
    check_can_train(model)
    bins = _fit_bins(_with_absorbing_states(data, model, acting, config), model, acting, config)
    torch.default_generator.manual_seed(config.seed)
    return Checkpoint(
        model, acting, TrajectoryTransformer(model).unchecked_weights() | bins.weights()
    )


def _check_spaces(observed: Sequence[Space], action: Space) -> None:
    if len(sensors(observed)) < len(observed):
        raise ValueError(
            "a Trajectory Transformer has a token for each value, so it needs numbers and choices, "
            f"not images. The observations are {describe(observed)}"
        )
    if len(action.all_choices) > 1:
        raise ValueError(
            f"a Trajectory Transformer's actions must be continuous or one choice, not {action}"
        )


def _with_search(start: Checkpoint, config: TrajectoryConfig) -> Checkpoint:
    """A trained checkpoint under this config's search. It keeps its bins."""
    search = cast(SearchSpec, start.acting.search)
    for name, stored in (("bins", start.spec(TrajectorySpec).bins), ("discount", search.discount)):
        if (given := getattr(config, name)) not in (None, stored):
            raise ValueError(f"{name} is {stored} in the starting checkpoint, not {given}")
    return replace(start, acting=replace(start.acting, search=config.search(search)))


class TokenPrediction(SupervisedLearner[TrajectoryConfig]):
    _model_type = TrajectoryTransformer

    def __init__(
        self,
        start: Checkpoint,
        data: TrajectoryBuffer,
        config: TrajectoryConfig,
        device: torch.device,
        processes: Processes,
        split: Split | None = None,
    ) -> None:
        spec = start.spec(TrajectorySpec)
        data = _with_absorbing_states(data, spec, start.acting, config)
        super().__init__(start, data, config, device, processes, split)
        self._bins = Bins.of(start.weights)
        self._loss_weights = torch.ones(spec.tokens_per_step, device=device)
        self._loss_weights[spec.state_size : -2] = config.action_weight
        self._loss_weights[list(goal_dimensions(start))] = 0

    def _summed_losses(
        self, episodes: Array | None, size: int, seed: int, model: nn.Module
    ) -> Tensor:
        # Every step is labelled: one near a window's start is like one early in an episode.
        windows = self.data.sample(
            size,
            self._n_steps + 1,
            weighting=self._config.weighting,
            padding="right",
            hindsight=self._hindsight,
            episodes=episodes,
            normalize=False,
            seed=seed,
        )
        tokens, mask = (
            torch.from_numpy(x).to(self._device)
            for x in (
                self._bins.encode(_token_values(windows, self._acting), slice(None)),
                windows.mask,
            )
        )
        logits = self._run(model, seed, tokens[:, :-1]).float().flatten(1, 2)
        # The last label begins the step after the window, which a search predicts from a full one.
        labels, weights = (
            x.flatten(1)[:, 1 : 1 + logits.shape[1]].flatten()
            for x in (tokens, mask[..., None] * self._loss_weights)
        )
        losses = functional.cross_entropy(logits.flatten(0, 1), labels, reduction="none")
        loss = losses @ weights
        return torch.stack([loss, loss, weights.sum()])


def _token_values(windows: Windows, acting: ActingSpec) -> Array:
    """[B, T, tokens a step]. The last step's value is not known, and means nothing."""
    observations, actions = (x.reshape(*windows.mask.shape, -1) for x in windows[:2])
    if acting.action_space and acting.action_space.choices:  # The token is the choice's index.
        actions = actions - acting.action_space.start
    elif acting.action_low and acting.action_high:  # A dataset may hold them unclipped.
        actions = actions.clip(acting.action_low, acting.action_high)
    outcomes = np.stack([windows.rewards, np.roll(windows.returns_to_go, -1, 1)], -1)
    return np.concatenate([observations, actions, outcomes], -1, dtype=np.float32)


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
    steps = _token_values(windows, acting)[:, 0]
    states = steps[:, : model.state_size]  # Clipping keeps outliers from using up bins.
    observed = acting.observation_spaces(model)
    found = channels.survey_states(data, observed, config)
    states.clip(*channels.state_bounds(found, observed, acting.observation_names), states)
    if config.hindsight:  # One goal replaces the other, so both need the same bins.
        achieved, desired = (data.layout.columns[key] for key in (ACHIEVED, DESIRED))
        steps[::2, achieved] = steps[::2, desired]
        steps[:, desired] = steps[:, achieved]
    return Bins.fit(steps, model.bins, config.spacing)


def _with_absorbing_states(
    data: TrajectoryBuffer, model: TrajectorySpec, acting: ActingSpec, config: TrajectoryConfig
) -> TrajectoryBuffer:
    """A copy with discounted returns, in which a terminated episode stays put and earns nothing.

    A plan runs on past a termination, and would otherwise earn what the model never saw.
    """
    n_absorbing, layout = model.context - 1, data.layout
    copy = TrajectoryBuffer(
        data.n_steps + n_absorbing * int(data.episodes.terminated.sum()),
        discount=cast(SearchSpec, acting.search).discount,
        observation_keys=list(layout.columns),
        observation_space=layout.observation_spaces,
        action_space=layout.action_space,
    )
    for index in range(data.n_episodes):
        observations, actions, rewards, terminated = data.episode(index)
        if terminated:
            if config.termination_reward is not None:
                rewards[-1] = config.termination_reward
            observations, actions = (
                _repeat_last(observations, n_absorbing),
                _repeat_last(actions, n_absorbing),
            )
            rewards = np.pad(rewards, (0, n_absorbing))
        copy.add_episode(observations, actions, rewards, terminated)
    return copy


def _repeat_last(rows: Any, count: int) -> Any:
    if isinstance(rows, dict):
        return {key: _repeat_last(part, count) for key, part in rows.items()}
    return np.concatenate([rows, rows[-1:].repeat(count, 0)])
