from typing import get_args

import pytest
import torch

from fastdt.compiler import ops
from fastdt.compiler.functions import apply
from fastdt.models.layers import ACTIVATIONS
from fastdt_kernels.elementwise import elementwise
from tests.kernels.twins import DEVICE, assert_equals_twin, randoms

VALUES = torch.tensor([-30, -3, -2, -1, -0.3, 0, 1e-9, 0.5, 1, 2, 2.5, 7, torch.nan], device=DEVICE)


def assert_equal_or_both_nan(actual, expected):
    torch.testing.assert_close(
        actual.cpu().double(), expected, rtol=2e-5, atol=2e-6, equal_nan=True
    )


@pytest.mark.parametrize("function", get_args(ops.Unary))
def test_unary(function):
    x = VALUES[None]
    assert_equal_or_both_nan(
        elementwise(x, [(function, None)]),
        (ACTIVATIONS.get(function) or getattr(torch, function))(x.cpu().double()),
    )


@pytest.mark.parametrize("function", get_args(ops.Binary))
def test_binary_on_every_pair(function):
    x, y = VALUES.repeat(len(VALUES), 1), VALUES[:, None]
    expected = torch.from_numpy(apply(function, x.cpu().numpy(), y.cpu().numpy()))
    assert_equal_or_both_nan(elementwise(x, [(function, y)]), expected.double())


def test_log1p_keeps_small_values_and_infinity():
    x = torch.tensor([[1e-9, -3e-7, 1e-4, 1e30, torch.inf]], device=DEVICE)
    torch.testing.assert_close(elementwise(x, [("log1p", None)]), x.log1p(), rtol=1e-6, atol=0)


@pytest.mark.parametrize(("n_rows", "width"), [(1, 1), (7, 21), (3, 1025)])
def test_a_chain_takes_operands_of_every_shape(n_rows, width):
    random = randoms()
    x, whole, gate = random(n_rows, 3, width).unbind(1)
    column, row, number = random(n_rows, 5)[:, 2:3], random(width), random(1)
    chain = [("multiply", column), ("tanh", None), ("subtract", whole.half()), ("max", row)]
    chain += [("gate", gate), ("add", number)]
    expected = ((x.double() * column).tanh() - whole.half()).maximum(row) * gate.sigmoid() + number
    assert_equals_twin(elementwise(x, chain), expected)
