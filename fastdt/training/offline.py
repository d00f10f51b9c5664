"""`fastdt.train`"""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

from fastdt._util.plain_data import convert
from fastdt.checkpoint import Checkpoint
from fastdt.data import TrajectoryBuffer
from fastdt.data.loading import Source
from fastdt.interop import load_checkpoint
from fastdt.policy import Policy
from fastdt.training import channels, environment, goals, loop, specs, trajectory
from fastdt.training.config import TrainConfig
from fastdt.training.imitation import Imitation
from fastdt.training.launch import FilePath, Setup, launch
from fastdt.training.reward_head import with_reward_head
from fastdt.training.settings import gather_settings, with_preset
from fastdt.training.trajectory_config import Model, TrajectoryConfig


def train(
    dataset: Source | TrajectoryBuffer,
    out: FilePath,
    *,
    config: FilePath | None = None,
    init: FilePath | Policy | Checkpoint | None = None,
    resume: bool = False,
    overwrite: bool = False,
    **settings: Any,
) -> loop.Result:
    """Trains a policy into the folder `out`, which `Policy.load` then takes.

    Args:
        dataset: a buffer, or whatever `TrajectoryBuffer.load` reads.
        config: a TOML file of settings.
        init: the policy to start from. A foreign file that needs facts comes as a `Policy`.
        resume: continue the run in `out`, if there is one, with its settings.
        overwrite: replace the run in `out`.
        settings: `env`, `steps`, `preset` and the others of docs/training.md. With
            `model="trajectory"` it is a Trajectory Transformer: see docs/planning.md.
    """

    def prepare(setup: Setup[TrainConfig]) -> tuple[loop.Learner, str]:
        config, given_start = setup.config, setup.saved.checkpoint if setup.saved else first()
        if given_start and config.env:
            from fastdt.envs.evaluation import environment_for

            options = environment_for(given_start, config.env, config.env_options)[1]
            config = replace(config, env_options=options)
        data = read(dataset, config)
        resumed, data_fingerprint = setup.resumed_on(data)
        if config.hindsight:
            setup.cleanup.enter_context(_plain_returns(data, delayed_rewards=False))
            goals.check_rule_fits(data, config)
        start = _starting_point(given_start, data, config)
        if config.best_fraction < 1:
            data = data.best(config.best_fraction)
        if isinstance(config, TrajectoryConfig):
            learner = trajectory.TokenPrediction(start, data, config, setup.device, setup.processes)
            return learner, data_fingerprint
        setup.cleanup.enter_context(_plain_returns(data, start.acting.delayed_rewards))
        if not resumed:
            fit = channels.with_varying_channels if given_start else channels.with_channel_units
            start = with_reward_head(fit(start, data, config), data, config)
        return Imitation(start, data, config, setup.device, setup.processes), data_fingerprint

    def method(resumed: Checkpoint | None) -> tuple[type[TrainConfig], dict[str, Any]]:
        kind = _kind_of(model, resumed or first(), given)
        return kind, with_preset(kind, given, has_model=init is not None)

    given = gather_settings(config, settings)
    model = convert("model", given.pop("model", None), Model | None)
    # A run that resumes needs its first policy no more, which may be gone.
    first = cache(lambda: None if init is None else as_checkpoint(init))
    return launch(method, prepare, out, config, resume, overwrite)


def _kind_of(
    model: Model | None, start: Checkpoint | None, given: dict[str, Any]
) -> type[TrainConfig]:
    if start:
        stored: Model = "trajectory" if start.plans else "decision"
        if model not in (None, stored):
            raise ValueError(f"the checkpoint to go on from has model={stored!r}, not {model!r}")
        model = stored
    if model == "trajectory":
        return TrajectoryConfig
    for name in sorted((given.keys() & TrajectoryConfig.names()) - {*TrainConfig.names()}):
        raise ValueError(f"{name} is a Trajectory Transformer's setting (--model trajectory)")
    return TrainConfig


def as_checkpoint(source: FilePath | Policy | Checkpoint) -> Checkpoint:
    source = source.checkpoint if isinstance(source, Policy) else source
    return source if isinstance(source, Checkpoint) else load_checkpoint(source)


def read(dataset: Source | TrajectoryBuffer, config: TrainConfig) -> TrajectoryBuffer:
    options: dict[str, Any] = {
        "max_steps": config.data_steps,
        "max_episode_steps": config.max_episode_steps,
        "discrete": config.discrete,
        "rename": {name: new or None for name, new in config.rename.items()} or None,
    }
    if not isinstance(dataset, TrajectoryBuffer):
        limit = environment.time_limit(config)
        return TrajectoryBuffer.load(dataset, env_time_limit=limit, **options)
    if any(value is not None for value in options.values()):
        raise ValueError(
            "data_steps, max_episode_steps, discrete and rename are for files, not buffers"
        )
    if dataset.n_episodes == 0:
        raise ValueError("the buffer holds no finished episode")
    return dataset


def _starting_point(
    start: Checkpoint | None, data: TrajectoryBuffer, config: TrainConfig
) -> Checkpoint:
    """New or given weights, checked against the data and the environment."""
    with ExitStack() as stack:
        envs = None
        if config.env:
            from fastdt.envs import make_envs
            from fastdt.envs.evaluation import check_fits

            options = environment.with_stated_options(config, data)
            envs = stack.enter_context(closing(make_envs(config.env, 1, 0, **options)))
            config = replace(config, env_options=options)
        if start is None:
            model, acting = specs.derive_specs(data, envs, config)
            if config.hindsight:
                scale = config.return_scale or specs.typical_size(
                    goals.relabelled_returns(data, config)
                )
                acting = replace(acting, return_scale=scale)
            if isinstance(config, TrajectoryConfig):
                checkpoint = trajectory.initialized(model, acting, data, config)
            else:
                checkpoint = specs.initialized(model, acting, config.seed)
        else:
            checkpoint = specs.adapt(start, data, config)
            if isinstance(config, TrajectoryConfig):
                checkpoint = trajectory.adapt(checkpoint, config)
        if config.hindsight:
            checkpoint = goals.with_relabelled_target(checkpoint, data, config)
        specs.check_data_fits(data, checkpoint.model, checkpoint.acting)
        if envs:
            try:
                check_fits(checkpoint, envs)
            except ValueError as error:
                raise ValueError(f"the dataset does not fit {config.env}: {error}") from None
        specs.check_actions_fit(data, checkpoint, envs)
    return checkpoint


@contextmanager
def _plain_returns(data: TrajectoryBuffer, delayed_rewards: bool) -> Iterator[None]:
    """The returns-to-go that the policy will see when it acts. The caller's rule comes back."""
    before: dict[str, Any] = {"discount": data.discount, "delayed_rewards": data.delayed_rewards}
    differs = before != {"discount": 1.0, "delayed_rewards": delayed_rewards}
    if differs:
        data.relabel_returns(delayed_rewards=delayed_rewards)
    try:
        yield
    finally:
        if differs:
            data.relabel_returns(**before)
