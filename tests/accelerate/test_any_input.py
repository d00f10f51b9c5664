"""A result depends on the call alone, whatever came before it and whatever it is given."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from fastdt.interop.accelerate.windows import MAX_STEPS, WindowRunner
from fastdt.models import DecisionTransformer
from support import loops, packages
from support.loops import Sizes
from support.twins import Twins, assert_same
from tests.episodes import VARIANTS, assert_close, random_checkpoint

SIZES = Sizes()


def window(n_rows=1, n_steps=SIZES.context, seed=0, **changes):
    generator = torch.Generator().manual_seed(seed)
    sizes = {"states": SIZES.state, "actions": SIZES.actions, "returns_to_go": 1}
    floats = {k: torch.randn(n_rows, n_steps, n, generator=generator) for k, n in sizes.items()}
    return (
        floats | {"timesteps": torch.randint(50, (n_rows, n_steps), generator=generator)} | changes
    )


@pytest.fixture
def twins():
    return Twins(packages.transformers, SIZES)


@pytest.mark.parametrize(
    ("variant", "threads"),
    [
        ("small", 1),
        ("long_context", 3),
        ("gym", 2),
        ("one_layer", 1),
        ("one_step", 1),
        ("no_return", 1),
        ("min_dt", 1),
        ("online_dt", 2),
        ("d3rlpy_discrete", 1),
    ],
)
def test_any_sequence_of_windows_gives_the_same_bits_as_a_first_call(variant, threads):
    checkpoint, rng = random_checkpoint(VARIANTS[variant]), np.random.default_rng(0)
    spec, model = checkpoint.model, DecisionTransformer.from_checkpoint(checkpoint)
    fresh = WindowRunner(checkpoint)
    torch.set_num_threads(threads)
    used = WindowRunner(checkpoint)
    torch.set_num_threads(1)
    # Few distinct values, so that unrelated windows often share some tokens.
    sizes = 1, spec.state_size, spec.n_actions
    steps = [
        rng.normal(size=(2, size)).astype("f")[rng.integers(2, size=(4, 400))] for size in sizes
    ]
    steps.append(np.tile(np.arange(400) % 50, (4, 1)))

    end, length, n_rows, newest_only, tokens, n_saved = 1, 1, 1, False, "state", 0
    for _ in range(80):
        move = rng.choice(["step"] * 8 + ["repeat", "jump", "edit", "rows", "reading"])
        if move == "step":
            end, length = end + 1, min(length + 1, spec.context)
        elif move == "jump":
            length = rng.integers(1, spec.context + 1)
            end = rng.integers(length, 300)
        elif move == "edit":
            values, step = steps[rng.integers(4)], end - 1 - rng.integers(length)
            values[0, step] = (values[0, step] + 1) % 50
        elif move == "rows":
            n_rows = rng.integers(1, 5)
        elif move == "reading":
            newest_only, tokens = rng.random() < 0.5, rng.choice(["state", "state, action"])
        inputs = [x[:n_rows, end - length : end].copy() for x in steps]
        if move == "step":
            inputs[2][:, -1] = 0
        if rng.random() < 0.5:
            used.engine.prepare()
        elif rng.random() < 0.5:
            time.sleep(rng.uniform(0, 3e-4))  # the worker may be anywhere

        options = {"n_rows": n_rows, "context": None, "tokens": tokens, "newest_only": newest_only}
        before = used.engine.n_computed
        outputs = used.on_episodes(*inputs, **options)
        n_saved += used.engine.n_computed - before <= 4 * n_rows
        fresh.on_episodes(*(x[:, :1] * 0 + 7 for x in inputs), **options)  # shares nothing
        np.testing.assert_array_equal(outputs, fresh.on_episodes(*inputs, **options))
        returns, *rest = map(torch.from_numpy, inputs)
        expected = model(returns[..., 0], *rest)[:, -outputs.shape[1] :]
        assert_close(outputs[:, :, 0], expected.tanh() if spec.head == "tanh" else expected)
    assert n_saved > 20


def test_every_instruction_set(instruction_set):
    twins = Twins(packages.transformers, SIZES)
    loops.transformers(twins, SIZES, 10, return_dict=True)
    assert twins.n_declined == 0


def test_batches_and_windows_of_any_size(twins):
    for n_rows, n_steps in [(1, 1), (40, 6), (2, 70), (1, 3)]:
        twins("forward", **window(n_rows, n_steps))
    twins("forward", **{name: x[::2, 1::2] for name, x in window(4, 12).items()})
    twins("forward", **window(timesteps=torch.arange(6, dtype=torch.int32).expand(1, 6)))
    assert twins.n_declined == 0


@pytest.mark.parametrize("dtype", [torch.long, torch.float32, torch.bool])
def test_masks_with_holes(twins, dtype):
    real = torch.tensor([[1, 1, 0, 1, 0, 0], [0, 1, 1, 0, 1, 1]]).bool()
    inputs = window(2, attention_mask=real.to(dtype), return_dict=False)
    for expected, actual in zip(*(model(**inputs) for model in twins), strict=True):
        assert_close(actual[real], expected[real])
    assert twins.n_declined == 0


def test_results_are_the_callers_own(twins):
    first = twins("forward", **window())
    kept = {name: x.clone() for name, x in first.items()}
    for x in twins("forward", **window()).values():
        assert x.is_contiguous()
        x.zero_()
    twins("forward", **window())
    twins("forward", **window(seed=1))
    assert_same(dict(first), kept)


@pytest.mark.parametrize(
    "changes",
    [
        {"output_hidden_states": True},
        {"attention_mask": torch.zeros(1, 6)},
        {"attention_mask": torch.full((1, 6), 2)},
        {"timesteps": torch.zeros(1, 1, dtype=torch.long)},
        {"states": torch.nn.Parameter(torch.ones(1, 6, 5))},
        {"an_option_of_a_later_release": 1},
        window(MAX_STEPS // 6 + 1),
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_the_original_answers_unusual_calls(twins, changes):
    twins("forward", **window() | changes)
    assert twins.n_declined == 1
    twins("forward", **window())
    assert twins.patch.imported.adapter or "output_hidden_states" in changes


@pytest.mark.parametrize(
    "changes",
    [
        {"timesteps": torch.full((1, 6), 4096)},
        {"timesteps": torch.full((1, 6), -1)},
        {"timesteps": torch.zeros(1, 6)},
        {"states": torch.zeros(1, 6, 4)},
        {"states": torch.zeros(1, 6, 5).double()},
        {"states": np.zeros((1, 6, 5), np.float32)},
        {"actions": torch.zeros(1, 5, 3)},
        {"returns_to_go": torch.zeros(1, 6)},
        {"returns_to_go": None},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_bad_input_raises_the_originals_error(twins, changes):
    with pytest.raises(Exception) as original:
        twins.plain(**window(**changes))
    with pytest.raises(original.type):
        twins.accelerated(**window(**changes))
    assert twins.n_declined == 1


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_a_wild_value_leaves_no_trace(twins, value):
    before, inputs = twins("forward", **window()), window()
    inputs["states"][0, 3, 0] = value
    expected, actual = (model(**inputs).action_preds for model in twins)
    torch.testing.assert_close(actual, expected, equal_nan=True, rtol=0, atol=0)
    assert torch.equal(twins("forward", **window()).last_hidden_state, before.last_hidden_state)


def test_threads_can_share_a_model(twins):
    @torch.no_grad()
    def play(seed):
        for step in range(10):
            twins("forward", **window(seed=seed + 10 * step))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(play, range(3)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_go_on(twins):
    loops.transformers(twins, SIZES, 8)
    if (child := os.fork()) == 0:
        try:
            loops.transformers(twins, SIZES, 10)
            os._exit(twins.n_declined)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
