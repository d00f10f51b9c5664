import pytest
import torch

from fastdt_kernels import append_to_cache, cached_attention, causal_attention
from tests.kernels.twins import (
    DEVICE,
    DTYPES,
    GUARD,
    assert_equals_twin,
    attention,
    integers,
    needs_gpu,
    randoms,
)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("n_tokens", "n_heads", "n_key_heads", "head_size", "window", "per_step"),
    [
        (1, 1, 1, 1, None, 1),
        (3, 3, 3, 7, None, 1),
        (4, 2, 1, 150, 1, 2),
        (57, 1, 1, 128, None, 3),
        (65, 4, 2, 20, 5, 3),
        (131, 1, 1, 33, 70, 1),
        (9, 1, 1, 200, None, 1),
    ],
)
def test_causal_attention(n_tokens, n_heads, n_key_heads, head_size, window, per_step, dtype):
    random = randoms()
    queries = random(2, n_heads, n_tokens, head_size, dtype=dtype).transpose(1, 2)
    keys, values = random(2, n_tokens, 2, n_key_heads, head_size, dtype=dtype).unbind(2)
    options = {"window": window, "tokens_per_step": per_step}
    mixed = causal_attention(queries, keys, values, **options)
    assert mixed.dtype == dtype
    assert_equals_twin(mixed, attention(queries, keys, values, **options), dtype)


@pytest.mark.parametrize(("context", "per_step", "n_new"), [(3, 3, 3), (1, 2, 2), (4, 1, 7)])
def test_a_ring_equals_the_whole_sequence_and_keeps_to_its_rows(context, per_step, n_new):
    """Sequences of different lengths step past K, K + 1 and a whole turn of the smallest ring."""
    capacity, n_calls = context * per_step + n_new - 1, context + 3
    queries, keys, values = randoms()(3, 2, n_calls * n_new, 2, 5)
    options = {"window": context, "tokens_per_step": per_step, "scale": 0.7}
    expected = attention(queries, keys, values, **options)
    # Guard values lie on every side of each row. Unwritten slots must never be read.
    memory = torch.full((2, 5, capacity + 2, 4, 7), GUARD, device=DEVICE)
    caches = memory[:, 1:-1, 1:-1, 1:-1, 1:-1]
    caches[:, [2, 0]] = torch.nan
    guards = memory == GUARD

    for call in range(n_calls):
        calls = [call, max(call - 2, 0)]  # the second sequence starts two calls later
        spans = [slice(i * n_new, (i + 1) * n_new) for i in calls]
        new = [torch.stack([x[0, spans[0]], x[1, spans[1]]]) for x in (queries, keys, values)]
        before = caches[:, 0].clone()
        mixed = cached_attention(
            new[0], *caches, integers([span.start for span in spans]), keys=new[1], values=new[2],
            cache_rows=integers([2, 0 if call >= 2 else -1], torch.int32), **options,
        )  # fmt: skip
        assert_equals_twin(mixed[0], expected[0, spans[0]])
        assert_equals_twin(mixed[1], expected[1, spans[1]] * (call >= 2))
        assert (memory[guards] == GUARD).all()
        if call < 2:
            torch.testing.assert_close(caches[:, 0], before, equal_nan=True)


def test_a_long_cache_takes_several_tiles_of_keys():
    random = randoms()
    (queries, keys, values), residual = random(3, 1, 150, 1, 128), random(1, 2, 1, 128)
    mixed = cached_attention(queries[:, -2:], keys, values, integers([148]), residual=residual)
    assert_equals_twin(mixed, attention(queries, keys, values)[:, -2:] + residual)


def test_positions_may_pass_32_bits():
    queries, keys, values = randoms()(3, 1, 6, 1, 4)
    caches = torch.zeros(2, 1, 11, 1, 4, device=DEVICE)
    mixed = cached_attention(
        queries, *caches, integers([2**40]), keys=keys, values=values, window=3
    )
    assert_equals_twin(mixed[:, 2:], attention(queries, keys, values, window=3)[:, 2:])


@pytest.mark.parametrize("n_tokens", [2, 6])
def test_no_index_leads_outside_the_cache(n_tokens):
    new = randoms()(4, n_tokens, 1, 3)
    memory = torch.full((2, 4, 6, 1, 3), GUARD, device=DEVICE)
    starts, rows = integers([1000 - 2**32, 10**9, 0, 0]), integers([0, 1, 2, -5])
    mixed = cached_attention(new, *memory[:, 1:3], starts, keys=new, values=new, cache_rows=rows)
    assert (memory[:, [0, 1, 3]] == GUARD).all()
    assert (mixed[[0, 2, 3]] == 0).all()


@needs_gpu
def test_offsets_may_pass_32_bits():
    cache = torch.zeros(3, 2**23, 1, 128, dtype=torch.float16, device=DEVICE)
    new = randoms()(1, 3, 1, 128, dtype=torch.float16)
    append_to_cache(cache, new, integers([0]), cache_rows=integers([2], torch.int32))
    assert torch.equal(cache[2:, :3], new)
    mixed = cached_attention(new, cache, cache, None, cache_rows=integers([2], torch.int32))
    assert_equals_twin(mixed, attention(new, new, new), torch.float16)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"queries": x[0]}, "queries has shape"),
        (lambda x: {"queries": x.double()}, "must be float32"),
        (lambda x: {"queries": x.half()}, "same dtype"),
        (lambda x: {"queries": x.transpose(2, 3)}, "must be contiguous"),
        (lambda x: {"queries": x[:, :, :3]}, "cannot serve 3"),
        (lambda x: {"queries": x[:1], "starts": None}, "pass cache_rows"),
        (lambda x: {"starts": integers([0])}, "starts must be"),
        (lambda x: {"starts": integers([0, 0], torch.float32)}, "int32 or int64"),
        (lambda x: {"window": 7}, "capacity of 9"),
        (lambda x: {"window": 0}, "at least 1"),
        (lambda x: {"keys": x}, "both keys and values"),
        (lambda x: {"keys": x[:, :2], "values": x[:, :2]}, "number of tokens"),
        (lambda x: {"residual": x[:, :2]}, "residual must"),
    ],
)
def test_bad_arguments_are_refused(change, message):
    queries, cache = randoms()(2, 3, 4, 4), torch.zeros(2, 8, 4, 4, device=DEVICE)
    good = {
        "queries": queries,
        "key_cache": cache,
        "value_cache": cache,
        "starts": integers([0, 0]),
    }
    with pytest.raises((TypeError, ValueError), match=message):
        cached_attention(**good | change(queries))
    assert not cache.any()
