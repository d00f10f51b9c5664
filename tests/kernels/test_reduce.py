import pytest
import torch

from fastdt_kernels.reduce import reduce
from tests.kernels.twins import randoms


@pytest.mark.parametrize("function", ["sum", "max"])
@pytest.mark.parametrize("shape", [(2, 1, 2), (7, 3, 21), (5, 300, 2), (2, 2, 1025)])
def test_reduce(shape, function):
    n_rows, n_groups, size = shape
    source = (randoms()(n_rows, n_groups * size + 3) - 5)[:, 3:]  # below any zeros that pad a tile
    source[-1, -1] = torch.nan
    groups = source.double().unflatten(1, (n_groups, size))
    expected = groups.sum(2) if function == "sum" else groups.amax(2)
    torch.testing.assert_close(reduce(source, n_groups, function), expected.float(), equal_nan=True)
