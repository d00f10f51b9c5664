"""GTrXL as users run it today: eagerly on its stored inputs, or exported with a KV cache."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.harness import Contender
from benchmarks.peers.runtimes import Graphs, exported_graphs, torch_graph
from benchmarks.peers.trimmed import Graph
from fastdt.checkpoint import Checkpoint
from fastdt.models import DecisionTransformer
from fastdt.models.layers import Block
from fastdt.models.long_memory import sinusoids
from fastdt.spec import ModelSpec


def _gated(block: Block, x: Tensor, mixed: Tensor) -> Tensor:
    """The rest of a block after its attention. x: [1, D]"""
    x = block.attention_gate(x, block.attention_out(mixed.reshape(1, -1)).relu())
    return block.mlp_gate(x, block.mlp_out(block.mlp_in(block.mlp_norm(x)).relu()).relu())


class Reprojecting:
    """Stores each layer's inputs, and projects them and the positions anew for every action.

    So do Transformer-XL's own code and DI-engine's GTrXL. Only the newest token gets a query.
    """

    def __init__(self, checkpoint: Checkpoint, threads: int, device: str = "cpu") -> None:
        self.model = DecisionTransformer.from_checkpoint(checkpoint).to(device)
        self.threads, self.device, spec = threads, device, checkpoint.model
        self.memories = [torch.zeros(0, spec.width, device=device)] * spec.n_layers
        distances = torch.arange(spec.context).flip(0)
        self.positions = sinusoids(distances, spec.width).float().to(device)

    @torch.inference_mode()
    def act(self, obs: NDArray[Any], reward: Any) -> NDArray[Any]:
        if torch.get_num_threads() != self.threads:
            torch.set_num_threads(self.threads)
        model, spec = self.model, self.model.spec
        x = model.embed_state.project(torch.tensor(obs[None], dtype=torch.float32).to(self.device))
        for layer, block in enumerate(model.blocks):
            seen = self.memories[layer] = torch.cat([self.memories[layer][1 - spec.context :], x])
            normed, relative = block.attention_norm(seen), block.positions
            weights, biases = (p.tensor_split([spec.width]) for p in block.qkv.parameters())
            query = functional.linear(normed[-1], weights[0], biases[0]).view(spec.n_heads, 1, -1)
            both = functional.linear(normed, weights[1], biases[1])
            keys, values = both.view(len(seen), 2, spec.n_heads, -1).permute(1, 2, 0, 3)
            by_distance = relative.project(self.positions[-len(seen) :])
            by_distance = by_distance.view(len(seen), spec.n_heads, -1).permute(1, 2, 0)
            scores = (query + relative.content_bias[:, None]) @ keys.mT
            scores += (query + relative.position_bias[:, None]) @ by_distance
            x = _gated(block, x, (scores / math.sqrt(query.shape[-1])).softmax(-1) @ values)
        return model.head(model.final_norm(x))[0].cpu().numpy()


class CachedStep(nn.Module):
    """One step. It only reads its ring buffers of keys and values, so they are never copied."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.model = DecisionTransformer.from_checkpoint(checkpoint).requires_grad_(False)
        spec = checkpoint.model
        table = sinusoids(torch.arange(spec.context), spec.width).float()
        by_distance = (block.positions.project(table) for block in self.model.blocks)
        self.by_distance = nn.ParameterList(  # [heads, size, distances], projected once
            keys.T.unflatten(0, (spec.n_heads, -1)).contiguous() for keys in by_distance
        )
        self.requires_grad_(False).eval()

    def forward(
        self,
        state: Tensor,  # [1, size]
        distances: Tensor,  # [slots + 1]: of each slot, then 0 for the new token
        mask: Tensor,  # [slots + 1]: minus infinity where a slot is empty
        *caches: Tensor,  # each layer's keys [heads, size, slots] and values [heads, slots, size]
    ) -> tuple[Tensor, Tensor]:
        """The outputs, and the new keys and values [layers, 2, heads, 1, size]."""
        model, added = self.model, []
        x, size = model.embed_state.project(state), model.spec.width // model.spec.n_heads
        for layer, block in enumerate(model.blocks):
            qkv = block.qkv(block.attention_norm(x)).view(3, -1, 1, size)
            query, key, value = qkv
            content = query + block.positions.content_bias[:, None]
            scores = torch.cat([content @ caches[2 * layer], (content * key).sum(-1, True)], -1)
            relative = (query + block.positions.position_bias[:, None]) @ self.by_distance[layer]
            scores = scores + relative.index_select(-1, distances)
            weights = (scores / math.sqrt(size) + mask).softmax(-1)
            x = _gated(
                block, x, weights[..., :-1] @ caches[2 * layer + 1] + weights[..., -1:] * value
            )
            added.append(qkv[1:])
        return model.head(model.final_norm(x))[0], torch.stack(added)


class RingLoop:
    """Keeps a `CachedStep`'s inputs, in the same arrays from step to step."""

    def __init__(self, spec: ModelSpec, graph: Graph | None = None) -> None:
        self.graph, self.step, n_slots = graph, 0, spec.context - 1
        heads, size = (spec.n_layers, spec.n_heads), spec.width // spec.n_heads
        self.keys = np.zeros((*heads, size, n_slots), np.float32)
        self.values = np.zeros((*heads, n_slots, size), np.float32)
        self.inputs = [
            np.zeros((1, spec.state_size), np.float32),
            np.zeros(n_slots + 1, np.int64),
            np.append(np.full(n_slots, -np.inf), 0).astype(np.float32),
            *(cache for pair in zip(self.keys, self.values, strict=True) for cache in pair),
        ]

    def act(self, obs: NDArray[Any], reward: Any) -> NDArray[Any]:
        assert self.graph is not None
        state, distances, mask = self.inputs[:3]
        n_slots = len(mask) - 1
        state[0], slot = obs, self.step % n_slots
        distances[:-1] = (slot - 1 - np.arange(n_slots)) % n_slots + 1
        outputs, added = self.graph(self.inputs)
        self.keys[..., slot], self.values[:, :, slot] = added[:, 0, :, 0], added[:, 1, :, 0]
        mask[slot] = 0
        self.step += 1
        return outputs.copy()


def cached_graphs(checkpoint: Checkpoint, cores: int) -> Graphs:
    """Every set-up of a `CachedStep` that might be a runtime's fastest."""
    module = CachedStep(checkpoint)
    example = tuple(map(torch.from_numpy, RingLoop(checkpoint.model).inputs))
    return exported_graphs(module, example, cores, narrow=True) | {
        Contender("eager, KV cache", f"threads={n}"): torch_graph(module, n)
        for n in range(1, cores + 1)
    }
