"""Checkpoints with random weights, for timing and for testing engines."""

import math

import numpy as np

from fastdt.bins import Bins
from fastdt.checkpoint import Checkpoint
from fastdt.spec import ActingSpec, PolicySpec, TrajectorySpec


def untrained(spec: PolicySpec, acting: ActingSpec, seed: int = 0) -> Checkpoint:
    """Dense weights that keep every layer's output near unit size, so that every input matters."""
    rng = np.random.default_rng(seed)
    weights = {}
    for name, shape in spec.weight_shapes().items():
        noise = rng.standard_normal(shape, np.float32)
        if ".bias" in name:
            weights[name] = 0.1 * noise
        elif name.endswith("norm.weight"):
            weights[name] = 1 + 0.1 * noise
        elif ".weight" in name:
            weights[name] = noise / math.sqrt(math.prod(shape[1:]))
        elif name.endswith(".spans"):
            weights[name] = rng.random(shape, np.float32)
        else:  # a table of embeddings
            weights[name] = 0.5 * noise
    if isinstance(spec, TrajectorySpec):
        steps = rng.standard_normal((20 * spec.bins, spec.tokens_per_step), np.float32)
        if spec.head == "categorical":
            steps[:, spec.state_size] = np.arange(len(steps)) % spec.n_actions
        weights |= Bins.fit(steps, spec.bins).weights()
    return Checkpoint(spec, acting, weights)
