"""`fastdt check`"""

import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from typing import Annotated, Any

import typer

from fastdt import comparison
from fastdt._util.progress import progress_bar
from fastdt._util.tables import format_table
from fastdt.cli import options
from fastdt.cli.output import print_json


def run(
    source: options.Source,
    env: Annotated[
        str | None,
        typer.Option(help="By default the checkpoint's, or else random observations."),
    ] = None,
    episodes: Annotated[int, options.whole(1, 10_000)] = 3,
    max_steps: Annotated[int, options.whole(1, help="In all episodes together.")] = 3000,
    timed_steps: Annotated[int, options.whole(1, help="For each speed-up.")] = 100,
    return_episodes: Annotated[
        int, options.whole(0, 10_000, help="Played for each row's return. 0 leaves it out.")
    ] = 10,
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
    """Compare the engine's actions and speed with plain PyTorch, and each precision's return."""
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
    checkpoint = comparison.with_any_target(checkpoint)
    variants = comparison.variants(checkpoint, device)

    rows = []
    with redirect_stdout(sys.stderr), progress_bar() as bar:  # environments may print
        if in_env:
            steps = comparison.record_in_env(
                checkpoint, env, env_options, episodes, max_steps, seed
            )
        else:
            steps = comparison.record_on_noise(checkpoint, episodes, max_steps, seed)
        reference = comparison.replay(checkpoint, steps, timed_steps, device="reference")
        for variant, precision in bar.track(variants, description="variants"):
            setup: dict[str, Any] = {"device": device, "threads": threads, "precision": precision}
            row = comparison.replay(variant, steps, timed_steps, **setup).compare(reference)
            if in_env and return_episodes:
                row |= comparison.returns_in_env(
                    variant, env, env_options, return_episodes, seed, **setup
                )
            rows.append(row)

    # Rounding errors grow with the outputs, and only a tanh head keeps those within 1.
    limit = tolerance * max(1.0, float(abs(reference.outputs).max()))
    report = rows[0] | {
        "passed": rows[0]["largest_difference"] <= limit,
        "variants": rows[1:],
        "reference_latency_us": reference.latency_us,
        "env": env or acting.env_id,
        "episodes": sum(step.first for step in steps),
        "steps": len(steps),
        "device": device,
    }
    reference_name = comparison.reference_name(checkpoint)
    if as_json:
        print_json(report)
    else:
        _print(report, reference_name)
        if not comparison.can_slide(checkpoint.model):
            print("\nsliding attention has no meaning here: positions are tied to the window")
    if not report["passed"]:
        sys.exit(f"error: the engine differs from {reference_name} by more than {limit:.1e}")


def _print(report: Mapping[str, Any], reference: str) -> None:
    discrete, played = "same_actions" in report, "mean_return" in report
    print(
        f"{report['env'] or 'random observations (--env gives real ones)'}: "
        f"{report['episodes']:,} episodes, {report['steps']:,} steps, on {report['device']}\n"
        f"differences in {'logits' if discrete else 'actions'} and speed-ups are against "
        f"{reference} on the CPU "
        f"({report['reference_latency_us']['back_to_back']:,.0f} µs a step)\n"
    )
    headings = ["", "largest", "median", *["same action"] * discrete, "back to back", "2 ms apart"]
    headings += ["return"] * played
    rows = [
        [
            f"{row['attention']}, {row['precision']}",
            f"{row['largest_difference']:.1e}",
            f"{row['median_difference']:.1e}",
            *([f"{row['same_actions']:.1%}"] if discrete else []),
            *(f"{speedup:.1f}x" for speedup in row["speedup"].values()),
            *([_return_text(row)] if played else []),
        ]
        for row in (report, *report["variants"])
    ]
    print(format_table(headings, rows))
    if played:
        print("\nreturns are means over episodes that each row plays, ± their standard errors")


def _return_text(row: Mapping[str, Any]) -> str:
    error = row["standard_error"]
    return f"{row['mean_return']:,.1f}" + ("" if error is None else f" ± {error:,.1f}")
