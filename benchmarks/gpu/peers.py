"""What a user could run on a GPU instead, each with its window kept there, in float32.

They keep PyTorch's defaults, under which convolutions, though not products, may use TF32.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from benchmarks.peers.gtrxl import CachedStep, RingLoop
from benchmarks.peers.runtimes import TransformersBackbone
from benchmarks.peers.trimmed import Trimmed, window_inputs
from fastdt.checkpoint import Checkpoint
from fastdt.engines.cuda.gpu import Gpu


def capture_graph(gpu: Gpu, work: Callable[[], None]) -> Callable[[], None]:
    """The graph is launched through the driver, as fastdt's are. PyTorch's replay is slower."""
    return partial(gpu.run, gpu.capture(work))


class ResidentWindow:
    """A peer's `act`. As `WindowLoop`, but only the newest step is copied to the GPU."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        num_envs: int | None,
        model: Trimmed,
        gpu: Gpu,
        compiled: bool = False,
        captured: bool = False,
    ) -> None:
        self.spec, self.acting, self.gpu = checkpoint.model, checkpoint.acting, gpu
        self.rows, n = slice(None) if num_envs else 0, num_envs or 1
        self.mean = np.array(self.acting.state_mean, np.float32)
        self.inverse_std = 1 / np.array(self.acting.state_std, np.float32)
        self.return_to_go, self.timestep = self.acting.target_return, 0
        self.slide = torch.compile(self._slide, dynamic=False) if compiled else self._slide
        with gpu.working():
            self.model = model.to(gpu.device)
            self.returns, self.past_states, _, self.actions, self.timesteps = (
                torch.from_numpy(x).to(gpu.device) for x in window_inputs(checkpoint, num_envs)
            )
            self.inputs = gpu.pinned((n, 2 + self.spec.state_size), torch.float32)
            self.result = gpu.pinned((n, self.spec.n_actions), torch.float32)
            self.step = capture_graph(gpu, self._step) if captured else self._step_and_wait
        self.host_inputs, self.host_result = self.inputs.numpy(), self.result.numpy()

    def act(self, obs: NDArray[Any], reward: Any) -> Any:
        if self.timestep:
            self.return_to_go = self.return_to_go - reward
        inputs = self.host_inputs
        inputs[:, 0] = self.return_to_go / self.acting.return_scale
        inputs[:, 1] = min(self.timestep, self.spec.n_timesteps - 1)
        inputs[:, 2:] = (obs.reshape(len(inputs), -1) - self.mean) * self.inverse_std
        self.timestep += 1
        self.step()
        action = self.host_result[self.rows]
        return action.argmax(-1) if self.spec.head == "categorical" else action.copy()

    def _step_and_wait(self) -> None:
        self._step()
        torch.cuda.synchronize()

    @torch.no_grad()
    def _step(self) -> None:
        action = self.slide(self.inputs.to(self.gpu.device, non_blocking=True))
        self.result.copy_(action, non_blocking=True)

    def _slide(self, inputs: Tensor) -> Tensor:
        def push(window: Tensor, newest: Tensor) -> None:
            window.copy_(torch.cat([window[:, 1:], newest], 1))

        push(self.returns, inputs[:, None, :1])
        push(self.timesteps, inputs[:, 1:2].long())
        state = inputs[:, None, 2:].unflatten(2, self.spec.state_shape)
        action, encoded = self.model(
            self.returns, self.past_states, state, self.actions, self.timesteps
        )
        taken = action
        if self.spec.head == "categorical":
            taken = (action == action.amax(1, keepdim=True)).float()
        push(self.past_states, encoded)
        push(self.actions[:, :-1], taken[:, None])
        return action


class ResidentRings:
    """As `RingLoop`, with the KV cache on the GPU and the whole step in one CUDA graph."""

    def __init__(self, checkpoint: Checkpoint, gpu: Gpu, compiled: bool = False) -> None:
        spec, self.gpu, host = checkpoint.model, gpu, RingLoop(checkpoint.model)
        with gpu.working():
            model = CachedStep(checkpoint).to(gpu.device)
            self.model = torch.compile(model, dynamic=False) if compiled else model
            self.keys, self.values = (
                torch.from_numpy(x).to(gpu.device) for x in (host.keys, host.values)
            )
            self.slots = torch.arange(spec.context - 1, device=gpu.device)
            self.timestep = self.slots.new_zeros(1)
            self.inputs = gpu.pinned((1, spec.state_size), torch.float32)
            self.result = gpu.pinned((spec.n_outputs,), torch.float32)
            self.step = capture_graph(gpu, self._step)
            self.timestep.zero_()  # the capture took a step
        self.host_inputs, self.host_result = self.inputs.numpy(), self.result.numpy()

    def act(self, obs: NDArray[Any], reward: Any) -> NDArray[Any]:
        self.host_inputs[0] = obs
        self.step()
        return self.host_result.copy()

    def _step(self) -> None:
        slot = self.timestep % len(self.slots)
        distances = functional.pad((slot - 1 - self.slots) % len(self.slots) + 1, (0, 1))
        mask = (distances <= self.timestep).float().log()
        caches = (cache for pair in zip(self.keys, self.values, strict=True) for cache in pair)
        state = self.inputs.to(self.gpu.device, non_blocking=True)
        outputs, added = self.model(state, distances, mask, *caches)
        self.result.copy_(outputs, non_blocking=True)
        self.keys.index_copy_(3, slot, added[:, 0].mT)
        self.values.index_copy_(2, slot, added[:, 1])
        self.timestep += 1


def gpu_peers(checkpoint: Checkpoint, num_envs: int | None) -> Iterator[tuple[str, ResidentWindow]]:
    def peer(model: Trimmed, **options: bool) -> ResidentWindow:
        return ResidentWindow(checkpoint, num_envs, model, Gpu("cuda"), **options)

    torch.compiler.reset()
    yield "transformers", peer(TransformersBackbone(checkpoint))
    yield "torch.compile", peer(Trimmed(checkpoint), compiled=True)
    for attention, fused in {"fused": True, "plain": False}.items():
        model = Trimmed(checkpoint, fused_attention=fused)
        yield f"compiled graph, {attention} attention", peer(model, compiled=True, captured=True)
