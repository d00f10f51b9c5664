"""Models with the layer names and calls of the codebases that cannot be installed.

benchmarks/speed/accelerate.py makes the same comparison on clones of the real ones.
"""

import torch
from torch import distributions, nn
from torch.nn import functional

from support.loops import padded_to

N_TIMESTEPS = 100


def holder(**parts):
    module = nn.Module()
    for name, part in parts.items():
        setattr(module, name, part)
    return module


def linears(width, *names):
    return {name: nn.Linear(width, width) for name in names}


def norms(width, *names):
    return {name: nn.LayerNorm(width) for name in names}


def mlp(width):
    return nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))


def attend(x, n_heads, query, key, value, out):
    parts = (f(x).unflatten(-1, (n_heads, -1)).transpose(1, 2) for f in (query, key, value))
    mixed = functional.scaled_dot_product_attention(*parts, is_causal=True)
    return out(mixed.transpose(1, 2).flatten(2))


def interleave(*tokens, time=None):
    stacked = torch.stack(tokens, 2)
    return (stacked if time is None else stacked + time[:, :, None]).flatten(1, 2)


class NoPositions(nn.Module):
    def forward(self, _):
        return torch.zeros(())


class Predictor(nn.Module):
    def __init__(self, sizes, action_tanh=True):
        super().__init__()
        width = sizes.width
        self.embed_timestep = nn.Embedding(N_TIMESTEPS, width)
        self.embed_state = nn.Linear(sizes.state, width)
        self.embed_action = nn.Linear(sizes.actions, width)
        self.embed_ln = nn.LayerNorm(width)
        self.predict_state = nn.Linear(width, sizes.state)
        self.predict_action = nn.Sequential(
            nn.Linear(width, sizes.actions), *[nn.Tanh()] * action_tanh
        )

    def tokens(self, returns, states, actions, time):
        embedded = returns, self.embed_state(states), self.embed_action(actions)
        return self.embed_ln(interleave(*embedded, time=time))

    def heads(self, x, predict_return):
        at_states, at_actions = x[:, 1::3], x[:, 2::3]
        actions = self.predict_action(at_states)
        return self.predict_state(at_actions), actions, predict_return(at_actions)


class Gpt2Predictor(Predictor):
    def __init__(self, sizes, action_tanh=True, **options):
        from transformers import GPT2Config, GPT2Model

        super().__init__(sizes, action_tanh)
        shape = {"n_embd": sizes.width, "n_layer": sizes.layers, "n_head": sizes.heads}
        self.transformer = GPT2Model(GPT2Config(vocab_size=1, **shape, **options))
        self.transformer.wpe = NoPositions()
        self.embed_return = nn.Linear(1, sizes.width)
        self.predict_return = nn.Linear(sizes.width, 1)
        self.max_length = sizes.context

    def predict(self, states, actions, returns, time, mask):
        x = self.tokens(self.embed_return(returns), states, actions, time)
        mask = None if mask is None else mask.repeat_interleave(3, 1)
        x = self.transformer(inputs_embeds=x, attention_mask=mask).last_hidden_state
        return self.heads(x, self.predict_return)

    def window(self, n_rows, context, *histories):
        """Cropped and padded states, actions, returns and timesteps, and their mask."""
        sizes = self.embed_state.in_features, self.embed_action.in_features, 1, 1
        *floats, timesteps = (
            x.reshape(n_rows, -1, size)[:, -(context or 0) :]
            for x, size in zip(histories, sizes, strict=True)
        )
        window = [*(x.float() for x in floats), timesteps[..., 0], timesteps[..., 0] * 0 + 1]
        return padded_to(self.max_length or timesteps.shape[1], window)


class KzlGym(Gpt2Predictor):
    def forward(self, states, actions, rewards, returns_to_go, timesteps, attention_mask=None):
        time = self.embed_timestep(timesteps)
        return self.predict(states, actions, returns_to_go, time, attention_mask)

    def get_action(self, states, actions, rewards, returns_to_go, timesteps):
        states, actions, *rest = self.window(
            1, self.max_length, states, actions, returns_to_go, timesteps
        )
        return self.forward(states, actions, None, *rest)[1][0, -1]


class Squashed(distributions.TransformedDistribution):
    def __init__(self, loc, std):
        super().__init__(distributions.Normal(loc, std), distributions.TanhTransform())

    @property
    def mean(self):
        return self.base_dist.mean.tanh()


class GaussianHead(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.mu, self.log_std = (nn.Linear(sizes.width, sizes.actions) for _ in range(2))
        self.log_std_bounds = [-3.0, 1.0]

    def forward(self, x):
        low, high = self.log_std_bounds
        log_std = low + (high - low) * (2 * self.log_std(x)).sigmoid()
        return Squashed(self.mu(x), log_std.exp())


class OnlineDt(Gpt2Predictor):
    def __init__(self, sizes, stochastic_policy=True, ordering=0):
        super().__init__(sizes)
        self.stochastic_policy, self.ordering = stochastic_policy, ordering
        self.eval_context_length = 5
        if stochastic_policy:
            self.predict_action = GaussianHead(sizes)
        if ordering:
            self.embed_ordering = nn.Embedding(N_TIMESTEPS, sizes.width)

    def forward(
        self, states, actions, rewards, returns_to_go, timesteps, ordering, padding_mask=None
    ):
        time = self.embed_ordering(timesteps) if self.ordering else None
        return self.predict(states, actions, returns_to_go, time, padding_mask)

    def get_predictions(self, states, actions, rewards, returns_to_go, timesteps, num_envs=1):
        *window, mask = self.window(
            num_envs, self.eval_context_length, states, actions, returns_to_go, timesteps
        )
        states, actions, returns = self.forward(*window[:2], None, *window[2:], None, mask)
        if not self.stochastic_policy:
            actions = self.clamp_action(actions[:, -1])
        return states[:, -1], actions, returns[:, -1]

    def clamp_action(self, action):
        return action.clamp(-0.4, 0.4)


class MinDt(Predictor):
    def __init__(self, sizes):
        super().__init__(sizes)
        width, n_tokens = sizes.width, 3 * sizes.context
        self.embed_rtg, self.predict_rtg = nn.Linear(1, width), nn.Linear(width, 1)
        self.transformer = nn.Sequential()
        for _ in range(sizes.layers):
            maps = linears(width, "q_net", "k_net", "v_net", "proj_net")
            attention = holder(n_heads=sizes.heads, **maps)
            attention.register_buffer("mask", torch.ones(1, 1, n_tokens, n_tokens).tril())
            block = holder(attention=attention, mlp=mlp(width), **norms(width, "ln1", "ln2"))
            self.transformer.append(block)

    def forward(self, timesteps, states, actions, returns_to_go):
        time = self.embed_timestep(timesteps)
        x = self.tokens(self.embed_rtg(returns_to_go), states, actions, time)
        for block in self.transformer:
            x = block.ln1(x + attend(x, block.attention.n_heads, *block.attention.children()))
            x = block.ln2(x + block.mlp(x))
        return self.heads(x, self.predict_rtg)


class Corl(nn.Module):
    def __init__(self, sizes, max_action=1.0):
        super().__init__()
        width, n_tokens = sizes.width, 3 * sizes.context
        self.max_action, self.timestep_emb = max_action, nn.Embedding(N_TIMESTEPS, width)
        self.return_emb, self.state_emb, self.action_emb = (
            nn.Linear(size, width) for size in (1, sizes.state, sizes.actions)
        )
        self.emb_norm, self.out_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.action_head = nn.Sequential(nn.Linear(width, sizes.actions), nn.Tanh())
        self.blocks = nn.ModuleList()
        for _ in range(sizes.layers):
            attention = nn.MultiheadAttention(width, sizes.heads, batch_first=True)
            block = holder(attention=attention, mlp=mlp(width), **norms(width, "norm1", "norm2"))
            block.register_buffer("causal_mask", torch.ones(n_tokens, n_tokens).triu(1).bool())
            self.blocks.append(block)

    def forward(self, states, actions, returns_to_go, time_steps, padding_mask=None):
        returns, time = self.return_emb(returns_to_go[..., None]), self.timestep_emb(time_steps)
        x = interleave(returns, self.state_emb(states), self.action_emb(actions), time=time)
        x, n = self.emb_norm(x), x.shape[1]
        hidden = None if padding_mask is None else padding_mask.repeat_interleave(3, 1)
        for block in self.blocks:
            y = block.norm1(x)
            x = x + block.attention(y, y, y, hidden, False, block.causal_mask[:n, :n])[0]
            x = x + block.mlp(block.norm2(x))
        return self.max_action * self.action_head(self.out_norm(x[:, 1::3]))


class KzlAtari(nn.Module):
    def __init__(self, sizes, model_type="reward_conditioned"):
        super().__init__()
        width, self.model_type = sizes.width, model_type
        self.pos_emb = nn.Parameter(torch.zeros(1, 3 * sizes.context + 1, width))
        self.global_pos_emb = nn.Parameter(torch.zeros(1, N_TIMESTEPS, width))
        convs = (4, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)
        layers = [layer for shape in convs for layer in (nn.Conv2d(*shape), nn.ReLU())]
        self.state_encoder = nn.Sequential(*layers, nn.Flatten(), nn.Linear(3136, width))
        self.ret_emb = nn.Sequential(nn.Linear(1, width))
        self.action_embeddings = nn.Sequential(nn.Embedding(sizes.actions, width))
        self.ln_f, self.head = nn.LayerNorm(width), nn.Linear(width, sizes.actions, bias=False)
        self.blocks = nn.Sequential()
        for _ in range(sizes.layers):
            attn = holder(n_head=sizes.heads, **linears(width, "query", "key", "value", "proj"))
            self.blocks.append(holder(attn=attn, mlp=mlp(width), **norms(width, "ln1", "ln2")))

    def forward(self, states, actions, targets=None, rtgs=None, timesteps=None):
        n_rows, n_steps = states.shape[:2]
        choices = torch.zeros(n_rows, n_steps, dtype=torch.long)
        if n_steps > 1:
            choices[:, :-1] = actions[:, 1 - n_steps :, 0]
        frames = self.state_encoder(states.reshape(-1, 4, 84, 84).float())
        tokens = [frames.unflatten(0, (n_rows, n_steps)), self.action_embeddings(choices)]
        if self.model_type != "naive":
            tokens.insert(0, self.ret_emb(rtgs.float()))
        x = interleave(*tokens).tanh()
        x = x + self.pos_emb[:, : x.shape[1]] + self.global_pos_emb[0, timesteps[:, 0]]
        for block in self.blocks:
            x = x + attend(block.ln1(x), block.attn.n_head, *block.attn.children())
            x = x + block.mlp(block.ln2(x))
        return self.head(self.ln_f(x[:, len(tokens) - 2 :: len(tokens)])), None
