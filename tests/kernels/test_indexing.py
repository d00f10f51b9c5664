import pytest
import torch

from fastdt_kernels.indexing import gather, lookup
from tests.kernels.twins import DEVICE, randoms


@pytest.mark.parametrize(("n_rows", "n_inputs", "width"), [(1, 1, 2), (7, 21, 5), (3, 40, 1025)])
def test_gather(n_rows, n_inputs, width):
    random = randoms()
    source, fill = random(n_rows, n_inputs + 2)[:, 1:-1], random(width)
    indices = torch.arange(width, dtype=torch.int32, device=DEVICE) * 7 % (n_inputs + 1) - 1
    assert torch.equal(gather(source, indices, fill), source[:, indices].where(indices >= 0, fill))


@pytest.mark.parametrize(("n_entries", "width"), [(1, 1), (5, 515), (70_001, 3)])
def test_lookup_gives_nan_outside_the_table(n_entries, width):
    table, inside = randoms()(n_entries, width), [n_entries - 1, 0, n_entries // 2]
    outside = [-1, -0.5, n_entries, 1e30, torch.inf, torch.nan]
    indices = torch.tensor(inside + outside, device=DEVICE)[:, None].repeat(1, 2)[:, 1:]
    result = lookup(indices, table)
    assert torch.equal(result[:3], table[inside])
    assert result[3:].isnan().all()
