"""The models and the conditions under which `act` is timed, with the speed-up each must reach."""

import os
from dataclasses import dataclass
from pathlib import Path

import pytest

from fastdt.checkpoint import Checkpoint
from fastdt.engines import Precision
from fastdt.interop import load_checkpoint
from fastdt.models.untrained import untrained
from fastdt.spec import ATARI_CONVS, ActingSpec, ModelSpec, Space, StatePart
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

# Sizes that nothing is tuned to, each with its seconds between calls. Do not profile them.
_UNTUNED = {
    "192x5": (ModelSpec((17,), 6, width=192, n_layers=5, n_heads=3, context=13), 0.005),
    "64x2": (ModelSpec((8,), 2, width=64, n_layers=2, n_heads=2, context=8), 0.001),
    "96x8": (ModelSpec((39,), 28, width=96, n_layers=8, n_heads=6, context=24), 0.004),
    "256x3": (
        ModelSpec((111,), 8, width=256, n_layers=3, n_heads=8, context=40, activation="gelu"),
        0.010,
    ),
    "320x4": (ModelSpec((29,), 7, width=320, n_layers=4, n_heads=5, context=6), 0.008),
}


def _two_cameras() -> Checkpoint:
    """The Gym model, for an arm with seven joints and two colour cameras of 96 x 96 pixels."""
    front, wrist = (Space.of_array(name, (96, 96, 3), "uint8") for name in ("front", "wrist"))
    keys = front, Space("joints", (7,)), wrist
    parts = [
        StatePart(x.image_shape, ATARI_CONVS) if x in (front, wrist) else StatePart(x.shape)
        for x in keys
    ]
    stds = [255.0 if x in (front, wrist) else 1.0 for x in keys for _ in range(x.size)]
    acting = ActingSpec(
        state_std=stds, observation_keys=keys, return_scale=1000, target_return=3600
    )
    return untrained(ModelSpec((len(stds),), 7, parts=parts), acting)


def checkpoint_of(model: str) -> Checkpoint:
    """The trained "humanoid", or dense random weights for any other model of the cases."""
    if model == "gtrxl":
        return untrained(PAPER_GTRXL, ActingSpec())
    if model == "cameras":
        return _two_cameras()
    if model == "humanoid":
        if "FASTDT_TEST_DATA" not in os.environ:
            pytest.skip("FASTDT_TEST_DATA does not name the folder with the trained checkpoint")
        file = Path(os.environ["FASTDT_TEST_DATA"], "dt", "humanoid_kzl.ckpt")
        return load_checkpoint(file, **HUMANOID_FACTS)
    spec = SPECS[model] if model in SPECS else _UNTUNED[model][0]
    state_std = 255.0 if spec.convs else 1.0
    return untrained(
        spec, ActingSpec(state_std=(state_std,), return_scale=1000, target_return=3600)
    )


@dataclass(frozen=True)
class Case:
    name: str
    model: str
    target: float | None = None  # median speed-up in float32 over the fastest peer in float32
    int16_target: float | None = None  # over the same peer
    int8_target: float | None = None  # over the fastest peer in int8 or bfloat16
    pause: float = 0  # seconds of sleep between calls
    num_envs: int | None = None
    cores: int = 2  # that every contender may use
    threads: int = 1  # fastdt's; each peer gets the best of 1 to `cores`
    sliding_target: float | None = None  # Sliding attention is another policy, with the same peers.
    tail_below_peer: bool = False  # fastdt's p99 must also be under the peer's median

    @property
    def targets(self) -> dict[Precision, float | None]:
        return {"float32": self.target, "int16": self.int16_target, "int8": self.int8_target}


CASES = [
    Case("gym_paced", "gym", 10, 12, 12, pause=0.002, tail_below_peer=True),
    Case("gym_back_to_back", "gym", 2, 3.5, 3, cores=1, sliding_target=10),
    Case("gym_64_envs", "gym", 2, 3.5, 3, num_envs=64, threads=2, sliding_target=10),
    Case("online_dt_paced", "online_dt", 4, 7, 6, pause=0.020, threads=2),
    Case("atari_paced", "atari", 6, 8, 6, pause=0.016, threads=2),
    *(Case(f"untuned_{name}", name, 5, 6, 5, pause) for name, (_, pause) in _UNTUNED.items()),
    Case("two_cameras", "cameras", 3, pause=1 / 30, threads=2),
    Case("humanoid_paced", "humanoid", pause=0.002),
    Case("humanoid_back_to_back", "humanoid", cores=1),
]
GTRXL = Case("gtrxl", "gtrxl", 1.8, 3, 3, threads=2)
