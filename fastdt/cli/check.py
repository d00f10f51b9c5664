"""`fastdt check`"""

import sys
from collections.abc import Mapping
from contextlib import closing, redirect_stdout
from dataclasses import replace
from itertools import cycle, islice
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer
from numpy.typing import NDArray
from rich.console import Console
from rich.table import Table

from fastdt._util.progress import progress_bar
from fastdt.checkpoint import Checkpoint
from fastdt.cli import options
from fastdt.cli.output import print_json
from fastdt.engines import EngineOptions
from fastdt.latency import measure, synthetic_inputs
from fastdt.policy import Policy
from fastdt.spec import ModelSpec, PolicySpec

_PAUSES = {"back_to_back": 0.0, "paced": 0.002}  # seconds between calls


class _Step(NamedTuple):
    observation: Any
    reward: Any  # earned by the previous action
    first: bool
    action: Any


def run(
    source: options.Source,
    env: Annotated[
        str | None,
        typer.Option(help="By default the checkpoint's, or else random observations."),
    ] = None,
    episodes: Annotated[int, options.whole(1, 10_000)] = 3,
    max_steps: Annotated[int, options.whole(1, help="In all episodes together.")] = 3000,
    timed_steps: Annotated[int, options.whole(1, help="For each speed-up.")] = 100,
    tolerance: Annotated[
        float, typer.Option(min=0, help="Fail if the default engine differs by more.")
    ] = 1e-4,
    seed: options.Seed = 0,
    target_return: options.TargetReturn = None,
    env_option: options.EnvOption = None,
    fact: options.Fact = None,
    facts_file: options.FactsFile = None,
    device: options.Device = "cpu",
    threads: options.Threads = 1,
    as_json: options.AsJson = False,
) -> None:
    """Compare the engine's actions and speed with plain PyTorch, also for the inexact options."""
    if device == "reference":
        raise ValueError("--device names the engine to compare with the reference: cpu or cuda")
    checkpoint = options.open_checkpoint(
        source, facts_file, fact, target_return=target_return, sample=False
    )
    if checkpoint.plans:
        raise ValueError(
            "this compares Decision Transformers. For a Trajectory Transformer, "
            "`fastdt bench` compares the engine's logits with plain PyTorch's"
        )
    acting, env_options = checkpoint.acting, options.parse_assignments(env_option)
    in_env = bool(env or env_options or acting.env_id)
    if in_env:
        options.require_target(checkpoint)
    if acting.target_return is None:
        checkpoint = replace(checkpoint, acting=replace(acting, target_return=acting.return_scale))
    variants = _variants(checkpoint, EngineOptions(device).on_gpu)

    rows: list[dict[str, Any]] = []
    with redirect_stdout(sys.stderr), progress_bar() as bar:  # environments may print
        if in_env:
            steps = _play(checkpoint, env, env_options, episodes, max_steps, seed)
        else:
            steps = _play_noise(checkpoint, episodes, max_steps, seed)
        expected, plain = _replay(checkpoint, steps, timed_steps, device="reference")
        for variant, precision in bar.track(variants, description="variants"):
            outputs, latency = _replay(
                variant, steps, timed_steps, device=device, threads=threads, precision=precision
            )
            differences = np.abs(outputs - expected).max(1)
            row = {
                "attention": variant.model.attention,
                "precision": precision,
                "largest_difference": float(differences.max()),
                "median_difference": float(np.median(differences)),
                "latency_us": latency,
                "speedup": {pacing: plain[pacing] / latency[pacing] for pacing in _PAUSES},
            }
            if checkpoint.model.head == "categorical":
                row["same_actions"] = float(np.mean(outputs.argmax(1) == expected.argmax(1)))
            rows.append(row)

    # Rounding grows with the values, which only a tanh keeps within 1.
    limit = tolerance * max(1.0, float(np.abs(expected).max()))
    report = rows[0] | {
        "passed": rows[0]["largest_difference"] <= limit,
        "variants": rows[1:],
        "reference_latency_us": plain,
        "env": env or acting.env_id,
        "episodes": sum(step.first for step in steps),
        "steps": len(steps),
        "device": device,
    }
    if as_json:
        print_json(report)
    else:
        _print(report, checkpoint)
    if not report["passed"]:
        sys.exit(f"error: the engine differs from plain PyTorch by more than {limit:.1e}")


def _variants(checkpoint: Checkpoint, on_gpu: bool) -> list[tuple[Checkpoint, str]]:
    """Checkpoints and precisions: first the exact engine, then what a user can opt in to."""
    variants, model = [(checkpoint, "float32")], checkpoint.model
    if model.attention == "window" and _can_slide(model):
        sliding = replace(checkpoint, model=replace(model, attention="sliding"))
        variants.append((sliding, "float32"))
    lower = ("float16", "bfloat16") if on_gpu else ("bfloat16",)
    return variants + [(checkpoint, precision) for precision in lower]


def _can_slide(model: PolicySpec) -> bool:
    return isinstance(model, ModelSpec) and not model.positions_follow_window


def _play(
    checkpoint: Checkpoint,
    env: str | None,
    env_options: Mapping[str, Any],
    episodes: int,
    max_steps: int,
    seed: int,
) -> list[_Step]:
    from fastdt.envs import make_envs, rollout
    from fastdt.envs.adapters import map_observations
    from fastdt.envs.evaluation import check_fits, environment_for

    steps, reward, first = [], 0.0, True
    source, options = environment_for(checkpoint, env, env_options)
    with closing(make_envs(source, 1, seed, **options)) as envs:
        check_fits(checkpoint, envs)
        for step in islice(rollout(Policy(checkpoint, num_envs=1), envs, episodes), max_steps):
            observation = map_observations(lambda rows: rows[0], step.observations)
            steps.append(_Step(observation, reward, first, step.actions[0]))
            reward, first = step.rewards[0], bool(step.terminated[0] or step.truncated[0])
    return steps


def _play_noise(checkpoint: Checkpoint, episodes: int, max_steps: int, seed: int) -> list[_Step]:
    policy, length = Policy(checkpoint), 3 * checkpoint.model.history_steps + 5
    steps = (
        _Step(observation, reward, t == 0, policy.act(observation, reward, first=t == 0))
        for episode in range(episodes)
        for t, (observation, reward) in enumerate(
            islice(synthetic_inputs(checkpoint, seed=seed + episode), length)
        )
    )
    return list(islice(steps, max_steps))


def _replay(
    checkpoint: Checkpoint, steps: list[_Step], timed_steps: int, **settings: Any
) -> tuple[NDArray[np.float32], dict[str, float]]:
    """The actions or logits at each step, and the median microseconds of a step by pacing.

    Every policy is told the actions that were played, so all see the same history.
    """
    model, actions = checkpoint.model, [step.action for step in steps]
    if model.head == "categorical":  # a linear head gives the logits, and takes one-hot actions
        checkpoint = replace(checkpoint, model=replace(model, head="linear"))
        actions = list(np.eye(model.n_actions)[actions])
    policy = Policy(checkpoint, **settings)
    outputs = [
        policy.act(step.observation, step.reward, first=step.first, executed=executed)
        for step, executed in zip(steps, [None, *actions], strict=False)
    ]
    latency = {}
    for pacing, pause in _PAUSES.items():
        policy.reset()
        inputs = cycle((step.observation, step.reward) for step in steps)
        latency[pacing] = measure(policy.act, inputs, model.context, timed_steps, pause).p50
    return np.array(outputs), latency


def _print(report: Mapping[str, Any], checkpoint: Checkpoint) -> None:
    discrete = "same_actions" in report
    print(
        f"{report['env'] or 'random observations (--env gives real ones)'}: "
        f"{report['episodes']:,} episodes, {report['steps']:,} steps, on {report['device']}\n"
        f"differences in {'logits' if discrete else 'actions'} and speed-ups are against plain "
        f"PyTorch on the CPU ({report['reference_latency_us']['back_to_back']:,.0f} µs a step)\n"
    )
    table = Table("", box=None, pad_edge=False)
    headings = ["largest", "median", *["same action"] * discrete, "back to back", "2 ms apart"]
    for heading in headings:
        table.add_column(heading, justify="right")
    for row in (report, *report["variants"]):
        table.add_row(
            f"{row['attention']}, {row['precision']}",
            f"{row['largest_difference']:.1e}",
            f"{row['median_difference']:.1e}",
            *([f"{row['same_actions']:.1%}"] if discrete else []),
            *(f"{speedup:.1f}x" for speedup in row["speedup"].values()),
        )
    Console().print(table)
    if not _can_slide(checkpoint.model):
        print("\nsliding attention has no meaning here: positions are tied to the window")
