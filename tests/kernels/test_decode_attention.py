import pytest
import torch

from fastdt_kernels.decode_attention import Distances, Rings, listed_attention, ring_attention
from fastdt_kernels.linear import CacheWrite, linear
from tests.kernels.test_engine import THOROUGH
from tests.kernels.twins import DEVICE, DTYPES, GUARD, assert_equals_twin, integers, randoms


@pytest.mark.parametrize("dtype", DTYPES if THOROUGH else DTYPES[:1], ids=str)
@pytest.mark.parametrize(("position", "n_keys"), [(2, 3), (2**40, 299)])
def test_rings_are_read_in_parts_that_a_product_merges(position, n_keys, dtype):
    """The window of 150 steps of two tokens binds one head, and its own reach the other."""
    random, reaches, size = randoms(), (300, 5), 9
    queries, (keys, values) = random(2, 2 * size, scale=0.3), random(2, 2, 300, size, dtype=dtype)
    distances = Distances(random(2, 300), random(2, 300, size, dtype=dtype))
    cache = torch.full((2, 301 + 6, 2, size), torch.nan, dtype=dtype, device=DEVICE)
    expected = []
    for head, first in enumerate((0, 301)):
        seen = torch.arange(min(n_keys, reaches[head]), device=DEVICE)
        slots = first + (position - seen) % (reaches[head] + 1)
        cache[1, slots] = torch.stack([keys[head, seen], values[head, seen]], 1)
        moved = keys[head, seen].double() + distances.keys[head, seen]
        scores = moved @ queries[0].view(2, size)[head].double() + distances.bias[head, seen]
        expected.append(scores.softmax(0) @ values[head, seen].double())

    places = integers([[1, position], [-1, position]])
    rings = Rings(places, integers([0, 301, 307], torch.int32), window=150, per_step=2)
    parts, log_masses = ring_attention(queries, cache, rings, distances)
    identity = torch.eye(2 * size, device=DEVICE)
    mixed = linear(parts, identity, 0 * identity[0], log_masses=log_masses)
    assert len(parts) > 1
    assert_equals_twin(mixed[0], torch.cat(expected))
    assert (mixed[1] == 0).all()


@pytest.mark.parametrize("n_rows", [2, 20, *[515] * THOROUGH])
def test_a_product_writes_each_head_to_its_own_ring(n_rows):
    random, rows = randoms(), torch.arange(n_rows, device=DEVICE)
    x, weight, bias = random(n_rows, 6), random(18, 6), random(18)
    memory = torch.full((n_rows + 1, 2 + 5, 2, 3), GUARD, device=DEVICE)
    places, expected = torch.stack([rows - 1, rows + 2**33], 1), memory.clone()
    cache = CacheWrite(memory[1:], places, 12, integers([0, 2, 7], torch.int32))
    queries = linear(x, weight, bias, cache=cache)

    outputs = (x.double() @ weight.double().T + bias).float().view(n_rows, 3, 2, 3)
    expected[rows[1:], places[1:, 1] % 2] = outputs[1:, 1:, 0]
    expected[rows[1:], 2 + places[1:, 1] % 5] = outputs[1:, 1:, 1]
    assert_equals_twin(queries, outputs[:, 0].flatten(1))
    assert_equals_twin(memory, expected)


def test_listed_slots_are_read_and_no_others():
    random, size = randoms(), 130  # sixteen keys to a tile
    cache, (queries, residual) = random(30, 2, 2, size), random(2, 2, 2 * size, scale=0.1)
    slots = integers([[*range(28, 10, -1), -1, 3], [-1] * 20])
    seen = slots[0, slots[0] >= 0]
    keys, values = cache[seen].double().unbind(1)
    cache[[0, 10, 29]] = torch.nan
    weights = (keys * queries[0].view(2, size)).sum(2, keepdim=True).softmax(0)
    expected = torch.stack([residual[0] + (weights * values).sum(0).flatten(), residual[1]])
    assert_equals_twin(listed_attention(queries, cache, slots, residual), expected)
