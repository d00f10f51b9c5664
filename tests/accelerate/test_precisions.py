"""`accelerate` and `trace` at a lower precision."""

import importlib

import pytest
import torch
from torch import nn

from fastdt import accelerate, explain, trace
from fastdt.compiler import compile_policy, ops
from fastdt.interop.accelerate import self_check
from support.loops import Sizes
from support.twins import built
from tests.accelerate.lookalikes import MinDt

SIZES, STATE_SIZE = Sizes(width=64), 50
ERRORS = {"int16": (1e-5, 1e-3), "bfloat16": (1e-3, 5e-2), "int8": (1e-3, 5e-2)}


class Own(nn.Module):
    """No adapter knows it."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(STATE_SIZE, 64), nn.Linear(64, 40)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(64, 2, 128, batch_first=True) for _ in range(2)
        )

    def forward(self, states):
        x, mask = self.embed(states), nn.Transformer.generate_square_subsequent_mask(len(states[0]))
        for layer in self.layers:
            x = layer(x, mask)
        return self.head(x).tanh()


def min_dt_window(n_steps=SIZES.context):
    return torch.arange(n_steps)[None], *(torch.randn(1, n_steps, n) for n in (5, 3, 1))


@pytest.mark.parametrize("precision", ERRORS)
def test_an_adapter_rounds(precision):
    plain, model = built(MinDt, SIZES), accelerate(built(MinDt, SIZES), precision=precision)
    window, (low, high) = min_dt_window(), ERRORS[precision]
    assert low < (model(*window)[1] - plain(*window)[1]).abs().max() < high
    assert "imported" in explain(model)


@pytest.mark.parametrize("precision", ERRORS)
def test_a_traced_call_rounds(precision):
    plain, model = built(Own), accelerate(built(Own), precision=precision)
    for states in torch.randn(3, 1, 6, STATE_SIZE):
        error = (model(states) - plain(states)).abs().max()
    low, high = ERRORS[precision]
    assert low < error < high


def test_a_slip_smaller_than_the_rounding_is_still_caught():
    class Fork(MinDt):
        def forward(self, timesteps, states, actions, returns_to_go):
            return super().forward(timesteps, 1.01 * states, actions, returns_to_go)

    assert "imported" not in explain(accelerate(built(Fork, SIZES), precision="int8"))


def test_a_wrong_trace_is_caught_although_rounding_would_hide_it(monkeypatch):
    emit = importlib.import_module("fastdt.compiler.emit")
    monkeypatch.setattr(emit, "_floats", lambda x: (1.002 * x).astype("f", "C"))
    model = accelerate(built(Own), precision="int8")
    for states in torch.randn(2, 1, 6, STATE_SIZE):
        model(states)
    assert "since its trace gives results that differ" in explain(model)


def test_a_model_that_rounding_harms_runs_its_own_code(monkeypatch):
    monkeypatch.setitem(self_check.TOLERANCES, "int8", 1e-4)
    assert "imported" not in explain(accelerate(built(MinDt, SIZES), precision="int8"))
    model = accelerate(built(Own), precision="int8")
    for states in torch.randn(2, 1, 6, STATE_SIZE):
        model(states)
    assert "since in int8 its trace" in explain(model)


def test_a_traced_models_embedding_and_head_stay_in_float32():
    model = built(Own)
    sizes = {"observation_shape": (STATE_SIZE,), "n_actions": 40, "context": 4}
    checkpoint = trace(lambda _, states, *rest: model(states), **sizes, target_return=1).checkpoint
    program = compile_policy(checkpoint.model, checkpoint.weights)
    maps = [op for stage in program.stages.values() for op in stage.ops if type(op) is ops.Linear]
    assert [op.weight.shape for op in maps if op.full_precision] == [(1, 64, 50), (1, 40, 64)]


@pytest.mark.parametrize("precision", ["float16", "int4", None])
def test_other_precisions_are_refused(precision):
    with pytest.raises(ValueError, match="precision must be one of"):
        accelerate(built(Own), precision=precision)
