"""Times the model call of a codebase's evaluation loop, before and after `fastdt.accelerate`."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from benchmarks.harness import SETTLE, take_turns, timed
from benchmarks.peers import checkouts
from support import loops, packages
from support.loops import Sizes
from support.twins import Twins

PAUSES = {"back to back": 0.0, "paced": 0.002}
N_ROUNDS = 3
N_CALLS = 40  # timed in each turn, once the window slides

GYM = Sizes(state=11, actions=3, context=20, width=128, layers=3, heads=1)


class Case(NamedTuple):
    build: Callable[[Sizes], Any]
    loop: Callable[..., None]
    sizes: Sizes = GYM  # those of the codebase's own script
    next_action_only: bool = False


CASES = {
    "transformers": Case(packages.transformers, loops.transformers),
    "kzl_gym": Case(checkouts.kzl_gym, loops.kzl_gym, next_action_only=True),
    "kzl_atari": Case(
        checkouts.kzl_atari, loops.kzl_atari, GYM._replace(actions=4, context=30, layers=6, heads=8)
    ),
    "online_dt": Case(
        checkouts.online_dt, loops.online_dt, GYM._replace(width=512, layers=4, heads=4)
    ),
    "min_dt": Case(checkouts.min_dt, loops.min_dt),
    "corl": Case(checkouts.corl, loops.corl),
    "d3rlpy": Case(packages.d3rlpy, loops.d3rlpy, next_action_only=True),
    "torchrl": Case(packages.torchrl, loops.torchrl),
}


def _episode(case: Case, model: Any, pause: float) -> list[float]:
    """The microseconds of each call with a sliding window."""
    samples = []

    def call(method: str, *args: Any, padded: float = 0, **kwargs: Any) -> Any:
        bound = getattr(model, method)
        if pause:
            time.sleep(pause)
        seconds, result = timed(bound, *args, **kwargs)
        samples.append(1e6 * seconds)
        return result

    case.loop(call, case.sizes, case.sizes.context + 5 + N_CALLS)
    return samples[-N_CALLS:]


@torch.no_grad()
def measure(case: Case) -> dict[str, dict[str, float]]:
    """For each pause, the median microseconds of a call: `original`, `accelerated`, `frozen`."""
    twins, frozen = (Twins(case.build, case.sizes, frozen=flag) for flag in (False, True))
    for pair in (twins, frozen):
        case.loop(pair, case.sizes, case.sizes.context + 10)
        # Building a model from a clone patches a base class, which makes `accelerate` fall back.
        pair.n_declined = 0
    models = {
        "original": twins.plain,
        "accelerated": twins.accelerated,
        "frozen": frozen.accelerated,
    }
    figures = {}
    for pace, pause in PAUSES.items():
        turns = {name: partial(_episode, case, model, pause) for name, model in models.items()}
        samples = take_turns(turns, N_ROUNDS, SETTLE)
        figures[pace] = {name: statistics.median(samples[name]) for name in models}
    assert twins.n_declined == frozen.n_declined == 0
    return figures


def measure_codebase(name: str) -> dict[str, Any]:
    """Call it in a new process: three codebases share a package name."""
    try:
        return measure(CASES[name])
    except ModuleNotFoundError as error:
        return {"missing": str(error)}
