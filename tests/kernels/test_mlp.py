import pytest
import torch
from torch.nn import functional

from fastdt_kernels.mlp import mlp
from fastdt_kernels.split_fp16 import split_fp16
from tests.kernels.twins import DTYPES, assert_equals_twin, randoms


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("n_rows", "width", "n_hidden", "eps"),
    [
        (1, 1, 1, None),
        (3, 128, 512, 1e-5),
        (2, 100, 555, None),
        (17, 70, 300, 0.01),
        (513, 21, 140, 1e-5),
        (513, 21, 40, None),
        (513, 129, 20, 1e-5),
        (3, 129, 40, 1e-5),
    ],
)
def test_mlp(n_rows, width, n_hidden, eps, dtype):
    random = randoms()
    x = random(n_rows, 2, width)[:, 1]
    expand = random(n_hidden, width, dtype=dtype, scale=width**-0.5), random(n_hidden)
    contract = random(width, n_hidden, dtype=dtype, scale=n_hidden**-0.5), random(width)
    splits = None
    if eps and dtype == torch.float32:
        splits = split_fp16(expand[0]), split_fp16(contract[0])
    parts = mlp(x, *expand, *contract, activation="gelu", norm_eps=eps, splits=splits)

    source = functional.layer_norm(x.double(), (width,), eps=eps) if eps else x.double()
    hidden = functional.gelu(functional.linear(source, *(w.double() for w in expand)))
    expected = x + functional.linear(hidden, *(w.double() for w in contract))
    assert_equals_twin(parts.sum(0), expected, dtype)
