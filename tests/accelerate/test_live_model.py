"""An accelerated model is still the user's: it trains, changes, is copied, and can be restored."""

import copy
import gc
import inspect
import pickle
import warnings
import weakref

import pytest
import torch
from torch import nn

from fastdt import accelerate
from fastdt.interop.accelerate.stand_in import SETTLING_CALLS
from tests.accelerate import lookalikes, loops
from tests.accelerate.lookalikes import MinDt
from tests.accelerate.loops import Sizes
from tests.accelerate.twins import Twins, assert_same, built

SIZES = Sizes()
WINDOW = torch.arange(6)[None], *(torch.linspace(-1, 1, 6 * n).view(1, 6, n) for n in (5, 3, 1))


@pytest.fixture
def twins():
    return Twins(MinDt, SIZES)


def layer(model):
    return model.transformer[1].mlp[0]


def optimise(model):
    with torch.enable_grad():
        model.train()(*WINDOW)[1].square().sum().backward()
    torch.optim.SGD(model.eval().parameters(), lr=0.1).step()


def scaled_state(model):
    return {name: 0.9 * value for name, value in model.state_dict().items()}


def replace_head(model):
    model.predict_action = nn.Sequential(model.predict_action[0]).eval()


CHANGES = {
    "optimiser": optimise,
    "load_state_dict": lambda model: model.load_state_dict(scaled_state(model)),
    "assigned_state_dict": lambda model: model.load_state_dict(scaled_state(model), assign=True),
    "data_in_place": lambda model: layer(model).weight.data.mul_(1.5),
    "data_assigned": lambda model: setattr(layer(model).weight, "data", -layer(model).weight.data),
    "numpy_view": lambda model: layer(model).bias.detach().numpy().fill(0.5),
    "one_value": lambda model: layer(model).weight[7, 7].add_(3),
    "other_head": lambda model: model.predict_rtg.bias.data.add_(1),
    "new_layer": replace_head,
    "shared_memory": lambda model: model.share_memory().embed_ln.bias.data.add_(1),
    "setting": lambda model: [setattr(b.attention, "n_heads", 4) for b in model.transformer],
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_the_middle_of_an_episode_is_picked_up(twins, change):
    steps = iter(range(100))

    def call(*args, **kwargs):
        if next(steps) == 9:
            for model in twins:
                CHANGES[change](model)
            twins.n_declined = 0
        return twins(*args, **kwargs)

    loops.min_dt(call, SIZES, 15 + SETTLING_CALLS)
    assert twins.n_declined == SETTLING_CALLS


def test_one_value_written_through_data_is_picked_up_by_the_next_episode(twins):
    loops.min_dt(twins, SIZES, 9)
    for model in twins:
        layer(model).weight.data[7, 7] += 3
    loops.min_dt(twins, SIZES, SETTLING_CALLS + 5)
    assert twins.n_declined == SETTLING_CALLS


def test_switching_modes_is_no_change(twins):
    twins.accelerated.train().eval().to("cpu").requires_grad_(False)
    with torch.inference_mode():
        twins("forward", *WINDOW)
    assert twins.n_declined == 0


def test_a_model_made_in_inference_mode():
    with torch.inference_mode():
        twins = Twins(MinDt, SIZES)
        twins("forward", *WINDOW)
    assert twins.n_declined == 0


def test_applying_it_in_training_mode_changes_neither_mode_nor_random_numbers():
    model, state = built(MinDt, SIZES).train(), torch.get_rng_state()
    assert accelerate(model) is model
    assert all(part.training for part in model.modules())
    assert torch.equal(torch.get_rng_state(), state)
    model.eval()(*WINDOW)
    assert model.forward.stand_in.adapter is not None


def test_training_runs_the_original_without_a_word(twins):
    with torch.enable_grad(), warnings.catch_warnings(action="error"):
        assert twins.accelerated.train()(*WINDOW)[1].requires_grad


def test_forgotten_no_grad_is_mentioned_once(twins):
    with torch.enable_grad(), pytest.warns(UserWarning, match=r"torch\.no_grad") as warned:
        assert all(twins("forward", *WINDOW)[1].requires_grad for _ in range(3))
    assert len(warned) == 1


@pytest.mark.filterwarnings("ignore")
def test_autocast_export_and_vmap_see_the_original(twins):
    with torch.autocast("cpu"):
        twins("forward", *WINDOW)
    other = WINDOW[0], -WINDOW[1], *WINDOW[2:]
    exported = torch.export.export(twins.accelerated, WINDOW).module()
    assert_same(exported(*other), twins.plain(*other))
    mapped = torch.vmap(twins.accelerated)(*(x[None] for x in WINDOW))
    assert_same(tuple(x[0] for x in mapped), twins.plain(*WINDOW))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model: layer(model).register_forward_hook(lambda _, x, y: y * 2), "hooks"),
        (lambda model: layer(model).train(), "training mode"),
        (lambda model: setattr(model.embed_ln, "eps", 0.5), "something else"),
        (lambda model: model.transformer[0].mlp.__setitem__(1, nn.ReLU().eval()), "something else"),
    ],
)
def test_after_a_change_that_fastdt_cannot_follow_the_original_runs(twins, change, reason):
    for model in twins:
        change(model)
    with pytest.warns(UserWarning, match=reason) as warned:
        loops.min_dt(twins, SIZES, SETTLING_CALLS + 3)
    assert (len(warned), twins.n_declined) == (1, SETTLING_CALLS + 3)


def test_a_model_that_never_rests_is_mentioned(twins):
    with pytest.warns(UserWarning, match="keep changing"):
        for _ in range(100):
            layer(twins.accelerated).bias.add_(0.01)
            twins.accelerated(*WINDOW)


def test_undoing_leaves_no_trace():
    model = built(lookalikes.KzlGym, SIZES)
    attributes, state = vars(model).copy(), copy.deepcopy(model.state_dict())
    signature = inspect.signature(model.get_action)
    accelerate(accelerate(model))
    assert inspect.signature(model.get_action) == signature
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert vars(accelerate(model, enabled=False)) == attributes
    assert vars(accelerate(model, enabled=False)) == attributes


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_a_plain_model_of_its_own(twins, duplicate):
    assert b"fastdt" not in pickle.dumps(twins.accelerated)
    other = duplicate(twins.accelerated)
    layer(twins.accelerated).weight.zero_()
    assert_same(other(*WINDOW), twins.plain(*WINDOW))
    assert_same(duplicate(accelerate(other))(*WINDOW), twins.plain(*WINDOW))


def test_it_is_freed():
    model = weakref.ref(accelerate(built(MinDt, SIZES)))
    gc.collect()
    assert model() is None


def test_a_subclass_that_computes_the_same_is_accepted_inside_a_wrapper():
    class Renamed(MinDt):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    twins = Twins(lambda: nn.DataParallel(Renamed(SIZES)))
    twins("__call__", *WINDOW)
    assert twins.n_declined == 0


class ClipsStates(MinDt):
    def forward(self, timesteps, states, actions, returns_to_go):
        return super().forward(timesteps, states.clamp(-10, 10), actions, returns_to_go)


class CapsTimesteps(MinDt):
    def forward(self, timesteps, **inputs):
        return super().forward(timesteps.clamp(max=90), **inputs)


class ReturnsLoss(MinDt):
    def forward(self, **inputs):
        return {"loss": super().forward(**inputs)[1].sum()}


class Reordered(MinDt):
    def forward(self, states, timesteps, actions, returns_to_go):
        return super().forward(timesteps, states, actions, returns_to_go)


class Remembers(MinDt):
    def forward(self, **inputs):
        self.last = super().forward(**inputs)
        return self.last


class ReadsRewards(lookalikes.KzlGym):
    def get_action(self, states, actions, rewards, returns_to_go, timesteps):
        return super().get_action(states, actions, None, returns_to_go - rewards, timesteps)


def with_value_head(sizes):
    model = MinDt(sizes)
    model.value = nn.Linear(2, 1)
    return model


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (ClipsStates, "forward computes something else"),
        (CapsTimesteps, "forward computes something else"),
        (ReturnsLoss, "a dict in place of a tuple"),
        (Reordered, r"takes \(states, timesteps"),
        (Remembers, "attribute last"),
        (ReadsRewards, "get_action computes something else"),
        (with_value_head, r"value\.weight"),
        (lambda sizes: MinDt(sizes).half(), "float16"),
    ],
)
def test_refusals_name_the_cause_and_change_nothing(build, reason):
    model = built(build, SIZES)
    with pytest.raises(ValueError, match=reason):
        accelerate(model)
    assert not {"forward", "get_action"} & vars(model).keys()


@pytest.mark.parametrize("thing", [nn.Linear(2, 2), "runs/hopper", None])
def test_other_things_are_refused(thing):
    with pytest.raises(TypeError, match="not a Decision Transformer from transformers"):
        accelerate(thing)
