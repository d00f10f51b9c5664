"""Other blocks for a Decision Transformer: GTrXL's, adaptive spans, RMSNorm and gated MLPs."""

import numpy as np
import pytest

import fastdt
from fastdt.comparison import largest_action_difference
from fastdt.interop import load_checkpoint
from tests.episodes import MEMORY_VARIANTS, random_checkpoint
from tests.training.runs import TINY, logged, random_data, weights_in

pytestmark = pytest.mark.usefixtures("no_curves")

GTRXL = TINY | {"gated": True, "relative_positions": True, "span_ramp": 2, "log_every": 1}


def spans_in(folder):
    return np.concatenate([x for name, x in weights_in(folder).items() if name.endswith(".spans")])


def test_the_penalty_shrinks_spans_and_they_stay_in_bounds(tmp_path):
    settings = GTRXL | {"learning_rate": 0.15, "schedule": "constant"}
    fastdt.train(random_data(), dear := tmp_path / "dear", span_penalty=10, **settings)
    fastdt.train(random_data(), free := tmp_path / "free", span_penalty=0, **settings)
    model = load_checkpoint(dear).model
    assert (model.gated, model.relative_positions, model.attention) == (True, True, "sliding")
    assert (spans_in(dear) == 0).all()
    assert (spans_in(free) == 1).all()  # no key of a window lies on a whole span's ramp
    assert logged(dear, "span_1")[12] == 0
    assert logged(dear, "loss")[1] - logged(free, "loss")[1] == pytest.approx(10 * 2 * 4)


def test_a_new_context_would_change_the_spans(tmp_path):
    fastdt.train(random_data(), tmp_path / "a", **GTRXL | {"steps": 1})
    with pytest.raises(ValueError, match="context is 4"):
        fastdt.train(random_data(), tmp_path / "b", init=tmp_path / "a", context=8)


def test_windows_cannot_train_an_lstm(tmp_path):
    start = random_checkpoint(MEMORY_VARIANTS["coberl"])
    model = start.model
    data = random_data(model.state_shape, choices=model.n_actions)
    with pytest.raises(ValueError, match="LSTM"):
        fastdt.train(data, tmp_path, init=start, steps=1)


def test_rms_norm_and_gated_mlps_train_and_act(tmp_path):
    settings = TINY | {
        "rms_norm": True,
        "gated_mlp": True,
        "width": 16,
        "log_every": 1,
        "steps": 40,
    }
    fastdt.train(random_data(), tmp_path, **settings)
    checkpoint, losses = load_checkpoint(tmp_path), logged(tmp_path, "loss")
    assert checkpoint.weights["blocks.0.mlp_in.weight"].shape == (128, 16)
    assert "final_norm.bias" not in checkpoint.weights
    assert losses[40] < losses[1]
    assert largest_action_difference(checkpoint) < 1e-4
