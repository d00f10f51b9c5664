"""Compares the engines with plain PyTorch, in outputs and in speed, for `check` and `bench`."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastdt.checkpoint import Checkpoint
from fastdt.engines import INTEGER_PRECISIONS, EngineOptions
from fastdt.latency import Latency, measure, synthetic_inputs
from fastdt.policy import Policy
from fastdt.spec import CompiledSpec, ModelSpec, PolicySpec

PAUSES = {"back_to_back": 0.0, "paced": 0.002}  # seconds between calls, in a replay
_MOST_ENVS = 32  # that play at once


class RecordedStep(NamedTuple):
    observation: Any
    reward: Any  # earned by the previous action
    first: bool
    action: Any


@dataclass(frozen=True)
class Replay:
    """What one engine made of recorded steps."""

    checkpoint: Checkpoint
    precision: str
    outputs: NDArray[np.float32]  # [steps, n_actions]: actions, or logits if they are discrete
    latency_us: dict[str, float]  # the median step, for each of PAUSES

    def compare(self, reference: "Replay") -> dict[str, Any]:
        differences = np.abs(self.outputs - reference.outputs).max(1)
        report = {
            "attention": self.checkpoint.model.attention,
            "precision": self.precision,
            "largest_difference": float(differences.max()),
            "median_difference": float(np.median(differences)),
            "latency_us": self.latency_us,
            "speedup": {key: reference.latency_us[key] / self.latency_us[key] for key in PAUSES},
        }
        if self.checkpoint.model.head == "categorical":
            space = self.checkpoint.acting.action_space_for(self.checkpoint.model)
            same = space.best(self.outputs) == space.best(reference.outputs)
            report["same_actions"] = float(same.all(1).mean())
        return report


def with_any_target(checkpoint: Checkpoint) -> Checkpoint:
    """Supplies a target return if there is none, since its value does not affect a comparison."""
    acting = checkpoint.acting
    if acting.target_return is not None or not checkpoint.model.return_token:
        return checkpoint
    return replace(checkpoint, acting=replace(acting, target_return=acting.return_scale))


def variants(checkpoint: Checkpoint, device: str) -> list[tuple[Checkpoint, str]]:
    """Checkpoints and precisions: first the exact engine, then what a user can opt in to."""
    found, model = [(checkpoint, "float32")], checkpoint.model
    if model.attention == "window" and can_slide(model):
        sliding = replace(checkpoint, model=replace(model, attention="sliding"))
        found.append((sliding, "float32"))
    lower = (
        ("float16", "bfloat16")
        if EngineOptions(device).on_gpu
        else ("bfloat16", *INTEGER_PRECISIONS)
    )
    return found + [(checkpoint, precision) for precision in lower]


def reference_name(checkpoint: Checkpoint) -> str:
    """What device="reference" runs. A traced model's checkpoint has none of its PyTorch code."""
    return "its program in NumPy" if isinstance(checkpoint.model, CompiledSpec) else "plain PyTorch"


def can_slide(model: PolicySpec) -> bool:
    return isinstance(model, ModelSpec) and not model.positions_follow_window


def record_in_env(
    checkpoint: Checkpoint,
    env: str | None,
    env_options: Mapping[str, Any],
    episodes: int,
    max_steps: int,
    seed: int,
) -> list[RecordedStep]:
    from fastdt.envs import make_envs, rollout
    from fastdt.envs.adapters import map_observations
    from fastdt.envs.evaluation import check_fits, environment_for

    steps, reward, first = [], 0.0, True
    source, options = environment_for(checkpoint, env, env_options)
    with closing(make_envs(source, 1, seed, **options)) as envs:
        check_fits(checkpoint, envs)
        for step in islice(rollout(Policy(checkpoint, num_envs=1), envs, episodes), max_steps):
            observation = map_observations(lambda rows: rows[0], step.observations)
            steps.append(RecordedStep(observation, reward, first, step.actions[0]))
            reward, first = step.rewards[0], bool(step.terminated[0] or step.truncated[0])
    return steps


def returns_in_env(
    checkpoint: Checkpoint,
    env: str | None,
    env_options: Mapping[str, Any],
    episodes: int,
    seed: int,
    **options: Any,
) -> dict[str, float | None]:
    """The policy plays by itself, so its errors can add up as they would in use."""
    from fastdt.envs.evaluation import evaluate

    policy = Policy(checkpoint, num_envs=min(episodes, _MOST_ENVS), **options)
    result = evaluate(policy, env, episodes, seed=seed, env_options=env_options)
    return {"mean_return": result.mean_return, "standard_error": result.standard_error}


def record_on_noise(
    checkpoint: Checkpoint, episodes: int, max_steps: int, seed: int
) -> list[RecordedStep]:
    """Episodes of random observations, each long enough to fill the model's history thrice."""
    policy, length = Policy(checkpoint), 3 * checkpoint.model.history_steps + 5
    steps = (
        RecordedStep(observation, reward, t == 0, policy.act(observation, reward, first=t == 0))
        for episode in range(episodes)
        for t, (observation, reward) in enumerate(
            islice(synthetic_inputs(checkpoint, seed=seed + episode), length)
        )
    )
    return list(islice(steps, max_steps))


def replay(
    checkpoint: Checkpoint, steps: list[RecordedStep], timed_steps: int, **options: Any
) -> Replay:
    """The policy is told the recorded actions, so that every engine sees the same history."""
    model, actions = checkpoint.model, [step.action for step in steps]
    space = checkpoint.acting.action_space_for(model)
    if space.all_choices:
        actions = [space.one_hot(action) for action in actions]
    policy = Policy(_with_logits(checkpoint), **options)
    outputs = [
        policy.act(step.observation, step.reward, first=step.first, executed=executed)
        for step, executed in zip(steps, [None, *actions], strict=False)
    ]
    latency = {}
    for pacing, pause in PAUSES.items():
        policy.reset()
        inputs = cycle((step.observation, step.reward) for step in steps)
        latency[pacing] = measure(policy.act, inputs, model.context, timed_steps, pause).p50
    return Replay(
        checkpoint,
        options.get("precision", "float32"),
        np.reshape(outputs, (len(steps), -1)),
        latency,
    )


def largest_action_difference(checkpoint: Checkpoint, **options: Any) -> float:
    """Between a policy with these options and plain PyTorch, over three windows of one episode.

    Discrete actions are compared by their logits, and so are a Trajectory Transformer's tokens.
    """
    if checkpoint.plans:
        from fastdt.planning.self_check import largest_logit_difference

        return largest_logit_difference(checkpoint, EngineOptions(**options))
    model, space = checkpoint.model, checkpoint.acting.action_space_for(checkpoint.model)
    checkpoint = _with_logits(checkpoint)
    policies = Policy(checkpoint, **options), Policy(checkpoint, device="reference")
    largest, executed = 0.0, None
    for observation, reward in islice(synthetic_inputs(checkpoint), 3 * model.context + 5):
        ours, plain = (policy.act(observation, reward, executed=executed) for policy in policies)
        largest = max(largest, float(np.abs(ours - plain).max()))
        executed = space.one_hot(space.best(plain)) if space.all_choices else plain
    return largest


def _with_logits(checkpoint: Checkpoint) -> Checkpoint:
    """Turns sampling off, and makes a discrete policy give logits and take one-hot actions."""
    model, acting = checkpoint.model, replace(checkpoint.acting, sample=False)
    if model.head == "categorical":
        model = replace(model, head="linear")
        acting = replace(acting, action_space=None, action_names=())
    return Checkpoint(model, acting, checkpoint.weights)


def time_policy(
    checkpoint: Checkpoint, n_steps: int, pause: float, num_envs: int | None, **options: Any
) -> dict[str, Latency]:
    """Times a new policy on random inputs, with `pause` seconds between calls and with none."""
    inputs, context = synthetic_inputs(checkpoint, num_envs), checkpoint.model.context
    return {
        pacing: measure(
            Policy(checkpoint, num_envs=num_envs, **options).act, inputs, context, n_steps, seconds
        )
        for pacing, seconds in {"paced": pause, "back_to_back": 0.0}.items()
    }
