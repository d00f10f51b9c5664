"""Times the model call of one codebase's evaluation loop, before and after `fastdt.accelerate`.

`python -m benchmarks.speed.accelerate CODEBASE` prints JSON. Each codebase needs a process
of its own: three share a package name, and d3rlpy has its own environment.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from benchmarks.peers import checkouts
from support import loops, packages
from support.loops import Sizes
from support.twins import Twins

PAUSES = {"back to back": 0.0, "paced": 0.002}
N_ROUNDS = 3  # the models take turns, so that a noisy second falls on all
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

    def timed(method: str, *args: Any, padded: float = 0, **kwargs: Any) -> Any:
        bound = getattr(model, method)
        if pause:
            time.sleep(pause)
        start = time.perf_counter_ns()
        result = bound(*args, **kwargs)
        samples.append((time.perf_counter_ns() - start) / 1000)
        return result

    time.sleep(0.05)  # the others' threads stop spinning
    case.loop(timed, case.sizes, case.sizes.context + 5 + N_CALLS)
    return samples[-N_CALLS:]


@torch.no_grad()
def measure(case: Case) -> dict[str, dict[str, float]]:
    """For each pause, the median microseconds of a call: `original`, `accelerated`, `frozen`."""
    twins, frozen = (Twins(case.build, case.sizes, frozen=flag) for flag in (False, True))
    for pair in (twins, frozen):
        case.loop(pair, case.sizes, case.sizes.context + 10)
        pair.n_declined = 0  # building a model from a clone patches a base class, which is a change
    models = {
        "original": twins.plain,
        "accelerated": twins.accelerated,
        "frozen": frozen.accelerated,
    }
    figures = {}
    for pace, pause in PAUSES.items():
        samples: dict[str, list[float]] = {name: [] for name in models}
        for _ in range(N_ROUNDS):
            for name, model in models.items():
                samples[name] += _episode(case, model, pause)
        figures[pace] = {name: statistics.median(samples[name]) for name in models}
    assert twins.n_declined == frozen.n_declined == 0
    return figures


if __name__ == "__main__":
    try:
        print(json.dumps(measure(CASES[sys.argv[1]])))
    except ModuleNotFoundError as error:
        print(json.dumps({"missing": str(error)}))
