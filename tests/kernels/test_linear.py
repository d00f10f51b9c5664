import pytest
import torch
from torch.nn import functional

from fastdt.models.layers import ACTIVATIONS
from fastdt_kernels.linear import CacheWrite, Patches, linear
from fastdt_kernels.split_fp16 import split_fp16
from tests.kernels.twins import DEVICE, DTYPES, GUARD, assert_equals_twin, randoms

# Rows, inputs and outputs that reach every choice of tiles, and fill none.
SHAPES = [(1, 1, 1), (3, 21, 37), (7, 1100, 123), (9, 128, 33), (35, 150, 70), (513, 37, 65)]


def layer(n_inputs, n_outputs, dtype=torch.float32):
    random = randoms(1)
    return random(n_outputs, n_inputs, dtype=dtype, scale=n_inputs**-0.5), random(n_outputs)


def twin(x, weight, bias):
    return functional.linear(x.double(), weight.double(), bias.double())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("n_rows", "n_inputs", "n_outputs"), SHAPES)
def test_linear_with_a_residual(n_rows, n_inputs, n_outputs, dtype):
    random, weights = randoms(), layer(n_inputs, n_outputs, dtype)
    x, residual = random(n_rows, n_inputs + 3)[:, 1:-2], random(n_rows, 2, n_outputs)[:, 1]
    result = linear(x, *weights, residual=residual)
    assert_equals_twin(result, twin(x, *weights) + residual, dtype)


@pytest.mark.parametrize(("n_rows", "n_inputs", "n_outputs"), SHAPES[1:])
def test_parts_are_summed_and_normalised(n_rows, n_inputs, n_outputs):
    parts, weights = randoms()(3, n_rows, n_inputs) + 2, layer(n_inputs, n_outputs)
    summed = torch.empty_like(parts[0])
    result = linear(parts, *weights, norm_eps=0.01, summed=summed)
    assert_equals_twin(summed, parts.sum(0))
    normalised = functional.layer_norm(parts.double().sum(0), (n_inputs,), eps=0.01)
    assert_equals_twin(result, twin(normalised, *weights))


@pytest.mark.parametrize("n_inputs", [100, 150])
def test_many_normalised_rows_keep_float32_at_any_size_of_weights(n_inputs):
    x, (weight, bias) = 1e9 * randoms()(513, n_inputs), layer(n_inputs, 21)
    sizes = torch.logspace(-20, 20, 21, device=DEVICE)
    scaled = weight * sizes[:, None]
    result = linear(x, scaled, 0 * bias, norm_eps=1e-5, split=split_fp16(scaled)) / sizes
    expected = twin(functional.layer_norm(x.double(), (n_inputs,)), weight, 0 * bias)
    torch.testing.assert_close(result.double(), expected, rtol=0, atol=5e-6)


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("n_rows", [3, 20, 513])
def test_long_sums_of_one_sign_keep_float32(n_rows, split):
    """Tensor cores round towards zero, so their errors add up where all terms are positive."""
    x, (weight, bias) = randoms()(n_rows, 2048).abs(), layer(2048, 16)
    result = linear(x, weight.abs(), bias, split=split_fp16(weight.abs()) if split else None)
    torch.testing.assert_close(result.double(), twin(x, weight.abs(), bias), rtol=2e-6, atol=0)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_hold_for_large_values_and_keep_nan(activation):
    x = torch.tensor([-1e4, -30, -2, -1e-3, 0, 0.5, 3, 30, 1e4, torch.nan], device=DEVICE)[:, None]
    one = torch.ones(1, 1, device=DEVICE)
    result = torch.cat(
        [linear(half, one, 0 * one[0], activation=activation) for half in x.chunk(2)]
    )
    assert_equals_twin(result[:-1], ACTIVATIONS[activation](x[:-1].double()))
    assert result[-1].isnan()


@pytest.mark.parametrize("n_rows", [3, 20, 515])
@pytest.mark.parametrize("n_cached", [21, 42])
def test_outputs_go_to_their_slots_and_nowhere_else(n_rows, n_cached):
    x, weights = randoms()(n_rows, 21), layer(21, 21 + n_cached)
    slots = torch.randperm(n_rows + 4, generator=torch.Generator().manual_seed(0))[:n_rows].to(
        DEVICE
    )
    slots[1] = -1
    memory = torch.full((n_rows + 6, 42), GUARD, device=DEVICE)
    expected = memory.double()
    result = linear(x, *weights, norm_eps=1e-5, cache=CacheWrite(memory[1:-1], slots, n_cached))

    normalised = functional.layer_norm(x.double(), (21,))
    outputs = twin(normalised, *weights)
    expected[1 + slots[slots >= 0]] = torch.cat([normalised, outputs[:, 21:]], 1)[slots >= 0, -42:]
    assert_equals_twin(result, outputs[:, :21])
    assert_equals_twin(memory, expected)


@pytest.mark.parametrize(("n_images", "side"), [(1, 5), (2, 9), (5, 24)])
def test_patches_make_a_convolution(n_images, side):
    images, (weight, bias) = randoms()(n_images, 3, side, side), layer(27, 5)
    index = torch.arange(3 * side**2, dtype=torch.int32, device=DEVICE).view(3, side, side)
    patches = Patches(index[0, :-2:2, :-2:2].flatten(), index[:, :3, :3].flatten())
    result = linear(images.flatten(1), weight, bias, patches=patches)
    expected = functional.conv2d(
        images.double(), weight.double().view(5, 3, 3, 3), bias.double(), 2
    )
    assert_equals_twin(result, expected.permute(0, 2, 3, 1).flatten(0, 2))
