"""The models and the conditions under which `act` is timed, with the speed-up each must reach."""

import os
from dataclasses import dataclass
from pathlib import Path

import pytest

from fastdt.checkpoint import Checkpoint
from fastdt.interop import load_checkpoint
from fastdt.models.untrained import untrained
from fastdt.spec import ActingSpec, Attention, ModelSpec
from support.models import HUMANOID_FACTS, SPECS

PAPER_GTRXL = ModelSpec(
    (64,),
    9,
    width=256,
    n_layers=12,
    n_heads=4,
    context=513,  # a memory of 512 steps
    attention="sliding",
    head="linear",
    relative_positions=True,
    gated=True,
    return_token=False,
    action_token=False,
    n_timesteps=0,
    embed_norm=False,
)


def checkpoint_of(model: str) -> Checkpoint:
    """The trained "humanoid", or dense random weights for "gtrxl" or one of `SPECS`."""
    if model == "gtrxl":
        return untrained(PAPER_GTRXL, ActingSpec())
    if model == "humanoid":
        if "FASTDT_TEST_DATA" not in os.environ:
            pytest.skip("FASTDT_TEST_DATA does not name the folder with the trained checkpoint")
        file = Path(os.environ["FASTDT_TEST_DATA"], "dt", "humanoid_kzl.ckpt")
        return load_checkpoint(file, **HUMANOID_FACTS)
    spec = SPECS[model]
    state_std = 255.0 if spec.convs else 1.0
    return untrained(
        spec, ActingSpec(state_std=(state_std,), return_scale=1000, target_return=3600)
    )


@dataclass(frozen=True)
class Case:
    name: str
    model: str
    target: float | None  # median speed-up over the fastest peer
    pause: float = 0  # seconds of sleep between calls
    num_envs: int | None = None
    cores: int = 2  # that every contender may use
    threads: int = 1  # fastdt's; each peer gets the best of 1 to `cores`
    attention: Attention = "window"  # fastdt's; peers always recompute the window
    tail_below_peer: bool = False  # fastdt's p99 must also be under the peer's median


CASES = [
    Case("gym_paced", "gym", 8, pause=0.002, tail_below_peer=True),
    Case("gym_back_to_back", "gym", 2, cores=1),
    Case("gym_64_envs", "gym", 2, num_envs=64, threads=2),
    Case("online_dt_paced", "online_dt", 4, pause=0.020, threads=2),
    Case("atari_paced", "atari", 5, pause=0.016, threads=2),
    # Sliding attention is another policy: these time it against the window policy's peers.
    Case("sliding_back_to_back", "gym", 10, cores=1, attention="sliding"),
    Case("sliding_64_envs", "gym", 10, num_envs=64, threads=2, attention="sliding"),
    Case("humanoid_paced", "humanoid", None, pause=0.002),
    Case("humanoid_back_to_back", "humanoid", None, cores=1),
]
