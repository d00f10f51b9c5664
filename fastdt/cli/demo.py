"""`fastdt demo`"""

from contextlib import closing
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Annotated

import numpy as np
from numpy.typing import ArrayLike

from fastdt._progress import progress_bar
from fastdt.cli import options
from fastdt.cli.output import print_json, print_latencies
from fastdt.latency import Latency, Stopwatch
from fastdt.policy import Policy

HOPPER = Path(__file__).parents[1] / "bundled" / "hopper.safetensors"
ENV_ID = "Hopper-v4"
TARGETS = (2400, 3700)
PAUSE = 0.008  # Hopper's own time step
PACED_PYTORCH_STEPS = 150  # of each episode; the others are only compared


def run(
    steps: Annotated[int, options.whole(2, help="The most in an episode.")] = 1000,
    seed: options.Seed = 0,
    as_json: options.AsJson = False,
) -> None:
    """Run the bundled Hopper policy at control pace, beside plain PyTorch."""
    import torch

    from fastdt.envs import make_envs, rollout

    torch.set_num_threads(1)  # at this size more do not help, and crawl on a busy machine
    policy = Policy.load(HOPPER, num_envs=1)
    reference = Policy(policy.checkpoint, device="reference", num_envs=1)
    fast, plain = Stopwatch(policy.act, PAUSE), Stopwatch(reference.act, PAUSE)
    returns, difference = [], 0.0
    with closing(make_envs(ENV_ID, 1, seed)) as envs, progress_bar() as bar:
        for target in TARGETS:
            policy.reset(target)
            episode = islice(rollout(fast, envs, episodes=1), steps)
            played = list(bar.track(episode, steps, description=f"steps, asked for {target:,}"))
            returns.append(sum(float(step.rewards[0]) for step in played))

            reference.reset(target)
            reward: ArrayLike = 0.0
            for t, step in enumerate(played):
                actions = (plain if t < PACED_PYTORCH_STEPS else reference).act(
                    step.observations, reward
                )
                difference = max(difference, float(np.abs(actions - step.actions).max()))
                reward = step.rewards

    rows = {
        name: Latency.of(watch.samples[1:], watch.samples[0])
        for name, watch in {"fastdt": fast, "pytorch": plain}.items()
    }
    speedup = rows["pytorch"].p50 / rows["fastdt"].p50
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
    print(
        f"\n{speedup:.0f}x sooner than plain PyTorch. Actions differ by {difference:.1e} at most."
    )
