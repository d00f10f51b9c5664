"""GTrXL, adaptive span and the LSTM, against their equations and across segments."""

import math
from dataclasses import replace

import pytest
import torch

from fastdt.models import DecisionTransformer
from tests.episodes import GTRXL, MEMORY_VARIANTS, assert_close, random_checkpoint
from tests.test_model import random_window

SLIDING = [name for name, spec in MEMORY_VARIANTS.items() if spec.attention == "sliding"]


def random_model(spec):
    return DecisionTransformer.from_checkpoint(random_checkpoint(spec))


def gate_by_equations(gate, x, y):
    (w_r, w_z, w_g), (u_r, u_z) = gate.from_update.weight.chunk(3), gate.from_stream.weight.chunk(2)
    r, z = (w_r @ y + u_r @ x).sigmoid(), (w_z @ y + u_z @ x - gate.bias).sigmoid()
    return (1 - z) * x + z * (w_g @ y + gate.from_reset.weight @ (r * x)).tanh()


def block_by_equations(block, x, i, seen):
    """The output for token i of x [N, D], one key at a time."""
    spec, positions = block.spec, block.positions
    q, k, v = block.qkv(block.attention_norm(x)).view(len(x), 3, spec.n_heads, -1).unbind(1)
    scores, masks = [], []
    for j in seen:
        angles = (i - j) / 10_000 ** (torch.arange(0, spec.width, 2) / spec.width)
        r = positions.project(torch.cat([angles.sin(), angles.cos()])).view(spec.n_heads, -1)
        both = (q[i] + positions.content_bias) * k[j] + (q[i] + positions.position_bias) * r
        scores.append(both.sum(-1) / math.sqrt(q.shape[-1]))
        span = block.spans * spec.context
        masks.append(((spec.span_ramp + span - abs(i - j)) / spec.span_ramp).clamp(0, 1))
    weights = torch.stack(scores).softmax(0) * torch.stack(masks)
    mixed = (weights[..., None] * v[list(seen)]).sum(0) / weights.sum(0)[:, None]
    y = gate_by_equations(block.attention_gate, x[i], block.attention_out(mixed.flatten()).relu())
    hidden = block.mlp_in(block.mlp_norm(y)).relu()
    return gate_by_equations(block.mlp_gate, y, block.mlp_out(hidden).relu())


@pytest.mark.parametrize("both_ways", [False, True])
def test_a_block_and_its_span_gradient_follow_the_papers_equations(both_ways):
    block = random_model(replace(GTRXL, span_ramp=3, context=12, n_heads=4)).blocks[0]
    x = torch.randn(12, GTRXL.width, generator=torch.Generator().manual_seed(0))
    visible = torch.ones(12, 12, dtype=torch.bool).tril(12 if both_ways else 0)
    ours = block(x[None], visible, both_ways=both_ways)[0]
    theirs = torch.stack(
        [block_by_equations(block, x, i, range(12 if both_ways else i + 1)) for i in range(12)]
    )
    assert_close(ours.detach(), theirs.detach(), 1e-5)
    gradients = [torch.autograd.grad(each.sum(), block.spans)[0] for each in (ours, theirs)]
    assert gradients[0].abs().max() > 0.01
    assert_close(*gradients)


@torch.no_grad()
def test_a_new_gated_block_is_near_the_identity():
    torch.manual_seed(0)
    block, x = DecisionTransformer(GTRXL).blocks[0], torch.randn(1, 4, GTRXL.width)
    y = block(x, torch.ones(4, 4, dtype=torch.bool).tril())
    assert torch.cosine_similarity(x, y, -1).min() > 0.98


@pytest.mark.parametrize("variant", SLIDING)
@torch.no_grad()
def test_segments_equal_the_whole_episode_and_forget_the_one_before(variant):
    spec = MEMORY_VARIANTS[variant]
    model, episode = random_model(spec), random_window(spec, 3 * spec.context + 10)
    memory = None
    for _ in range(2):
        outputs = []
        for segment in zip(*(x.tensor_split([1, 3, 10], 1) for x in episode), strict=True):
            features, memory = model.extend(model.embed(*segment)[0], segment[3][:, 0], memory)
            outputs.append(model.head(features))
        assert_close(torch.cat(outputs, 1), model(*episode), 1e-5)
