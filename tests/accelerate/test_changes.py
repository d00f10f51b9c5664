"""No call answers from a model that has changed since `accelerate` read it."""

from argparse import Namespace

import numpy as np
import pytest
import torch
from torch import nn

from fastdt import accelerate
from fastdt._engine import Fingerprint
from fastdt.interop.accelerate.imported import SETTLING_CALLS
from support import loops, packages
from support.loops import Sizes
from support.twins import Twins, assert_same
from tests.accelerate import lookalikes
from tests.accelerate.lookalikes import MinDt
from tests.accelerate.test_live_model import WINDOW, layer

SIZES = Sizes()


@pytest.fixture
def twins():
    return Twins(MinDt, SIZES)


def play(twins, change, loop=loops.min_dt):
    """An episode in which both models change once the window slides. Every call is compared."""
    steps = iter(range(100))

    def call(*args, **kwargs):
        if next(steps) == 9:
            assert twins.n_declined == 0
            for model in twins:
                change(model)
            twins.n_declined = 0  # a change may train the model
        return twins(*args, **kwargs)

    loop(call, SIZES, 15 + SETTLING_CALLS)


def optimise(model):
    with torch.enable_grad():
        model.train()(*WINDOW)[1].square().sum().backward()
    torch.optim.SGD(model.eval().parameters(), lr=0.1).step()


def fused_step(model):
    """Moves one row, and leaves the version counter alone."""
    weight = layer(model).weight
    weight.grad = torch.zeros_like(weight)
    weight.grad[37] = torch.linspace(-1, 1, SIZES.width)
    torch.optim.Adam([weight], lr=0.5, fused=True).step()


def scaled_state(model):
    return {name: 0.9 * value for name, value in model.state_dict().items()}


def replace_head(model):
    model.predict_action = nn.Sequential(model.predict_action[0]).eval()


def transpose(model):
    weight = model.transformer[0].attention.v_net.weight
    weight.data = weight.data.t()


def swap_rows(model):
    values = layer(model).weight.detach().numpy()
    values[[40, 72]] = values[[72, 40]]


CHANGES = {
    "optimiser": optimise,
    "fused_optimiser": fused_step,
    "load_state_dict": lambda model: model.load_state_dict(scaled_state(model)),
    "assigned_state_dict": lambda model: model.load_state_dict(scaled_state(model), assign=True),
    "data_assigned": lambda model: setattr(layer(model).weight, "data", -layer(model).weight.data),
    "one_value": lambda model: layer(model).weight.data[7, 7].add_(3),
    "signs_of_a_column": lambda model: layer(model).weight.data[:, 5].neg_(),
    "swapped_rows": swap_rows,
    "strides": transpose,
    "timestep_in_the_window": lambda model: model.embed_timestep.weight.data[5, 3].add_(1),
    "timestep_to_come": lambda model: model.embed_timestep.weight.data[12, 3].add_(1),
    "other_head": lambda model: model.predict_rtg.bias.data.add_(1),
    "new_layer": replace_head,
    "shared_memory": lambda model: model.share_memory().embed_ln.bias.data.add_(1),
    "setting": lambda model: [setattr(b.attention, "n_heads", 4) for b in model.transformer],
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_picked_up_at_once_and_imported_later(twins, change):
    play(twins, CHANGES[change])
    assert twins.n_declined == SETTLING_CALLS


@pytest.mark.parametrize(
    ("build", "loop", "table", "row"),
    [
        (packages.transformers, loops.transformers, "embed_timestep.weight", 9),
        (packages.transformers, loops.transformers, "encoder.wpe.weight", 0),
        (lookalikes.KzlGym, loops.kzl_gym, "embed_timestep.weight", 4),
        (lookalikes.KzlAtari, loops.kzl_atari, "global_pos_emb", 9),
        (lookalikes.Corl, loops.corl, "timestep_emb.weight", 9),
        (packages.torchrl, loops.torchrl, "transformer.wpe.weight", 16),
    ],
)
def test_the_rows_of_a_table_that_a_call_reads_are_checked(build, loop, table, row):
    def change(model):
        (weight,) = (x for name, x in model.named_parameters() if name.endswith(table))
        weight.data[..., row, 3] += 1

    twins = Twins(build, SIZES)
    play(twins, change, loop)
    assert twins.n_declined == SETTLING_CALLS


def test_a_flip_of_any_bit_changes_the_fingerprint():
    rng = np.random.default_rng(0)
    for size in (1, 63, 64, 65, 4096, 4099):
        values = np.zeros((3, size), np.uint8)
        fingerprint = Fingerprint.of([values])
        for column in range(size):
            values[1, column] = 1 << rng.integers(8)
            assert not (fingerprint.all_match() or fingerprint.rows_match(1, 2))
            assert fingerprint.rows_match(0, 1) and fingerprint.rows_match(2, 9)
            values[1, column] = 0
        assert fingerprint.all_match()


class Negated(nn.Linear):
    def forward(self, x):
        return -super().forward(x)


class Halved(MinDt):
    def forward(self, *args, **kwargs):
        return tuple(x / 2 for x in super().forward(*args, **kwargs))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model: layer(model).register_forward_hook(lambda _, x, y: y * 2), "hooks"),
        (lambda model: layer(model).train(), "training mode"),
        (lambda model: setattr(model.embed_ln, "eps", 0.5), "something else"),
        (lambda model: model.transformer[0].mlp.__setitem__(1, nn.ReLU().eval()), "something else"),
        (lambda model: setattr(layer(model), "__class__", Negated), "something else"),
        (lambda model: setattr(model, "__class__", Halved), "something else"),
        (lambda model: setattr(model.transformer[0].mlp[1], "forward", abs), "something else"),
    ],
)
def test_after_a_change_that_fastdt_cannot_follow_the_original_runs(twins, change, reason):
    for model in twins:
        change(model)
    with pytest.warns(UserWarning, match=reason) as warned:
        loops.min_dt(twins, SIZES, SETTLING_CALLS + 3)
    assert (len(warned), twins.n_declined) == (1, SETTLING_CALLS + 3)


@pytest.mark.parametrize(
    ("owner", "name", "function"),
    [
        (nn.GELU, "forward", lambda self, x: x.relu()),
        (lookalikes.Predictor, "heads", lambda self, x, _: x),
        (MinDt, "forward", lambda self, *inputs: inputs),
    ],
)
def test_a_patched_class_is_followed(twins, monkeypatch, owner, name, function):
    monkeypatch.setattr(owner, name, function)
    twins("forward", *WINDOW)
    assert twins.n_declined == 1


class Scaled(MinDt):
    """Its scales are all 1 at first."""

    def __init__(self, sizes):
        super().__init__(sizes)
        self.options = {"scales": [1.0]}
        self.args = Namespace(scale=1.0)
        self.tensor, self.array = torch.ones(9), np.ones((4, 6))[::-1, ::2]
        self.flags, self.extras = set(), nn.Sequential()

    def forward(self, timesteps, states, actions, returns_to_go):
        scale = self.options["scales"][0] * self.args.scale * (1 + len(self.flags))
        states = self.extras(states * scale * self.tensor.prod() * self.array.prod())
        return super().forward(timesteps, states, actions, returns_to_go)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.options["scales"].insert(0, 2.0),
        lambda model: setattr(model.args, "scale", 2.0),
        lambda model: model.tensor.data[4].add_(1),
        lambda model: model.array[0, 2:].fill(2),
        lambda model: model.flags.add("double"),
        lambda model: model.extras.append(nn.Tanh()),
    ],
    ids=["list", "namespace", "tensor", "array", "set", "empty_container"],
)
def test_a_change_inside_an_attribute_is_followed(change):
    twins = Twins(Scaled, SIZES)
    twins("forward", *WINDOW)
    for model in twins:
        change(model)
    twins("forward", *WINDOW)
    assert twins.n_declined == 1


def test_writing_the_same_values_is_no_change(twins):
    play(twins, lambda model: model.load_state_dict(model.state_dict()))
    assert twins.n_declined == 0


def test_a_model_that_never_rests_is_mentioned(twins):
    with pytest.warns(UserWarning, match="keep changing"):
        for _ in range(100):
            layer(twins.accelerated).bias.add_(0.01)
            twins.accelerated(*WINDOW)


def test_a_frozen_model_is_read_only_by_accelerate():
    twins = Twins(MinDt, SIZES, frozen=True)
    before, kept = twins("forward", *WINDOW), twins.accelerated.forward
    for model in twins:
        layer(model).weight.mul_(2)
    assert_same(twins.accelerated(*WINDOW), before)
    accelerate(twins.accelerated, frozen=True)
    twins("forward", *WINDOW)
    assert_same(kept(*WINDOW), twins.plain(*WINDOW))
