import pytest
import torch

from fastdt_kernels.slot_attention import slot_attention
from tests.kernels.twins import DTYPES, assert_equals_twin, integers, randoms


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("n_slots", "n_heads", "n_cache_heads", "n_tables", "size", "plain"),
    [(4, 1, 1, 1, 1, True), (7, 3, 1, 3, 5, False), (41, 2, 2, 1, 70, False)],
)
def test_slot_attention(n_slots, n_heads, n_cache_heads, n_tables, size, plain, dtype):
    random, rows, starts = randoms(), [2, -1, 0], [n_slots - 3, 0, -1]
    queries, residual = random(9, 2, n_heads * size, scale=size**-0.5).unbind(1)
    cache = random(3, n_slots + 2, 2, n_cache_heads, size, dtype=dtype)
    bias, scale, noise = random(3, n_tables, n_slots, n_slots)
    bias[noise > 0.5] = -torch.inf
    bias[:, :, 1], bias[:, :, 0] = 0.3, -torch.inf  # the first query of row 0 sees a later key
    cache[:, 0] = cache[0, 2:] = torch.nan  # hidden keys, and those that have not arrived
    extras = () if plain else (scale, residual)
    result = slot_attention(queries, cache, integers(rows), integers(starts), bias, *extras)

    expected = torch.zeros_like(queries) if plain else residual.clone()
    for query in (0, 1, 2, 7, 8):  # the others are spare, or at a negative slot
        row, start = rows[query // 3], starts[query // 3]
        keys, values = cache[row, 1 : start + 3].double().expand(-1, -1, n_heads, -1).unbind(1)
        entries = slice(None), start + query % 3, slice(1, start + 3)
        scores = torch.einsum("khd,hd->hk", keys, queries[query].double().view(n_heads, size))
        weights = (scores * (1 if plain else scale[entries]) + bias[entries]).softmax(1)
        expected[query] += torch.einsum("hk,khd->hd", weights, values).flatten()
    assert_equals_twin(result, expected)
