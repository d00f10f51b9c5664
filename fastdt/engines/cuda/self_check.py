"""The check at load. Drivers, compilers and GPUs vary, and no wrong action may reach a robot."""

import numpy as np
import torch
from numpy.typing import NDArray

from fastdt.bins import EMPTY_LOGIT
from fastdt.checkpoint import Checkpoint
from fastdt.engines import EngineOptions
from fastdt.engines.cuda.engine import CudaEngine
from fastdt.engines.cuda.tokens import CudaTokenEngine
from fastdt.engines.reference import ReferenceEngine, create_reference_engine, model_arguments
from fastdt.engines.tokens import Prefix
from fastdt.models import DecisionTransformer
from fastdt.models.trajectory_transformer import TrajectoryTransformer
from fastdt.spec import ModelSpec, PolicySpec, TrajectorySpec

# As a share of the largest output, or of 1. Float32's is far above rounding, and below what a stale
# cache or a TF32 product does to a trained model.
_TOLERANCES = {"float32": 1e-4, "float16": 2e-2, "bfloat16": 1e-1}
_SEGMENT_TOKENS = 512  # the scores of a whole long memory at once would take gigabytes


def check_against_reference(engine: CudaEngine) -> None:
    """Plays every captured batch size until its window has slid, and into a second episode."""
    model, options = engine.checkpoint.model, engine.options
    n_steps, n_episodes = model.context + 2, min(options.num_envs, 2)
    shape = (n_steps, n_episodes, engine.network.program.n_inputs)
    inputs = _random_inputs(model, shape)

    checked = [step for step in range(n_steps) if step < 2 or step >= model.context - 1]
    reference = _reference_outputs
    if isinstance(model, ModelSpec):  # these are in float64, which no matmul precision lowers
        reference = _sliding_outputs if model.attention == "sliding" else _window_outputs
    with torch.device("cpu"), torch.autocast("cpu", enabled=False):
        expected = dict(zip(checked, reference(engine.checkpoint, inputs, checked), strict=True))

    for size in engine.batch_sizes:
        env_ids = np.arange(options.num_envs)[::-1][:size]  # so that the last cache row is used
        episodes = np.arange(size) % n_episodes
        for step in (*range(n_steps), 0):
            outputs = engine.step(env_ids, np.full(size, step), inputs[step, episodes])
            if step in expected:
                where = f"at step {step} with {size} rows"
                _compare(outputs, expected[step][episodes], engine.kernels, options, where)
    engine.native.forget()


def _random_inputs(model: PolicySpec, shape: tuple[int, int, int]) -> NDArray[np.float32]:
    """[T, episodes, n_inputs]. A traced model may take one as an index, or take its logarithm."""
    rng, n_actions = np.random.default_rng(0), model.n_actions
    inputs = rng.uniform(-1 if isinstance(model, ModelSpec) else 0, 1, shape).astype(np.float32)
    if model.head == "categorical":
        inputs[..., :n_actions] = rng.integers(n_actions, size=(*shape[:2], 1)) == range(n_actions)
    first = n_actions + 1
    for part in model.state_parts if isinstance(model, ModelSpec) else ():
        if part.choices:
            inputs[..., first : first + part.size] = rng.integers(
                part.choices, size=(*shape[:2], part.size)
            )
        first += part.size
    inputs[0, :, :n_actions] = 0  # there is no last action yet
    return inputs


def check_beams(engine: CudaTokenEngine) -> None:
    """Grows a random tree at each captured batch size, ends it greedily, and checks two leaves."""
    spec, limits = engine.checkpoint.spec(TrajectorySpec), engine.limits
    rng = np.random.default_rng(0)
    per_step, n_beams = spec.tokens_per_step, engine.group_size * limits.n_beams
    n_steps = min((limits.prefix_tokens - spec.state_size) // per_step, spec.context - 1)
    prefix = rng.integers(spec.bins, size=n_steps * per_step + spec.state_size)
    room = spec.context * per_step + (per_step if spec.attention == "sliding" else -len(prefix))
    depth = min(limits.beam_tokens, room)
    model = TrajectoryTransformer.from_checkpoint(engine.checkpoint).double()
    for size in sorted({min(size, n_beams) for size in engine.batch_sizes}):
        parents, tokens = (rng.integers(high, size=(depth, size)) for high in (size, spec.bins))
        parents[0] = 0
        parents.sort()
        engine.extend_prefixes([Prefix(engine.options.num_envs - 1, 0, prefix)])
        for level in zip(parents[:-2], tokens[:-2], strict=True):
            engine.extend_beams(*level)
        tokens[-1:], logits = engine.extend_greedily(parents[-2], tokens[-2], 1)
        parents[-1], logits = np.arange(size), logits[[0, -1]]
        sequences, beams = np.tile(np.pad(prefix, (0, depth)), (2, 1)), np.array([0, -1])
        for back in range(1, depth + 1):
            sequences[:, -back], beams = tokens[-back, beams], parents[-back, beams]
        with torch.device("cpu"), torch.inference_mode():
            expected = model.next_logits(torch.from_numpy(sequences)).numpy()
        used = expected > EMPTY_LOGIT / 2
        _compare(logits[used], expected[used], engine.kernels, engine.options, f"with {size} beams")


def _compare(
    outputs: NDArray[np.floating],
    expected: NDArray[np.floating],
    kernels: str,
    options: EngineOptions,
    where: str,
) -> None:
    error = np.abs(outputs - expected).max()
    limit = _TOLERANCES[options.precision] * max(1, np.abs(expected).max())
    if not error <= limit:  # also if it is NaN
        hint = "" if options.precision == "float32" else "precision='float32' or "
        raise RuntimeError(
            f"the GPU engine ({kernels}, {options.precision}) differs from PyTorch by {error:.2g} "
            f"{where}, where the limit is {limit:.2g}, so it will not act; use {hint}device='cpu'"
        )


def _reference_outputs(
    checkpoint: Checkpoint, inputs: NDArray[np.float32], steps: list[int]
) -> NDArray[np.floating]:
    """inputs [T, episodes, n_inputs] -> [steps, episodes, n_outputs], for any kind of model."""
    n_episodes = inputs.shape[1]
    reference = create_reference_engine(checkpoint, EngineOptions("reference", n_episodes))
    outputs = [
        reference.step(np.arange(n_episodes), np.full(n_episodes, step), given).copy()
        for step, given in enumerate(inputs)
    ]
    return np.array(outputs)[steps]


def _window_outputs(
    checkpoint: Checkpoint, inputs: NDArray[np.float32], steps: list[int]
) -> NDArray[np.floating]:
    """The same for a `ModelSpec`, without computing the steps that are not wanted."""
    n_episodes, outputs = inputs.shape[1], []
    reference = ReferenceEngine(checkpoint, EngineOptions(num_envs=n_episodes), double=True)
    for step, given in enumerate(inputs):
        arguments = np.arange(n_episodes), np.full(n_episodes, step), given
        if step in steps:
            outputs.append(reference.step(*arguments))
        else:
            reference.remember(*arguments)
    return np.array(outputs)


@torch.inference_mode()
def _sliding_outputs(
    checkpoint: Checkpoint, inputs: NDArray[np.float32], steps: list[int]
) -> NDArray[np.floating]:
    """The same, from one pass over the episodes, rather than one for each step."""
    spec = checkpoint.spec(ModelSpec)
    model = DecisionTransformer.from_checkpoint(checkpoint).double()
    episodes = inputs.swapaxes(0, 1).astype(np.float64)
    timesteps = np.tile(np.arange(len(inputs)), (len(episodes), 1))
    tokens, _ = model.embed(*model_arguments(spec, episodes, timesteps))
    n_steps, memory, outputs = _SEGMENT_TOKENS // spec.tokens_per_step, None, []
    for i, segment in enumerate(tokens.split(n_steps * spec.tokens_per_step, 1)):
        features, memory = model.extend(
            segment, torch.from_numpy(timesteps[:, i * n_steps]), memory
        )
        outputs.append(model.all_heads(features))
    return torch.cat(outputs, 1).transpose(0, 1)[steps].numpy()
