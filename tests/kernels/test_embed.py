import pytest
import torch
from torch.nn import functional

from fastdt_kernels.embed import InputProjection, KeptTokens, LayerNorm, Table, embed
from fastdt_kernels.timeline import Timeline
from tests.kernels.twins import DEVICE, GUARD, assert_equals_twin, integers, randoms

WINDOW = Timeline(per_step=3, context=4, window_steps=4, padded=False, sliding=False)


@pytest.mark.parametrize(("n_inputs", "width"), [(1, 2), (15, 128), (70, 150)])
def test_a_step_is_projected_positioned_normalised_and_kept(n_inputs, width):
    random, rows, steps = randoms(), [2, -1, 0], [0, 3, 9]
    source = InputProjection(
        random(3, n_inputs + 1), random(3, n_inputs, width), random(3, width), random(3, width)
    )
    time, newest, slots, (gain, bias) = (
        random(7, width),
        random(20, width),
        random(12, width),
        random(2, width),
    )
    kept = torch.full((4, WINDOW.capacity, width), GUARD, device=DEVICE)
    given, copy = integers([rows, steps]), integers([[0] * 3] * 2)
    tokens, places = embed(
        source, given, WINDOW, activation="tanh", keep=kept, steps_copy=copy,
        tables=[Table(time, "timestep"), Table(newest, "newest_timestep")],
        scaling=LayerNorm(0.01, gain, bias), tables_after=[Table(slots, "slot_from_start")],
    )  # fmt: skip

    x = torch.einsum("ni,tiw->ntw", source.inputs[:, :-1].double(), source.weight.double())
    x = x + source.bias
    x[:, -1] += source.last
    x = x.tanh() + time[integers([[0, 0, 0], [2, 3, 3], [6, 6, 6]])] + newest[steps, None]
    x = functional.layer_norm(x, (width,), gain.double(), bias.double(), 0.01)
    x += slots[integers([[0, 0, 1], [8, 9, 10], [8, 9, 10]])]
    assert_equals_twin(tokens, x.flatten(0, 1))
    assert torch.equal(copy, given)
    assert places.cache_rows.tolist() == rows
    assert (places.starts.tolist(), places.newest.tolist()) == ([-1, 8, 8], [1, 10, 10])
    # Step 0 has no last action, and a spare row stores nothing.
    assert places.slots.tolist() == [-1, 30, 31, -1, -1, -1, 8, 9, 10]
    assert (kept != GUARD).any(2).sum(1).tolist() == [3, 0, 2, 0]


@pytest.mark.parametrize("padded", [False, True])
def test_a_prefix_holds_the_kept_tokens_of_the_next_window(padded):
    timeline = WINDOW._replace(window_steps=6, padded=True) if padded else WINDOW
    padding = torch.tensor([[-1.0], [-2.0], [-3.0]], device=DEVICE) if padded else None
    kept = torch.full((1, timeline.capacity, 1), torch.nan, device=DEVICE)
    for step in range(9):  # past K, K + 1 and a turn of the ring
        new = 100.0 + torch.arange(3 * step - 1, 3 * step + 2, device=DEVICE)[:, None]
        embed(new, integers([[0], [step]]), timeline, keep=kept)
        prefix, places = embed(
            KeptTokens(kept, padding), integers([[0], [step]]), timeline, prefix=True
        )

        real = list(range(100 + 3 * max(0, step - 2), 100 + 3 * step + 2))
        known = [-1, -2, -3] * (5 - (len(real) + 1) // 3) + real if padded else real
        assert prefix[:, 0].tolist() == known + [0] * (timeline.prefix_tokens - len(known))
        assert places.slots.tolist() == list(range(timeline.prefix_tokens))


@pytest.mark.parametrize("step", [0, 4, 5, 9, 10, 2**40 + 3])
def test_a_sliding_step_keeps_its_place_in_the_ring_for_ever(step):
    timeline = WINDOW._replace(sliding=True)
    _, places = embed(randoms()(3, 4), integers([[1], [step]]), timeline)
    positions = range(3 * step - 1, 3 * step + 2)
    assert places.slots.tolist() == [15 + p % 15 if p >= 0 else -1 for p in positions]
    start = places.starts.item()
    assert (start - positions[0]) % 15 == 0
    assert start == positions[0] or 14 <= start < 30  # a whole window still lies before it
