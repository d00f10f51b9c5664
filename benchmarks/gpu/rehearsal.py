"""What differs when the benchmarks are rehearsed, at tiny sizes, on a fake GPU."""

import os
from dataclasses import replace

from fastdt.checkpoint import Checkpoint
from fastdt.models.untrained import untrained
from fastdt.spec import ConvLayer, TrajectorySpec

REHEARSAL = bool(os.environ.get("FASTDT_REHEARSAL"))
TORCH_DEVICE = "cpu" if REHEARSAL else "cuda"  # for peers that do not go through `Gpu`


def sized(checkpoint: Checkpoint) -> Checkpoint:
    if not REHEARSAL:
        return checkpoint
    spec, acting = replace(checkpoint.model, width=16, n_layers=2, context=2), checkpoint.acting
    if isinstance(spec, TrajectorySpec):
        spec = replace(spec, state_shape=(1,), n_actions=1, bins=4, n_layers=1)
        search = replace(acting.search, beam_width=2, horizon=1, history=1, replan_every=1)
        acting = replace(acting, search=search)
    elif spec.convs:
        spec = replace(spec, state_shape=(2, 4, 4), convs=(ConvLayer(4, 2, 2),))
    return untrained(spec, acting)


def at_most(full: int, tiny: int) -> int:
    """A count, which a rehearsal cuts to `tiny`."""
    return min(full, tiny) if REHEARSAL else full
