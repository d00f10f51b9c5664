"""Random Decision Transformers, composed from the parts that forks use, in varied coding styles.

Every model is called as `fastdt.trace` calls one: model(returns, states, actions, timesteps).
"""

import math
import random

import torch
from torch import nn
from torch.nn import functional

WIDTH, N_ACTIONS, N_TIMESTEPS, MAX_TOKENS = 16, 3, 64, 64


class Formula(nn.Module):
    """A function of some layers and then of its arguments."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ParameterList(layers)

    def forward(self, *args):
        return self.function(*self.layers, *args)


def table(*shape):
    return nn.Parameter(0.5 * torch.randn(shape))


def spelled_gelu(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


ACTIVATIONS = [
    *(torch.relu, torch.tanh, torch.sigmoid, torch.sin, functional.gelu, functional.silu),
    *(functional.mish, functional.elu, functional.leaky_relu, functional.softplus, spelled_gelu),
    lambda x: x * torch.sigmoid(1.702 * x),
    lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))),
    lambda x: torch.where(x > 0, x, 0.1 * x).clamp(-1, 2),
    lambda x: x.relu().square(),
]


def norm(rng, width=WIDTH):
    def by_hand(gain, bias, x):
        centred = x - x.mean(-1, keepdim=True)
        return centred / (x.var(-1, keepdim=True, unbiased=False) + 1e-3).sqrt() * (1 + gain) + bias

    def root_mean_square(gain, x):
        return (1 + gain) * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3)

    return rng.choice(
        [
            nn.LayerNorm(width, 1e-3),
            nn.LayerNorm(width, 1e-3, elementwise_affine=False),
            nn.RMSNorm(width, 1e-3),
            Formula(by_hand, table(width), table(width)),
            Formula(root_mean_square, table(width)),
        ]
    )


def linear(rng, n_inputs=WIDTH, n_outputs=WIDTH):
    plain, weight = nn.Linear(n_inputs, n_outputs), nn.Parameter(table(n_inputs, n_outputs) / 2)
    low_rank = table(n_inputs, 2), table(2, n_outputs)
    return rng.choice(
        [
            *(plain, plain, nn.Linear(n_inputs, n_outputs, bias=False)),
            Formula(lambda w, x: torch.einsum("...i,io->...o", x, w), weight),
            Formula(lambda base, a, b, x: base(x) + 0.2 * (x @ a @ b), plain, *low_rank),
        ]
    )


def mlp(rng):
    activation = rng.choice(ACTIVATIONS)

    def halves(both, down, x):
        gate, up = both(x).chunk(2, -1)
        return down(activation(gate) * up)

    up, gate, down = linear(rng, WIDTH, 24), linear(rng, WIDTH, 24), linear(rng, 24)
    return rng.choice(
        [
            Formula(lambda up, down, x: down(activation(up(x))), up, down),
            Formula(lambda gate, up, down, x: down(activation(gate(x)) * up(x)), gate, up, down),
            Formula(halves, linear(rng, WIDTH, 48), down),
        ]
    )


def visible(kind, n_tokens, per_step):
    query, key = torch.arange(n_tokens)[:, None], torch.arange(n_tokens)
    return {
        "causal": key <= query,
        "local": (key <= query) & (query - key < 4),
        "no actions": (key == query) | (key <= query) & (key % per_step != per_step - 1),
        "block": (key <= query)
        | (key // per_step == query // per_step) & (key % per_step < per_step - 1),
    }[kind]


def rotate(x, interleaved):
    """Rotary positions, for [B, heads, N, size]."""
    angles = torch.arange(x.shape[2])[:, None] * 100 ** -torch.linspace(0, 1, x.shape[3] // 2)
    if interleaved:
        even, odd = x[..., ::2], x[..., 1::2]
        pairs = even * angles.cos() - odd * angles.sin(), even * angles.sin() + odd * angles.cos()
        return torch.stack(pairs, -1).flatten(-2)
    first, second = x.chunk(2, -1)
    return x * angles.cos().repeat(1, 2) + torch.cat([-second, first], -1) * angles.sin().repeat(
        1, 2
    )


class Attention(nn.Module):
    def __init__(self, rng, per_step, masks):
        super().__init__()
        self.per_step, self.mask = per_step, rng.choice(masks)
        self.n_heads, self.size = rng.choice([(1, 16), (1, 8), (2, 8), (4, 4)])
        self.n_key_heads = rng.choice([self.n_heads, self.n_heads, max(self.n_heads // 2, 1)])
        self.style = rng.choice(["matmul", "einsum", "sdpa", "added"])
        self.rotary, self.alibi = rng.choice([None, None, True, False]), rng.random() < 0.2
        self.qkv = linear(rng, WIDTH, (self.n_heads + 2 * self.n_key_heads) * self.size)
        self.head_norm = norm(rng, self.size) if rng.random() < 0.25 else nn.Identity()
        self.out = linear(rng, self.n_heads * self.size)

    def forward(self, x):
        n_tokens, counts = x.shape[1], [self.n_heads, self.n_key_heads, self.n_key_heads]
        q, k, v = self.qkv(x).unflatten(-1, (-1, self.size)).transpose(1, 2).split(counts, 1)
        q, k = self.head_norm(q), self.head_norm(k)
        if self.rotary is not None:
            q, k = rotate(q, self.rotary), rotate(k, self.rotary)
        seen, slots = visible(self.mask, n_tokens, self.per_step), torch.arange(n_tokens)
        slopes = 0.1 * self.alibi * torch.arange(1, self.n_heads + 1)[:, None, None]
        bias = slopes * (slots - slots[:, None])
        if self.style == "sdpa":
            mask = bias.masked_fill(~seen, -math.inf) if self.alibi else seen
            options = (
                {"is_causal": True}
                if self.mask == "causal" and not self.alibi
                else {"attn_mask": mask}
            )
            mixed = functional.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)
            return self.out(mixed.transpose(1, 2).flatten(2))
        k, v = (each.repeat_interleave(self.n_heads // self.n_key_heads, 1) for each in (k, v))
        if self.style == "einsum":
            scores = torch.einsum("bhqd,bhkd->bhqk", q * self.size**-0.5, k) + bias
            weights = torch.where(seen, scores, -1e4).softmax(-1)
            return self.out(torch.einsum("bhqk,bhkd->bqhd", weights, v).flatten(2))
        scores = q @ k.transpose(-2, -1) / math.sqrt(self.size) + bias
        if self.style == "added":
            scores += (1 - seen.float()) * torch.finfo(torch.float32).min
        else:
            scores.masked_fill_(seen == 0, -math.inf)
        return self.out((scores.softmax(-1) @ v).permute(0, 2, 1, 3).reshape(len(x), n_tokens, -1))


def torch_layer(rng):
    def multi_head(layer, x):
        x, hidden = x.transpose(0, 1), ~visible("causal", x.shape[1], 1)
        return layer(x, x, x, attn_mask=hidden, need_weights=needs_weights)[0].transpose(0, 1)

    def encoder(layers, x):
        return layers(x, nn.Transformer.generate_square_subsequent_mask(x.shape[1]))

    needs_weights = rng.random() < 0.5
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 24, batch_first=True, norm_first=needs_weights)
    stack = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)
    return rng.choice(
        [Formula(multi_head, nn.MultiheadAttention(WIDTH, 2)), Formula(encoder, stack)]
    )


def convolution(rng):
    def padded_first(conv, x):
        return conv(functional.pad(x.mT, (conv.kernel_size[0] - 1, 0))).mT

    def cropped(conv, x):
        return conv(x.mT)[..., : x.shape[1]].mT

    groups, size = rng.choice([1, 2, WIDTH]), rng.choice([2, 4])
    return rng.choice(
        [
            Formula(padded_first, nn.Conv1d(WIDTH, WIDTH, size, groups=groups)),
            Formula(cropped, nn.Conv1d(WIDTH, WIDTH, size, groups=groups, padding=size - 1)),
        ]
    )


def scan(rng):
    def gated(gate, value, x):
        keep, state, states = gate(x).sigmoid(), torch.zeros_like(x[:, 0]), []
        for kept, new in zip(keep.unbind(1), ((1 - keep) * value(x)).unbind(1), strict=True):
            states.append(state := kept * state + new)
        return torch.stack(states, 1)

    summed = Formula(lambda value, x: value(x).cumsum(1).tanh(), linear(rng))
    return rng.choice([Formula(gated, linear(rng), linear(rng)), summed])


def state_encoder(rng):
    """The observation's shape, and a module from [B, T, *that] to [B, T, WIDTH]."""

    def on_frames(layers, states):
        return layers(states.flatten(0, 1)).unflatten(0, states.shape[:2])

    pooling = rng.choice([nn.MaxPool2d(2), nn.AvgPool2d(2), nn.Conv2d(4, 4, 2, 2)])
    images = nn.Sequential(
        *(nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), pooling),
        *(nn.Conv2d(4, 5, 2), nn.Tanh(), nn.Flatten(), nn.Linear(20, WIDTH)),
    )
    deep = nn.Sequential(linear(rng, 5, 9), nn.GELU(), norm(rng, 9), linear(rng, 9))
    return rng.choice(
        [((5,), linear(rng, 5)), ((5,), deep), ((2, 6, 6), Formula(on_frames, images))]
    )


class RandomModel(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        rng = random.Random(seed)
        self.context = rng.choice([1, 3, 4, 6])
        self.observation_shape, self.embed_state = state_encoder(rng)
        self.embed_return, self.embed_action = linear(rng, 1), linear(rng, N_ACTIONS)
        # The return, the state, the action, a learned token, or the sum of a step's inputs.
        self.order = rng.choice(["rsa", "rsa", "sra", "sa", "rs", "rsqa", "+"])
        self.time = rng.choice(["own", "own", "newest", "sinusoid", None])
        self.slots = rng.choice([None, None, "first", "last"])
        self.n_prompt = rng.choice([0, 0, 0, 2, len(self.order)])
        self.times, self.positions = nn.Embedding(N_TIMESTEPS, WIDTH), table(MAX_TOKENS, WIDTH)
        self.query, self.prompt = table(WIDTH), table(self.n_prompt, WIDTH)
        masks = ["causal", "causal", "local", "no actions", "block"][: 3 if self.n_prompt else 5]
        mixers = [lambda rng: Attention(rng, len(self.order), masks)] * 5 + [torch_layer]
        mixers += [convolution, scan] * (self.n_prompt % len(self.order) == 0)
        layers = [x for _ in range(rng.randint(1, 3)) for x in (rng.choice(mixers)(rng), mlp(rng))]
        self.layers, self.norms = nn.ModuleList(layers), nn.ModuleList(norm(rng) for _ in layers)
        self.norm_first, self.newest_only = rng.random() < 0.7, rng.random() < 0.3
        self.head = nn.Sequential(norm(rng), linear(rng, WIDTH, N_ACTIONS), nn.Tanh())
        self.eval()

    def forward(self, returns, states, actions, timesteps):
        n_rows, n_steps = returns.shape
        parts = {"r": self.embed_return(returns[..., None]), "s": self.embed_state(states)}
        parts |= {"a": self.embed_action(actions), "q": self.query.expand_as(parts["s"])}
        parts["+"] = parts["r"] + parts["s"] + functional.pad(parts["a"], (0, 0, 1, -1))
        x = torch.stack([parts[kind] for kind in self.order], 2)
        if self.time == "sinusoid":
            x = x + (timesteps[..., None, None] * torch.linspace(0.1, 1, WIDTH)).sin()
        elif self.time:
            x = x + self.times(timesteps if self.time == "own" else timesteps[:, -1:])[:, :, None]
        x = torch.cat([self.prompt.expand(n_rows, -1, -1), x.flatten(1, 2)], 1)
        if self.slots == "first" or (self.slots and self.n_prompt):
            x = x + self.positions[: x.shape[1]]
        elif self.slots:
            x = x + self.positions[-x.shape[1] :]
        for layer, layer_norm in zip(self.layers, self.norms, strict=True):
            x = x + layer(layer_norm(x)) if self.norm_first else layer_norm(x + layer(x))
        x = x[:, self.n_prompt :].reshape(n_rows, n_steps, -1, WIDTH)[
            :, :, len(self.order.rstrip("a")) - 1
        ]
        return self.head(x[:, -1] if self.newest_only else x)


def windows(context, observation_shape, n_steps, n_rows=1, seed=0):
    """The arguments of each call in an episode, with zeros as the newest action."""
    generator = torch.Generator().manual_seed(seed)
    shapes = (), observation_shape, (N_ACTIONS,)
    steps = [torch.randn(n_rows, n_steps, *shape, generator=generator) for shape in shapes]
    steps.append(torch.arange(n_steps).repeat(n_rows, 1))
    for end in range(1, n_steps + 1):
        window = [x[:, max(end - context, 0) : end].clone() for x in steps]
        window[2][:, -1] = 0
        yield window


def play(policy, calls):
    """A policy's actions, when its history is that of these calls."""
    actions, previous = [], None
    for returns, states, taken, _ in calls:
        left = float(returns[0, -1])
        if previous is None:
            policy.reset(left)
        executed = taken[0, -2] if taken.shape[1] > 1 else None
        actions.append(policy.act(states[0, -1], (previous or left) - left, executed=executed))
        previous = left
    return actions
