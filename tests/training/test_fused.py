"""The training kernels on every instruction set, against PyTorch's own ops in float64."""

from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from fastdt._engine import TrainingKernels
from fastdt.models import DecisionTransformer
from fastdt.models.layers import StateEncoder
from fastdt.models.trajectory_transformer import TrajectoryTransformer
from fastdt.spec import ModelSpec, TrajectorySpec
from fastdt.training.parts import fused
from fastdt.training.parts.contrastive import bidirectional
from fastdt.training.parts.dropout import seed_dropout
from fastdt.training.parts.fused_model import FusedBlock, fuse, fused_attention
from fastdt.training.run.processes import use_threads

SPEC = ModelSpec(state_shape=(5,), n_actions=3, width=32, n_layers=2, context=7)
ON_IMAGES = replace(
    SPEC, state_shape=(4, 8, 8), convs=[{"channels": 16, "kernel": k, "stride": 1} for k in (4, 3)]
)


@pytest.fixture(autouse=True)
def fused_at_any_size(monkeypatch):
    monkeypatch.setattr(fused, "_FEWEST_ROWS", 1)
    torch.manual_seed(0)
    with use_threads(1):
        yield


def batch(spec, n_steps=7):
    """Three windows with no, some and all but one step of padding."""
    shapes = (), spec.state_shape, (spec.n_actions,)
    timesteps = torch.arange(n_steps).expand(3, -1)
    mask = timesteps >= torch.tensor([[0], [2], [n_steps - 1]])
    return [torch.randn(3, n_steps, *shape) for shape in shapes], timesteps, mask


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
        copy = fuse(deepcopy(module)).to(dtype)
        leaves = [x.detach().to(dtype).requires_grad_(x.requires_grad) for x in inputs]
        seed_dropout(0, torch.device("cpu"))
        output = run(copy, *leaves)
        for name, count in n_uses.items():
            assert ops_behind(output).count(name) == count * (dtype == torch.float32)
        grad_output = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
        wanted = [x for x in (*leaves, *copy.parameters()) if x.requires_grad]
        gradients = torch.autograd.grad(output, wanted, grad_output.to(dtype), allow_unused=True)
        results.append([output, *(x for x in gradients if x is not None)])
    for ours, exact in zip(*results, strict=True):
        tolerance = 2e-5 * max(exact.detach().abs().max(), 1)  # sums of up to 1,000 float32 terms
        torch.testing.assert_close(ours.double(), exact, rtol=0, atol=tolerance)


@pytest.mark.parametrize(("n_tokens", "width"), [(1, 16), (5, 48), (67, 144), (203, 32)])
def test_mlp(instruction_set, n_tokens, width):
    x = torch.randn(1, n_tokens, width, requires_grad=True)
    assert_as_in_pytorch(FusedBlock.mlp, FusedBlock(replace(SPEC, width=width)), [x], ReluMlp=1)


@pytest.mark.parametrize("dropout", [0, 0.3])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("n_queries", "n_keys", "n_heads", "size", "n_masks"),
    [(1, 1, 1, 16, 3), (7, 21, 3, 16, 1), (60, 60, 1, 80, 3), (83, 83, 2, 32, 3)],
)
def test_attention(instruction_set, n_queries, n_keys, n_heads, size, n_masks, causal, dropout):
    qkv = [torch.randn(3, n, n_heads, size).requires_grad_() for n in (n_queries, n_keys, n_keys)]
    visible = (torch.rand(n_masks, 1, n_keys, n_keys) < 0.3) | torch.eye(n_keys, dtype=torch.bool)
    visible = (visible.tril() if causal else visible)[:, :, :: n_keys // n_queries]

    def run(_, *qkv):
        return fused_attention(*qkv, visible, dropout)

    assert_as_in_pytorch(run, torch.nn.Identity(), qkv, Attention=1)


@pytest.mark.parametrize(
    ("shape", "convs"),
    [
        ((4, 44, 52), [(32, 8, 4), (64, 4, 2), (64, 3, 1)]),
        ((16, 8, 5), [(80, 1, 2), (144, 2, 3), (16, 1, 1)]),  # some pixels are in no patch
    ],
)
def test_convolutions(instruction_set, shape, convs):
    convs = [dict(zip(("channels", "kernel", "stride"), conv, strict=True)) for conv in convs]
    encoder = StateEncoder(replace(SPEC, state_shape=shape, convs=convs))
    assert_as_in_pytorch(StateEncoder.forward, encoder, [torch.randn(2, 3, *shape)], ReluConv=3)


@pytest.mark.parametrize("dropout", [0, 0.3])
@pytest.mark.parametrize(
    ("n_tokens", "width", "wanted", "n_fused"),
    [
        (1, 16, slice(None), 1),
        (21, 48, slice(1, None, 3), 1),
        (67, 144, slice(None), 1),
        (20, 16, slice(1, None, 3), 0),  # The spacing breaks between windows.
        (20, 16, slice(5, None), 0),
    ],
)
def test_block(instruction_set, n_tokens, width, wanted, n_fused, dropout):
    block, x = FusedBlock(replace(SPEC, width=width)), torch.randn(3, n_tokens, width)
    for parameter in block.parameters():  # the norms begin as the identity
        parameter.data += 0.1 * torch.randn_like(parameter)
    visible = (torch.rand(3, 1, n_tokens, n_tokens) < 0.5).tril() | torch.eye(n_tokens).bool()

    def run(block, x):
        return block(x, visible[:, :, wanted], dropout, wanted)

    assert_as_in_pytorch(run, block, [(x + 3).requires_grad_()], OneHeadBlock=n_fused)


@pytest.mark.parametrize(
    ("changes", "n_uses"),
    [
        ({}, {"OneHeadBlock": 2}),
        ({"post_norm": True}, {"Attention": 2, "ReluMlp": 2, "_Linear": 4}),
        ({"rms_norm": True}, {"Attention": 2, "ReluMlp": 2, "_Linear": 4}),
        ({"n_heads": 2}, {"Attention": 2, "ReluMlp": 2, "_Linear": 6}),
    ],
)
def test_a_whole_model_with_padding_and_dropout(instruction_set, changes, n_uses):
    model = DecisionTransformer(replace(SPEC, **changes), dropout=0.2)
    inputs, timesteps, mask = batch(SPEC)

    def run(model, *inputs):
        return model(*inputs, timesteps, mask)

    assert_as_in_pytorch(run, model, inputs, **n_uses)


@pytest.mark.parametrize("way", ["sliding", "on a memory", "both ways"])
def test_episodes_longer_than_the_context(way):
    model = DecisionTransformer(replace(SPEC, n_heads=2, attention="sliding", context=4))
    inputs, timesteps, mask = batch(SPEC, 13)

    def run(model, *inputs):
        if way == "sliding":
            return model(*inputs, timesteps, mask)
        x, _ = model.embed(*inputs, timesteps)
        if way == "both ways":
            return bidirectional(model, x, mask.flip(1))
        _, memory = model.extend(x[:, :15], timesteps[:, 0])
        return model.extend(x[:, 15:], torch.tensor([5, 1, 0]), memory)[0]

    assert_as_in_pytorch(run, model, inputs, Attention=2, ReluMlp=2)


def test_a_trajectory_transformer_whose_values_are_never_seen():
    sizes = {
        name: getattr(SPEC, name) for name in ("state_shape", "n_actions", "width", "n_layers")
    }
    spec = TrajectorySpec(**sizes, bins=5, n_heads=2, context=3)
    tokens = torch.randint(spec.bins, (3, spec.context, spec.tokens_per_step))
    model = TrajectoryTransformer(spec, dropout=0.2)
    assert_as_in_pytorch(lambda model: model(tokens), model, [], Attention=2)


@pytest.mark.parametrize("spec", [ON_IMAGES, replace(SPEC, n_heads=2, gated=True)])
def test_fusing_changes_no_output_or_gradient(spec):
    plain, (inputs, *rest) = DecisionTransformer(spec), batch(spec)
    results = []
    for model in (plain, fuse(deepcopy(plain))):
        outputs = model(*inputs, *rest)
        assert {"ReluMlp", "OneHeadBlock"}.isdisjoint(ops_behind(outputs)) == (model is plain)
        results.append([outputs, *torch.autograd.grad(outputs.sum(), [*model.parameters()])])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def second_order(model, returns, states, *rest):
    """A gradient penalty."""
    outputs = model(returns, states.requires_grad_(), *rest)
    return torch.autograd.grad(outputs.square().sum(), states, create_graph=True)[0]


def after_a_backward_pass(model, *inputs):
    outputs = model(*inputs)
    outputs.sum().backward(retain_graph=True)
    return outputs


def checkpointed(model, *inputs):
    return checkpoint(model.eval(), *inputs, use_reentrant=False)


def partly_frozen(model, *inputs):
    for parameter in list(model.parameters())[::3]:
        parameter.requires_grad_(False)
    return model(*inputs)


def with_strided_weights(model, *inputs):
    for parameter in model.parameters():
        parameter.data = torch.stack([parameter.data] * 2, -1)[..., 0]
    return model(*inputs)


def with_hooks_and_adapters(model, *inputs):
    for layer in (model.embed_state.convs[1], model.blocks[0].mlp_out):
        layer.register_forward_hook(lambda _, inputs, output: 2 * output)
    model.blocks[1].mlp_in = torch.nn.Sequential(model.blocks[1].mlp_in, torch.nn.Softsign())
    return model(*inputs)


def under_vmap(model, *inputs):
    return torch.vmap(model.eval())(*(x[None] for x in inputs))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize(
    "use",
    [
        *(second_order, after_a_backward_pass, checkpointed, partly_frozen),
        *(with_strided_weights, with_hooks_and_adapters, under_vmap),
    ],
)
@pytest.mark.parametrize("n_heads", [1, 2])
def test_the_model_stays_an_ordinary_module(use, n_heads):
    model = DecisionTransformer(replace(ON_IMAGES, n_heads=n_heads), dropout=0.2)
    for parameter in model.blocks.parameters():  # the initial weights are too small to show a slip
        parameter.data += 0.1 * torch.randn_like(parameter)
    inputs, *rest = batch(ON_IMAGES)
    assert_as_in_pytorch(lambda model, *inputs: use(model, *inputs, *rest), model, inputs)


def test_what_the_kernels_leave_to_pytorch(monkeypatch):
    block, x = FusedBlock(SPEC), torch.randn(1, 9, 32, requires_grad=True)
    assert block.mlp(x[:0]).shape == (0, 9, 32)
    with torch.autocast("cpu"):
        assert block.mlp(x).dtype == torch.bfloat16
    monkeypatch.setattr(fused, "_FEWEST_ROWS", 10)
    assert "ReluMlp" not in ops_behind(block.mlp(x))


def test_the_instruction_set_can_be_chosen(monkeypatch):
    monkeypatch.setenv("FASTDT_ISA", "avx1024")
    with pytest.raises(ValueError, match="FASTDT_ISA is 'avx1024'"):
        FusedBlock(SPEC).mlp(torch.randn(1, 9, 32, requires_grad=True))


def test_threads_at_once_get_the_same_gradients():
    model, (inputs, *rest) = fuse(DecisionTransformer(ON_IMAGES, dropout=0.2)), batch(ON_IMAGES)

    def gradients(seed):
        seed_dropout(seed, torch.device("cpu"))
        return torch.autograd.grad(model(*inputs, *rest).sum(), [*model.parameters()])

    with ThreadPoolExecutor(4, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        at_once = list(pool.map(gradients, range(8)))
    torch.testing.assert_close(at_once, [gradients(seed) for seed in range(8)], rtol=0, atol=0)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_weight_that_overflowed_shows_in_the_loss_or_a_gradient(value):
    model, (inputs, *rest) = fuse(DecisionTransformer(ON_IMAGES, dropout=0.2)), batch(ON_IMAGES)
    for name, parameter in model.named_parameters():
        if name.endswith("weight"):
            sound, parameter.data[0] = parameter.data[0].clone(), value
            loss = model(*inputs, *rest).square().sum()
            gradients = torch.autograd.grad(loss, [*model.parameters()])
            assert not (loss + torch.nn.utils.get_total_norm(gradients)).isfinite(), name
            parameter.data[0] = sound


def test_a_diverged_model_shows_it(instruction_set):
    x = torch.randn(1, 9, 2, 16)
    x[0, 4, 0, 0] = torch.nan
    visible = torch.ones(1, 1, 9, 9, dtype=torch.bool)
    assert fused_attention(x.requires_grad_(), x, x, visible, 0.1)[0, 4, 0].isnan().all()
    assert FusedBlock(SPEC).mlp(x.flatten(2))[0, 4].isnan().all()


def test_arrays_that_do_not_fit_are_refused(instruction_set):
    kernels, square = TrainingKernels.create(instruction_set), np.zeros((16, 16), np.float32)
    for left, right, message in [
        (square, square[:8], "has shape"),
        (square, square.astype(float), "wrong dtype"),
        (square[:, :8].copy(), square[:8], "multiple of 16"),
        (square, np.zeros((16, 32), np.float32)[:, ::2], "not contiguous"),
    ]:
        with pytest.raises(ValueError, match=message):
            kernels.multiply(square.copy(), left, right, None, None, False, False)
