"""The training kernels on every instruction set, against PyTorch's own ops in float64."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch

from fastdt._engine import TrainingKernels, instruction_sets
from fastdt.models import DecisionTransformer, fused
from fastdt.models.dropout import seed_dropout
from fastdt.models.layers import Block, StateEncoder, masked_attention
from fastdt.spec import ModelSpec
from fastdt.training.processes import use_threads

SPEC = ModelSpec(state_shape=(5,), n_actions=3, width=32, n_layers=2, context=7)


@pytest.fixture(autouse=True, params=instruction_sets())
def kernels(request, monkeypatch):
    monkeypatch.setattr(fused, "_kernels", TrainingKernels.create(request.param))
    torch.manual_seed(0)
    with use_threads(1):
        yield fused._kernels


def ops_behind(output):
    seen, waiting = set(), [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return [node.name().removesuffix("Backward") for node in seen]


def assert_as_in_pytorch(run, module, inputs, **n_uses):
    """Compares run(module, *inputs) and every gradient, with the same dropout."""
    results = []
    for dtype in (torch.float32, torch.float64):
        copy = deepcopy(module).to(dtype)
        leaves = [x.detach().to(dtype).requires_grad_(x.requires_grad) for x in inputs]
        seed_dropout(0, torch.device("cpu"))
        output = run(copy, *leaves)
        for name, count in n_uses.items():
            assert ops_behind(output).count(name) == count * (dtype == torch.float32)
        at_output = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
        wanted = [x for x in (*leaves, *copy.parameters()) if x.requires_grad]
        gradients = torch.autograd.grad(output, wanted, at_output.to(dtype), allow_unused=True)
        results.append([output, *(x for x in gradients if x is not None)])
    for ours, exact in zip(*results, strict=True):
        tolerance = 2e-5 * max(exact.detach().abs().max(), 1)  # sums of up to 1,000 float32 terms
        torch.testing.assert_close(ours.double(), exact, rtol=0, atol=tolerance)


@pytest.mark.parametrize(("n_tokens", "width"), [(1, 16), (5, 48), (67, 144), (203, 32)])
def test_mlp(n_tokens, width):
    x = torch.randn(1, n_tokens, width, requires_grad=True)
    assert_as_in_pytorch(Block.mlp, Block(replace(SPEC, width=width)), [x], ReluMlp=1)


@pytest.mark.parametrize("dropout", [0, 0.3])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("n_queries", "n_keys", "n_heads", "size", "n_masks"),
    [(1, 1, 1, 16, 3), (7, 21, 3, 16, 1), (60, 60, 1, 80, 3), (83, 83, 2, 32, 3)],
)
def test_attention(n_queries, n_keys, n_heads, size, n_masks, causal, dropout):
    qkv = [torch.randn(3, n, n_heads, size).requires_grad_() for n in (n_queries, n_keys, n_keys)]
    visible = (torch.rand(n_masks, 1, n_keys, n_keys) < 0.3) | torch.eye(n_keys, dtype=torch.bool)
    visible = (visible.tril() if causal else visible)[:, :, :: n_keys // n_queries]

    def run(_, *qkv):
        return masked_attention(*qkv, visible, dropout)

    assert_as_in_pytorch(run, torch.nn.Identity(), qkv, Attention=1)


@pytest.mark.parametrize(
    ("shape", "convs"),
    [
        ((4, 44, 52), [(32, 8, 4), (64, 4, 2), (64, 3, 1)]),
        ((16, 8, 5), [(80, 1, 2), (144, 2, 3), (16, 1, 1)]),  # some pixels are in no patch
    ],
)
def test_convolutions(shape, convs):
    convs = [dict(zip(("channels", "kernel", "stride"), conv, strict=True)) for conv in convs]
    encoder = StateEncoder(replace(SPEC, state_shape=shape, convs=convs))
    assert_as_in_pytorch(StateEncoder.forward, encoder, [torch.randn(2, 3, *shape)], ReluConv=3)


@pytest.mark.parametrize(("n_heads", "n_linear"), [(1, 4), (2, 6)])
def test_a_whole_model_with_padding_and_dropout(n_heads, n_linear):
    model = DecisionTransformer(replace(SPEC, n_heads=n_heads), dropout=0.2)
    inputs = [torch.randn(3, 7, *shape) for shape in ((), (5,), (3,))]
    timesteps = torch.arange(7).expand(3, 7)
    mask = timesteps >= torch.tensor([[0], [2], [6]])

    def run(model, *inputs):
        return model(*inputs, timesteps, mask)

    assert_as_in_pytorch(run, model, inputs, Attention=2, ReluMlp=2, _Linear=n_linear)


def test_a_diverged_model_shows_it():
    x = torch.randn(1, 9, 2, 16)
    x[0, 4, 0, 0] = torch.nan
    visible = torch.ones(1, 1, 9, 9, dtype=torch.bool)
    assert masked_attention(x.requires_grad_(), x, x, visible, 0.1)[0, 4, 0].isnan().all()
    assert Block(SPEC).mlp(x.flatten(2))[0, 4].isnan().all()


def test_arrays_that_do_not_fit_are_refused(kernels):
    square = np.zeros((16, 16), np.float32)
    for left, right, message in [
        (square, square[:8], "has shape"),
        (square, square.astype(float), "wrong dtype"),
        (square[:, :8].copy(), square[:8], "multiple of 16"),
        (square, np.zeros((16, 32), np.float32)[:, ::2], "not contiguous"),
    ]:
        with pytest.raises(ValueError, match=message):
            kernels.multiply(square.copy(), left, right, None, None, False, False)
