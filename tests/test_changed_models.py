"""A checkpoint holds no code, so a module with other arithmetic must not be saved as fastdt's."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from fastdt.models import DecisionTransformer
from fastdt.models.layers import Block
from fastdt.models.trajectory_transformer import TrajectoryTransformer
from tests.episodes import SMALL
from tests.planning.models import tiny


class Sharper(Block):
    def attention(self, queries, *others):
        return super().attention(2 * queries, *others)


class Squashed(DecisionTransformer):
    def forward(self, *inputs):
        return super().forward(*inputs).tanh()


class Paired(DecisionTransformer):
    def forward(self, *inputs):
        return super().forward(*inputs), None


class WithCritic(DecisionTransformer):
    def __init__(self):
        super().__init__(SMALL, dropout=0.5)
        self.critic = torch.nn.Linear(SMALL.width, 1)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model.blocks[1], "__class__", Sharper),
        lambda model: setattr(model, "__class__", Squashed),
        lambda model: setattr(model, "__class__", Paired),
        lambda model: setattr(model.final_norm, "eps", 0.1),
        lambda model: setattr(model.blocks[0], "spec", replace(SMALL, activation="gelu")),
        lambda model: model.embed_action.register_forward_hook(lambda _, inputs, x: 0 * x),
    ],
)
def test_other_arithmetic_is_refused(change):
    torch.manual_seed(0)
    change(model := DecisionTransformer(SMALL))
    with pytest.raises(ValueError, match="cannot be saved"):
        model.weights()


def test_a_changed_trajectory_transformer_is_refused():
    model = TrajectoryTransformer.from_checkpoint(checkpoint := tiny())
    np.testing.assert_equal(model.weights(), checkpoint.weights)
    model.blocks[0].__class__ = Sharper
    with pytest.raises(ValueError, match="cannot be saved"):
        model.weights()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_the_same_arithmetic_is_saved_and_left_as_it_was(dtype):
    model = WithCritic().to(dtype)
    model.blocks[0].eval()
    modes, random_state = [x.training for x in model.modules()], torch.get_rng_state()
    assert model.weights().keys() == {*SMALL.weight_shapes(), "critic.weight", "critic.bias"}
    assert [x.training for x in model.modules()] == modes
    assert torch.equal(torch.get_rng_state(), random_state)
