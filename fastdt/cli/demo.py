"""`fastdt demo`"""

from dataclasses import asdict
from typing import Annotated

from fastdt.cli import options
from fastdt.cli.output import HOW_TO_COMPARE, print_json, print_latencies


def run(
    steps: Annotated[int, options.whole(2, help="The most in an episode.")] = 1000,
    seed: options.Seed = 0,
    as_json: options.AsJson = False,
) -> None:
    """Run the bundled Hopper policy at control pace, beside plain PyTorch if that is installed."""
    from fastdt.envs.demo import ENV_ID, PAUSE, TARGETS, run_demo

    returns, rows, difference = run_demo(steps, seed)
    speedup = rows["pytorch"].p50 / rows["fastdt"].p50 if "pytorch" in rows else None
    if as_json:
        latencies = {name: asdict(row) for name, row in rows.items()}
        report = {"targets": TARGETS, "returns": returns, "latency_us": latencies}
        print_json(report | {"speedup": speedup, "largest_difference": difference})
        return
    print(
        f"A trained Decision Transformer in EnvPool's {ENV_ID}, steps {PAUSE * 1000:g} ms apart.\n"
    )
    for target, achieved in zip(TARGETS, returns, strict=True):
        print(f"Asked for a return of {target:,}, it got {achieved:,.0f}.")
    print()
    print_latencies(rows)
    print()
    if speedup is None:
        print(HOW_TO_COMPARE)
        return
    print(f"{speedup:.0f}x sooner than plain PyTorch. Actions differ by {difference:.1e} at most.")
