"""The PyTorch model's own promises. tests/test_interop.py holds it against transformers."""

from dataclasses import replace

import pytest
import torch

from fastdt.models import DecisionTransformer
from fastdt.spec import ActingSpec, ModelSpec
from tests.episodes import MEMORY_VARIANTS, SMALL, VARIANTS, assert_close, random_checkpoint

VARIANTS = VARIANTS | MEMORY_VARIANTS


def random_window(spec, length):
    generator = torch.Generator().manual_seed(0)
    shapes = (), spec.state_shape, (spec.n_actions,)
    floats = [torch.randn(1, length, *shape, generator=generator) for shape in shapes]
    return [*floats, torch.arange(length)[None]]


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_spec_knows_the_weights(variant):
    weights = DecisionTransformer(VARIANTS[variant]).weights()
    assert {name: w.shape for name, w in weights.items()} == VARIANTS[variant].weight_shapes()


@pytest.mark.parametrize(
    "variant",
    ["small", "sliding", "torchrl", "d3rlpy_discrete", "kzl_atari", "spans_dt", "coberl", "lstm"],
)
@pytest.mark.parametrize("filler", [0, -10])
@torch.no_grad()
def test_masked_padding_changes_nothing(variant, filler):
    spec = VARIANTS[variant]
    model = DecisionTransformer.from_checkpoint(random_checkpoint(spec))
    window = random_window(spec, 2)
    padded = [torch.cat([torch.full_like(x, filler), x], 1) for x in window]
    outputs = model(*padded, mask=torch.tensor([[False, False, True, True]]))
    assert outputs.isfinite().all()
    assert_close(outputs[:, 2:], model(*window), 1e-5)


@torch.no_grad()
def test_sliding_reaches_back_its_history_and_no_further():
    spec = replace(SMALL, attention="sliding")
    model = DecisionTransformer.from_checkpoint(random_checkpoint(spec))
    window = random_window(spec, 20)

    def change_from(n_steps):
        return (
            (model(*(x[:, -n_steps:] for x in window))[0, -1] - model(*window)[0, -1]).abs().max()
        )

    assert change_from(spec.history_steps) < 1e-5 < change_from(spec.history_steps - 1)


def test_a_window_longer_than_the_context_is_refused():
    with pytest.raises(ValueError, match="the context is 4"):
        DecisionTransformer(SMALL)(*random_window(SMALL, 5))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"n_heads": 3}, "must divide the width"),
        ({"context": 0}, "context must be between"),
        ({"context": 2.5}, "context must be an integer"),
        ({"n_layers": 10**9}, "n_layers must be between"),
        ({"activation": "mish"}, "activation must be one of"),
        ({"attention": "sliding", "slots": "from_start"}, "tied to the window"),
        ({"attention": "sliding", "shared_timestep": True}, "tied to the window"),
        ({"attention": "sliding", "padded_context": 20}, "tied to the window"),
        ({"n_layers": 0}, "n_layers must be between 1"),
        ({"lstm": True}, "needs attention='sliding'"),
        ({"span_ramp": 4}, "needs attention='sliding'"),
        ({"gated": True, "post_norm": True}, "not post_norm"),
        ({"state_shape": (4, 84, 84)}, "with convs"),
        ({"state_shape": (1, 2, 2), "convs": [{"channels": 1, "kernel": 3, "stride": 1}]}, "shape"),
    ],
)
def test_an_impossible_model_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        ModelSpec(**{"state_shape": (11,), "n_actions": 3} | fields)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"state_std": [1, 0, 1, 1, 1]}, "state_std is a divisor"),
        ({"state_mean": [0, float("nan")]}, "state_mean must be a finite number"),
        ({"state_mean": [0, 0]}, "state_mean has 2 values, but the model needs 5"),
        ({"return_scale": 0}, "return_scale must be positive"),
        ({"action_low": 1, "action_high": [2, 0, 2]}, "must not exceed"),
        ({"return_low": 5, "return_high": 0}, "return_low must not exceed"),
        ({"sample": True}, "needs a distribution"),
        ({"observation_keys": [{"name": "a", "shape": [4]}]}, "observation_keys hold 4 values"),
    ],
)
def test_impossible_units_are_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        ActingSpec(**fields).check_fits(SMALL)
