"""The Decision Transformer (Chen et al., 2021), with the options of its later codebases."""

from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastdt.models.base import BaseTransformer, initialize_as_gpt2
from fastdt.models.layers import ACTIVATIONS, Block, StateEncoder, block_norm
from fastdt.models.long_memory import Recurrence
from fastdt.spec import EMBED_NORM_EPS, ModelSpec


def roll_rows(x: Tensor, shifts: Tensor) -> Tensor:
    """Rolls each row of x [B, N, D] along N by its own shift."""
    index = torch.arange(x.shape[1], device=x.device) - shifts[:, None]
    return x.take_along_dim(index[..., None] % x.shape[1], 1)


class Memory(NamedTuple):
    """What a segment of steps leaves for the next. No gradient flows into it."""

    inputs: Tensor  # [B, layers, tokens, D]: each block's, for up to `context` - 1 steps
    lstm: Tensor  # [B, 2, D]: the output and the cell, or zeros


class DecisionTransformer(BaseTransformer[ModelSpec]):
    """The specification of every engine. It works in model units: see `ActingSpec`."""

    spec_type = ModelSpec

    def __init__(self, spec: ModelSpec, dropout: float = 0.0) -> None:
        super().__init__(spec, dropout)
        shapes = spec.weight_shapes()

        def table(name: str) -> nn.Parameter | None:
            return nn.Parameter(0.02 * torch.randn(shapes[name])) if name in shapes else None

        self.embed_return = nn.Linear(1, spec.width) if spec.return_token else None
        self.embed_state = StateEncoder(spec)
        self.embed_action = nn.Linear(spec.n_actions, spec.width) if spec.action_token else None
        self.timesteps = table("timesteps")
        self.slots = table("slots")
        self.padding = table("padding")
        self.embed_norm = (
            nn.LayerNorm(spec.width, EMBED_NORM_EPS) if spec.embed_norm else nn.Identity()
        )
        self.blocks = nn.ModuleList(Block(spec) for _ in range(spec.n_layers))
        self.final_norm = block_norm(spec) if "final_norm.weight" in shapes else nn.Identity()
        self.recurrence = Recurrence(spec) if spec.lstm else None
        self.head = nn.Linear(shapes["head.weight"][1], spec.n_outputs)
        if not spec.gated:  # gates already keep a block near the identity
            initialize_as_gpt2(self.blocks)
        self.reward_head = (
            nn.Linear(self.head.in_features, spec.n_reward_outputs) if spec.reward_head else None
        )

    def forward(
        self,
        returns: Tensor,  # [B, T]
        states: Tensor,  # [B, T, *state_shape]
        actions: Tensor,  # [B, T, n_actions], one-hot if discrete; the last one is never read
        timesteps: Tensor,  # [B, T]
        mask: Tensor | None = None,  # [B, T], false on left padding
        *,
        all_heads: bool = False,
    ) -> Tensor:
        """The head's raw outputs at each state token [B, T, n_outputs], or those of `all_heads`.

        With `window` attention T is at most the context. With `sliding` it can be a whole episode.
        """
        spec, n_steps = self.spec, timesteps.shape[1]
        if spec.attention == "window" and n_steps > spec.context:
            raise ValueError(f"got {n_steps} steps, but the context is {spec.context}")
        x, mask = self.embed(returns, states, actions, timesteps, mask)
        at_states = self._state_tokens(x.shape[1] - n_steps * spec.tokens_per_step)
        features = x[:, at_states]
        if spec.n_layers:
            features = self.transform(x, mask, at_states)
        if self.recurrence is not None:  # The padding moves to the end, so the LSTM reads it last.
            n_padded = (~mask).sum(1)
            inputs = (roll_rows(each, -n_padded) for each in (x[:, at_states], features))
            features = roll_rows(self.recurrence(*inputs)[0], n_padded)
        return self.all_heads(features) if all_heads else self.head(features)

    def attention_maps(
        self,
        returns: Tensor,
        states: Tensor,
        actions: Tensor,
        timesteps: Tensor,
        mask: Tensor | None = None,
    ) -> Tensor:
        """For `forward`'s arguments: [B, layers, heads, N queries, N keys], without dropout.

        A step's tokens are its return-to-go, its state and its action, in that order.
        """
        x, mask = self.embed(returns, states, actions, timesteps, mask)
        visible, maps = self._visible(mask), []
        for block in self.blocks:
            maps.append(cast(Block, block).attention_weights(x, visible))
            x = block(x, visible)
        return torch.stack(maps, 1)

    def all_heads(self, features: Tensor) -> Tensor:
        """What an engine computes: [..., n_outputs + n_reward_outputs]."""
        if self.reward_head is None:
            return self.head(features)
        return torch.cat([self.head(features), self.reward_head(features)], -1)

    def embed(
        self,
        returns: Tensor,
        states: Tensor,
        actions: Tensor,
        timesteps: Tensor,
        mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The first block's input [B, N, D], and the mask of the steps that it covers."""
        tokens = [self.embed_state(states)]
        if self.embed_action is not None:
            tokens.append(self.embed_action(actions))
        if self.embed_return is not None:
            tokens.insert(0, self.embed_return(returns.unsqueeze(-1)))
        x = ACTIVATIONS[self.spec.embed_activation](torch.stack(tokens, 2))  # [B, T, tokens, D]
        if mask is None:
            mask = torch.ones_like(timesteps, dtype=torch.bool)
        return self._add_positions(x, timesteps, mask)

    def transform(self, x: Tensor, mask: Tensor, wanted: slice) -> Tensor:
        """The blocks and the final norm: what `embed` returns -> [B, N wanted, D]."""
        return self.final_norm(self.run_blocks(x, self._visible(mask), wanted))

    def extend(
        self, x: Tensor, first_timesteps: Tensor, memory: Memory | None = None
    ) -> tuple[Tensor, Memory]:
        """Runs a segment on the memory of the steps before it, for `sliding` attention.

        Each row holds consecutive steps of one episode. Whatever the memory holds from before that
        episode's start is ignored. Padding goes on the right, where nothing sees it.

        Args:
            x: [B, N, D], from `embed`.
            first_timesteps: [B]

        Returns:
            The head's input at each state token [B, T, features], and the next segment's memory.
        """
        spec, (n_rows, n_tokens, width) = self.spec, x.shape
        if spec.attention != "sliding":
            raise ValueError("only a model with attention='sliding' has a memory to extend")
        if memory is None:
            memory = Memory(
                x.new_zeros(n_rows, spec.n_layers, 0, width), x.new_zeros(n_rows, 2, width)
            )
        per_step, n_old = spec.tokens_per_step, memory.inputs.shape[2]
        steps = torch.arange(-n_old // per_step, n_tokens // per_step, device=x.device)
        visible = self._visible(first_timesteps[:, None] + steps >= 0)[:, :, n_old:]
        n_kept = min(n_old + n_tokens, (spec.context - 1) * per_step)
        kept = x.new_empty(n_rows, spec.n_layers, n_kept, width)
        at_states = self._state_tokens(0)
        embedded = x[:, at_states]
        for layer, block in enumerate(self.blocks):
            x = torch.cat([memory.inputs[:, layer], x], 1)
            kept[:, layer] = x[:, x.shape[1] - n_kept :].detach()
            x = block(x, visible, wanted=slice(n_old, None))
        features, state = self.final_norm(x[:, at_states]), memory.lstm
        if self.recurrence is not None:
            state = state * (first_timesteps > 0)[:, None, None]
            features, state = self.recurrence(embedded, features, state)
        return features, Memory(kept, state.detach())

    def _example_inputs(self, n_steps: int) -> tuple[Tensor, ...]:
        shapes = (), self.spec.state_shape, (self.spec.n_actions,)
        starts = torch.tensor([[0], [self.spec.n_timesteps // 2 + 1]])
        floats = (2 * torch.randn(2, n_steps, *shape) for shape in shapes)
        return *floats, starts + torch.arange(n_steps)

    def _state_tokens(self, first_token: int) -> slice:
        return slice(first_token + self.spec.return_token, None, self.spec.tokens_per_step)

    def _add_positions(self, x: Tensor, timesteps: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        spec = self.spec
        time = None
        if self.timesteps is not None:
            time = self.timesteps[timesteps.clamp(max=spec.n_timesteps - 1)].unsqueeze(2)
            if not spec.shared_timestep:
                x = x + time
        if self.padding is not None:
            missing = spec.window_steps - x.shape[1]
            real = functional.pad(mask, (missing, 0))
            x = functional.pad(x, (0, 0, 0, 0, missing, 0))
            x, mask = x.where(real[..., None, None], self.padding), torch.ones_like(real)
        if time is not None and spec.shared_timestep:
            x = x + time[:, -1:]
        if self.slots is None:
            return self.embed_norm(x).flatten(1, 2), mask

        slot = mask.cumsum(1) - 1  # [B, T]
        if spec.slots == "from_end":
            slot = slot + spec.window_steps - mask.sum(1, keepdim=True)
        rows = self.slots.unflatten(0, (-1, spec.tokens_per_step))[slot]
        x = self.embed_norm(x) + rows if spec.slots_after_norm else self.embed_norm(x + rows)
        return x.flatten(1, 2), mask

    def _visible(self, mask: Tensor) -> Tensor:
        """Which keys each query sees: [B, 1, N, N]."""
        token = torch.arange(mask.shape[1] * self.spec.tokens_per_step, device=mask.device)
        step = token // self.spec.tokens_per_step
        in_reach = (token[:, None] >= token) & (step[:, None] - step < self.spec.window_steps)
        # A padded token sees itself, so that no softmax is empty.
        return in_reach & (mask[:, None, None, step] | (token[:, None] == token))
