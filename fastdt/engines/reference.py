"""Plain PyTorch behind the engines' interface."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastdt._util.memory import check_fits_in_memory
from fastdt.checkpoint import Checkpoint
from fastdt.compiler import compile_policy
from fastdt.compiler.evaluator import Evaluator
from fastdt.engines import Engine, EngineOptions
from fastdt.models import DecisionTransformer, Memory
from fastdt.spec import CompiledSpec, ModelSpec


def model_arguments(
    spec: ModelSpec, inputs: NDArray[np.floating], steps: NDArray[np.int64]
) -> tuple[Tensor, ...]:
    """From windows of `Engine.step`'s inputs. `steps` [n, T] are negative on padding."""
    last_actions, returns, states = torch.from_numpy(inputs).split(
        [spec.n_actions, 1, spec.state_size], -1
    )
    return (
        returns[..., 0],
        states.unflatten(-1, spec.state_shape),
        last_actions.roll(-1, 1),  # a step's action arrives with the next step
        torch.from_numpy(steps.clip(0)),
        torch.from_numpy(steps >= 0),
    )


class ReferenceEngine:
    """For `window` attention: runs the model on the whole window, for every action."""

    kernels = "pytorch"

    def __init__(
        self, checkpoint: Checkpoint, options: EngineOptions, double: bool = False
    ) -> None:
        self._model = DecisionTransformer.from_checkpoint(checkpoint)
        if double:
            self._model.double()
        spec = checkpoint.spec(ModelSpec)
        # Each environment's recent inputs, as a ring indexed by timestep.
        shape = (options.num_envs, spec.context, spec.n_actions + 1 + spec.state_size)
        self._history = np.zeros(shape, np.float64 if double else np.float32)

    def remember(
        self, env_ids: NDArray[np.int64], timesteps: NDArray[np.int64], inputs: NDArray[np.float32]
    ) -> None:
        """A step whose outputs are not wanted."""
        self._history[env_ids, timesteps % self._model.spec.context] = inputs

    @torch.inference_mode()
    def step(
        self, env_ids: NDArray[np.int64], timesteps: NDArray[np.int64], inputs: NDArray[np.float32]
    ) -> NDArray[np.float32]:
        spec = self._model.spec
        self.remember(env_ids, timesteps, inputs)
        length = min(spec.context, int(timesteps.max()) + 1)
        steps = timesteps[:, None] + np.arange(1 - length, 1)  # [n, T], negative on padding
        window = self._history[env_ids[:, None], steps % spec.context]
        window[steps < 0] = 0
        outputs = self._model(*model_arguments(spec, window, steps), all_heads=True)
        return outputs[:, -1].numpy()

    def prepare(self) -> None:
        """Nothing is cached, so there is nothing to prepare."""


class MemoryEngine:
    """Keeps each block's inputs, since a sliding model's history can be too long to run again."""

    kernels = "pytorch"

    def __init__(self, checkpoint: Checkpoint, options: EngineOptions) -> None:
        self._model = DecisionTransformer.from_checkpoint(checkpoint)
        spec = checkpoint.spec(ModelSpec)
        shapes = (spec.n_layers, (spec.context - 1) * spec.tokens_per_step), (2,)
        check_fits_in_memory(
            "the reference's memory", 8 * options.num_envs * math.prod(shapes[0]) * spec.width
        )
        # What precedes the even and the odd steps, so that one can be given again.
        self._memory = [torch.zeros(2, options.num_envs, *shape, spec.width) for shape in shapes]
        self._inputs = torch.zeros(2, options.num_envs, spec.n_actions + 1 + spec.state_size)

    @torch.inference_mode()
    def step(
        self, env_ids: NDArray[np.int64], timesteps: NDArray[np.int64], inputs: NDArray[np.float32]
    ) -> NDArray[np.float32]:
        envs, steps, spec = torch.tensor(env_ids), torch.tensor(timesteps), self._model.spec
        self._inputs[steps % 2, envs] = given = torch.tensor(inputs)
        actions, begun = given[:, : spec.n_actions], steps > 0
        for part in self._memory:
            part[0, envs[~begun]] = 0
        if spec.action_token and begun.any():  # the last step is only now complete
            self._extend(envs[begun], steps[begun] - 1, actions[begun], keep=True)
        return self._extend(envs, steps, actions, keep=not spec.action_token).numpy()

    def _extend(self, envs: Tensor, steps: Tensor, actions: Tensor, keep: bool) -> Tensor:
        model, spec = self._model, self._model.spec
        inputs = self._inputs[steps % 2, envs, None, spec.n_actions :]
        states = inputs[..., 1:].unflatten(-1, spec.state_shape)
        x, _ = model.embed(inputs[..., 0], states, actions[:, None], steps[:, None])
        before = Memory._make(part[steps % 2, envs] for part in self._memory)
        features, after = model.extend(x, steps, before)
        if keep:
            for part, new in zip(self._memory, after, strict=True):
                part[(steps + 1) % 2, envs] = new
        return model.all_heads(features[:, 0])

    def prepare(self) -> None:
        """A step leaves the memory ready for the next."""


class ProgramEngine:
    """For a traced model, whose PyTorch code is gone: evaluates its program in NumPy."""

    kernels = "numpy"

    def __init__(self, checkpoint: Checkpoint, options: EngineOptions) -> None:
        program = compile_policy(checkpoint.model, checkpoint.weights)
        self._episodes = [Evaluator(program) for _ in range(options.num_envs)]

    def step(
        self, env_ids: NDArray[np.int64], timesteps: NDArray[np.int64], inputs: NDArray[np.float32]
    ) -> NDArray[np.float32]:
        outputs = []
        for env, timestep, given in zip(env_ids, timesteps, inputs, strict=True):
            self._episodes[env].timestep = int(timestep) - 1
            outputs.append(self._episodes[env].step(given))
        return np.array(outputs, np.float32)

    def prepare(self) -> None:
        """Nothing is cached, so there is nothing to prepare."""


def create_reference_engine(checkpoint: Checkpoint, options: EngineOptions) -> Engine:
    if isinstance(checkpoint.model, CompiledSpec):
        return ProgramEngine(checkpoint, options)
    sliding = checkpoint.spec(ModelSpec).attention == "sliding"
    return (MemoryEngine if sliding else ReferenceEngine)(checkpoint, options)
