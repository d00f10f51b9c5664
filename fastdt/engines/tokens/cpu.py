"""Sets up the C++ beam engine."""

import math

import numpy as np

from fastdt._engine import BeamEngine
from fastdt._util.instruction_set import instruction_set
from fastdt._util.memory import check_fits_in_memory
from fastdt.checkpoint import Checkpoint, Weights
from fastdt.compiler import compile_tokens
from fastdt.compiler.binary import encode
from fastdt.engines import EngineOptions
from fastdt.engines.tokens import Limits
from fastdt.spec import TrajectorySpec

_GROUP_BYTES = 64 << 20  # of beams. More environments at once would share nothing more.
_SEARCH_BYTES = 48  # that the search's own arrays take for each bin of each beam


def create_cpu_token_engine(
    checkpoint: Checkpoint, options: EngineOptions, limits: Limits
) -> BeamEngine:
    spec = checkpoint.spec(TrajectorySpec)
    window = spec.context * spec.tokens_per_step
    token_bytes = 2 * 4 * spec.n_layers * math.ceil(spec.width / 16) * 16
    beam_bytes = limits.beam_tokens * token_bytes + 2 * 4 * window + _SEARCH_BYTES * spec.bins
    group_size = min(max(_GROUP_BYTES // (limits.n_beams * beam_bytes), 1), options.num_envs)
    check_fits_in_memory(
        "the beams",
        group_size * limits.n_beams * beam_bytes
        + options.num_envs * (window + limits.prefix_tokens) * token_bytes,
        ": lower beam_width, samples, horizon or num_envs",
    )
    return BeamEngine.create(
        encode(compile_tokens(spec, _interleaved(spec, checkpoint.weights))),
        options.num_envs,
        group_size,
        *limits,
        options.threads,
        options.precision,
        instruction_set(),
    )


def _interleaved(spec: TrajectorySpec, weights: Weights) -> Weights:
    """The same model, with its heads' columns in the order of `PathQueries` in csrc/simd."""
    together = math.gcd(spec.n_heads, 4)
    order = (
        np.arange(spec.width).reshape(spec.n_heads // together, together, -1).swapaxes(1, 2).ravel()
    )
    rows = np.add.outer(np.arange(3) * spec.width, order).ravel()
    weights = dict(weights)
    for layer in range(spec.n_layers):
        for name in (f"blocks.{layer}.qkv.weight", f"blocks.{layer}.qkv.bias"):
            weights[name] = weights[name][rows]
        out = f"blocks.{layer}.attention_out.weight"
        weights[out] = weights[out][:, order]
    return weights
