"""An accelerated model is still the user's: it trains, is copied, and can be restored."""

import copy
import gc
import inspect
import pickle
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from fastdt import accelerate, explain
from fastdt.interop.accelerate import _ADAPTERS
from fastdt.interop.accelerate.patch import Patch
from support import loops
from support.loops import Sizes
from support.twins import Twins, assert_same, built
from tests.accelerate import lookalikes
from tests.accelerate.lookalikes import MinDt

SIZES = Sizes()
WINDOW = torch.arange(6)[None], *(torch.linspace(-1, 1, 6 * n).view(1, 6, n) for n in (5, 3, 1))


@pytest.fixture
def twins():
    return Twins(MinDt, SIZES)


def layer(model):
    return model.transformer[1].mlp[0]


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
    assert model.forward.patch.imported.adapter is not None


def test_training_runs_the_original_without_a_word(twins):
    with torch.enable_grad(), warnings.catch_warnings(action="error"):
        assert twins.accelerated.train()(*WINDOW)[1].requires_grad


def test_a_loop_that_leaves_gradients_on_is_served_by_tracing(twins):
    with torch.enable_grad():
        assert all(twins("forward", *WINDOW)[1].requires_grad for _ in range(5))
    assert twins.n_declined == 1


@pytest.mark.filterwarnings("ignore")
def test_autocast_export_and_vmap_see_the_original(twins):
    with torch.autocast("cpu"):
        twins("forward", *WINDOW)
    other = WINDOW[0], -WINDOW[1], *WINDOW[2:]
    exported = torch.export.export(twins.accelerated, WINDOW).module()
    assert_same(exported(*other), twins.plain(*other))
    mapped = torch.vmap(twins.accelerated)(*(x[None] for x in WINDOW))
    assert_same(tuple(x[0] for x in mapped), twins.plain(*WINDOW))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # PyTorch's own use of it
def test_forward_mode_derivatives_are_kept(twins):
    def tangent(model):
        with forward_ad.dual_level():
            states = forward_ad.make_dual(WINDOW[1], torch.ones_like(WINDOW[1]))
            return forward_ad.unpack_dual(model(WINDOW[0], states, *WINDOW[2:])[1]).tangent

    with sdpa_kernel(SDPBackend.MATH):  # the others have no forward derivative
        assert_same(tangent(twins.accelerated), tangent(twins.plain))


class TanhIsSign(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return (torch.sign if function is torch.tanh else function)(*args, **kwargs or {})


class AddsNoBias(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten.addmm.default:
            return args[1] @ args[2]
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("mode", "n_declined"), [(TanhIsSign, 1), (AddsNoBias, 1), (lambda: torch.device("cpu"), 0)]
)
def test_modes_that_intercept_operators_see_the_original(twins, mode, n_declined):
    with mode():
        twins("forward", *WINDOW)
    assert twins.n_declined == n_declined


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


def test_a_shallow_copy_follows_its_own_attributes(twins):
    copies = [copy.copy(model) for model in twins]
    for model in copies:
        model.heads = lambda x, _: x
    assert_same(*(model(*WINDOW) for model in copies))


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


class RemembersInALayer(MinDt):
    def forward(self, **inputs):
        self.transformer[0].attention.scores = inputs["states"].sum()
        return super().forward(**inputs)


class Logs(MinDt):
    def __init__(self, sizes):
        super().__init__(sizes)
        self.embed_ln.lengths = []

    def forward(self, **inputs):
        self.embed_ln.lengths.append(inputs["states"].shape[1])
        return super().forward(**inputs)


class CountsInABuffer(MinDt):
    def __init__(self, sizes):
        super().__init__(sizes)
        self.register_buffer("n_calls", torch.zeros(()), persistent=False)

    def forward(self, **inputs):
        self.n_calls.add_(1)
        return super().forward(**inputs)


class ClearsItsInput(MinDt):
    def forward(self, **inputs):
        outputs = super().forward(**inputs)
        inputs["actions"][:, -1] = 0
        return outputs


class AttendsToPadding(lookalikes.KzlGym):
    def get_action(self, states, actions, rewards, returns_to_go, timesteps):
        window = self.window(1, self.max_length, states, actions, returns_to_go, timesteps)
        return self.forward(*window[:2], None, *window[2:4])[1][0, -1]


class RestsAtFirst(lookalikes.OnlineDt):
    def get_predictions(self, states, *args, **kwargs):
        return super().get_predictions(states * (states.shape[1] > 1), *args, **kwargs)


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
        (RemembersInALayer, r"attribute transformer\.0\.attention\.scores"),
        (Logs, r"attribute embed_ln\.lengths"),
        (CountsInABuffer, "writes to its weights or buffers"),
        (ClearsItsInput, "writes to actions"),
        (AttendsToPadding, "get_action computes something else"),
        (lambda sizes: AttendsToPadding(sizes._replace(context=2)), "get_action computes"),
        (RestsAtFirst, "get_predictions computes something else"),
        (with_value_head, r"value\.weight"),
        (lambda sizes: MinDt(sizes).half(), "float16"),
    ],
)
def test_an_adapter_refuses_a_fork_by_its_cause_and_changes_nothing(build, reason):
    model = built(build, SIZES)
    adapter = next(kind for kind in _ADAPTERS if kind.recognises(model))
    with pytest.raises(ValueError, match=reason):
        Patch(model, adapter.methods, adapter, frozen=False)
    assert not {"forward", "get_action", "__getstate__", "last"} & vars(model).keys()
    assert not getattr(model, "n_calls", 0) and not getattr(model.embed_ln, "lengths", [])


@pytest.mark.filterwarnings("ignore:.*runs its own code")
@pytest.mark.parametrize(
    ("build", "is_traced"),
    [
        *((kind, True) for kind in (ClipsStates, CapsTimesteps, ReturnsLoss, Reordered, Remembers)),
        *((kind, True) for kind in (RemembersInALayer, with_value_head)),
        *((kind, False) for kind in (Logs, CountsInABuffer, ClearsItsInput)),
    ],
)
def test_such_a_fork_is_traced_or_runs_its_own_code(build, is_traced):
    twins, names = Twins(build, SIZES), ("timesteps", "states", "actions", "returns_to_go")
    for step in range(5):
        actual, expected = (
            model(**{name: x * (step + 1) for name, x in zip(names, WINDOW, strict=True)})
            for model in (twins.accelerated, twins.plain)
        )
        assert_same(actual, expected)
    assert ("traced, with" in explain(twins.accelerated).splitlines()[0]) == is_traced


class CropsLongWindows(lookalikes.KzlGym):
    def forward(self, states, *args, **kwargs):
        recent = torch.arange(states.shape[1]).flip(0) < 15
        return super().forward(states * recent[:, None], *args, **kwargs)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_fork_that_differs_only_on_long_windows_runs_them_itself(frozen):
    twins, history = Twins(CropsLongWindows, SIZES, frozen=frozen), loops.History(SIZES)
    for _ in range(20):
        history.step(0.5)
    with pytest.warns(UserWarning, match="windows of over 12 steps"):
        for n_steps in (6, 10, 20, 16, 12):
            states, actions, *rest = history.last(n_steps)
            twins("forward", states, actions, None, *rest)
    assert twins.n_declined == 2


@pytest.mark.parametrize("thing", ["runs/hopper", None])
def test_other_things_are_refused(thing):
    with pytest.raises(TypeError, match="neither a PyTorch module nor"):
        accelerate(thing)
