"""`fastdt demo`"""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
from numpy.typing import ArrayLike

from fastdt._util.extras import is_installed
from fastdt._util.progress import progress_bar
from fastdt.checkpoint import Checkpoint
from fastdt.cli import options
from fastdt.cli.output import HOW_TO_COMPARE, print_json, print_latencies
from fastdt.latency import Latency, Stopwatch
from fastdt.policy import Policy

if TYPE_CHECKING:
    from fastdt.envs import Transitions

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
    """Run the bundled Hopper policy at control pace, beside plain PyTorch if that is installed."""
    from fastdt.envs import make_envs, rollout

    policy = Policy.load(HOPPER, num_envs=1)
    watches = {"fastdt": Stopwatch(policy.act, PAUSE)}
    returns, episodes = [], []
    with closing(make_envs(ENV_ID, 1, seed)) as envs, progress_bar() as bar:
        for target in TARGETS:
            policy.reset(target)
            episode = islice(rollout(watches["fastdt"], envs, episodes=1), steps)
            played = list(bar.track(episode, steps, description=f"steps, asked for {target:,}"))
            returns.append(sum(float(step.rewards[0]) for step in played))
            episodes.append(played)
        difference = None
        if is_installed("torch"):
            replayed = bar.track(episodes, description="episodes, replayed in PyTorch")
            watches["pytorch"], difference = _replay_in_pytorch(policy.checkpoint, replayed)

    rows = {name: Latency.of(each.samples[1:], each.samples[0]) for name, each in watches.items()}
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


def _replay_in_pytorch(
    checkpoint: Checkpoint, episodes: Iterable[list["Transitions"]]
) -> tuple[Stopwatch, float]:
    """Its times, and the largest difference from the actions played. Each target has an episode."""
    import torch

    torch.set_num_threads(1)  # at this size more do not help, and crawl on a busy machine
    reference = Policy(checkpoint, device="reference", num_envs=1)
    watch, difference = Stopwatch(reference.act, PAUSE), 0.0
    for target, episode in zip(TARGETS, episodes, strict=True):
        reference.reset(target)
        reward: ArrayLike = 0.0
        for t, step in enumerate(episode):
            agent = watch if t < PACED_PYTORCH_STEPS else reference
            actions = agent.act(step.observations, reward)
            difference = max(difference, float(np.abs(actions - step.actions).max()))
            reward = step.rewards
    return watch, difference
