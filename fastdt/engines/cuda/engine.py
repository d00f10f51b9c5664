"""Steps environments from host arrays: one graph replay, between pinned buffers."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch.cuda import CUDAGraph

from fastdt._engine import GraphEngine
from fastdt.checkpoint import Checkpoint
from fastdt.compiler import compile_policy
from fastdt.compiler.ops import AddPosition, Position
from fastdt.engines import EngineOptions
from fastdt.engines.cuda.episodes import DeviceEpisodes
from fastdt.engines.cuda.gpu import Gpu, batch_sizes
from fastdt.engines.cuda.network import PolicyNetwork
from fastdt_kernels.upload import upload

# Up to this many values cross the bus sooner when a kernel addresses them than as a copy.
_MAX_ADDRESSED_VALUES = 1024


class _Graphs(NamedTuple):
    step: CUDAGraph
    rebuild_next: CUDAGraph | None = None  # for the rows of the last step
    rebuild_given: CUDAGraph | None = None  # for the rows in the pinned buffer


class _GraphMemory(NamedTuple):
    """All that the raw graph handles point into. The C++ engine holds it while it may run them."""

    gpu: Gpu
    graphs: dict[int, _Graphs]
    network: PolicyNetwork
    last_steps: torch.Tensor


class CudaEngine:
    def __init__(self, checkpoint: Checkpoint, options: EngineOptions, gpu: Gpu) -> None:
        self.checkpoint, self.options, self.gpu = checkpoint, options, gpu
        program = compile_policy(checkpoint.model, checkpoint.weights, fewest_ops=True)
        n = options.num_envs
        # A call with `env_ids` takes the smallest graph that fits, and masks the spare rows.
        self.batch_sizes = batch_sizes(n)
        with gpu.working():
            self.network = PolicyNetwork(program, n, gpu.device, getattr(torch, options.precision))
            self._host = (
                gpu.pinned((2, n), torch.int64).fill_(-1),
                gpu.pinned((n, program.n_inputs), torch.float32),
                gpu.pinned((n, program.outputs.width), torch.float32),
            )
            # A rebuild reads the steps from here, since by then the host may be writing the next.
            self._last_steps = torch.full((2, n), -1, dtype=torch.int64, device=gpu.device)
            # Largest first, so that the others fit in its scratch memory.
            graphs = {size: self._capture(size) for size in self.batch_sizes[::-1]}
        self.kernels = self.network.kernels
        handles = [
            (size, *(graph.raw_cuda_graph_exec() if graph else 0 for graph in graphs[size]))
            for size in self.batch_sizes
        ]
        steps, inputs, outputs = (x.numpy() for x in self._host)
        padded = program.padding is not None
        tokens_move = padded or any(
            isinstance(op, AddPosition | Position) for op in program.window.ops
        )
        filling_steps = 0 if tokens_move else program.context - 1
        memory = _GraphMemory(gpu, graphs, self.network, self._last_steps)
        self.native = GraphEngine.create(
            gpu.native, steps, inputs, outputs, handles, filling_steps, padded, memory
        )
        self.step, self.prepare = self.native.step, self.native.prepare
        self.episodes = DeviceEpisodes(checkpoint, options, gpu, self.network)

    def refill(self, checkpoint: Checkpoint) -> bool:
        """Overwrites the weights and keeps the graphs, if the program is otherwise the same."""
        program = compile_policy(checkpoint.model, checkpoint.weights, fewest_ops=True)
        with self.gpu.working():  # behind any rebuild that still reads the old ones
            if not self.network.refill(program):
                return False
        self.native.forget()
        old, self.checkpoint = self.checkpoint.acting, checkpoint
        # The graphs for CUDA tensors hold the units, though not the target.
        if replace(checkpoint.acting, target_return=old.target_return) != old:
            self.episodes = DeviceEpisodes(checkpoint, self.options, self.gpu, self.network)
        return True

    def _capture(self, size: int) -> _Graphs:
        network, gpu = self.network, self.gpu
        steps, inputs, outputs = self._host[0], self._host[1][:size], self._host[2][:size]
        last_steps = self._last_steps[:, :size]

        def step() -> None:
            addressed = network.reads_inputs_once and inputs.numel() <= _MAX_ADDRESSED_VALUES
            given = inputs if addressed else upload(inputs, gpu.device)
            if outputs.numel() <= _MAX_ADDRESSED_VALUES:
                network.step(steps[:, :size], given, outputs, steps_copy=last_steps)
            else:
                self._last_steps.copy_(steps, non_blocking=True)
                results = given.new_empty(outputs.shape, device=gpu.device)
                network.step(last_steps, given, results)
                outputs.copy_(results, non_blocking=True)

        def rebuild_given() -> None:
            self._last_steps.copy_(steps, non_blocking=True)
            network.rebuild(last_steps)

        graphs = _Graphs(gpu.capture(step))
        if network.rebuilds:
            graphs = graphs._replace(rebuild_given=gpu.capture(rebuild_given))
        if network.rebuilds and self.options.background:
            graphs = graphs._replace(rebuild_next=gpu.capture(lambda: network.rebuild(last_steps)))
        return graphs
