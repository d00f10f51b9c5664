"""What `accelerate` does with code that it traces: how it is called, and all that must stop it."""

import copy
import gc
import random
import time
import warnings
from collections import deque
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Categorical, Normal
from torch.nn import functional

from fastdt import accelerate, explain
from tests.episodes import assert_close
from tests.tracing.models import N_ACTIONS, WIDTH, Attention, windows

CONTEXT, SHAPE = 4, (5,)
GAIN = 1.0

pytestmark = pytest.mark.filterwarnings("ignore:.*runs its own code")


class Small(nn.Module):
    """`change(self, x)` may alter the tokens, and `finish(self, actions)` the result."""

    def __init__(self, change=None, finish=None):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.ModuleList(nn.Linear(size, WIDTH) for size in (1, *SHAPE, N_ACTIONS))
        self.times, self.norm = nn.Embedding(64, WIDTH), nn.LayerNorm(WIDTH)
        self.blocks = nn.ModuleList(Attention(random.Random(i), 3, ["causal"]) for i in (1, 2))
        self.head = nn.Linear(WIDTH, N_ACTIONS)
        self.change, self.finish = change, finish
        self.count, self.history, self.settings = 0, deque(maxlen=2), Settings()
        self.register_buffer("total", torch.zeros(WIDTH))
        self.eval()

    def forward(self, returns, states, actions, timesteps):
        parts = zip(self.embed, (returns[..., None], states, actions), strict=True)
        x = torch.stack([layer(given) + self.times(timesteps) for layer, given in parts], 2)
        x = self.norm(x.flatten(1, 2))
        x = self.change(self, x) if self.change else x
        for block in self.blocks:
            x = x + block(x)
        result = self.head(x[:, 1::3]) * self.settings.temperature * GAIN
        return self.finish(self, result) if self.finish else result


class Settings:
    def __init__(self):
        self.temperature = 1.0


def calls(n_steps=CONTEXT + 6, n_rows=1):
    return windows(CONTEXT, SHAPE, n_steps, n_rows)


def tensors_in(result):
    if isinstance(result, torch.Tensor):
        return [result.detach()]
    parts = (
        result.values() if isinstance(result, dict) else getattr(result, "__dict__", {}).values()
    )
    return [
        x for part in (result if isinstance(result, tuple) else parts) for x in tensors_in(part)
    ]


@torch.no_grad()
def compare(plain, model, call=lambda model, window: model(*window), **options):
    for step, window in enumerate(calls(**options)):
        results = []
        for each in (plain, model):
            torch.manual_seed(step), random.seed(step), np.random.seed(step)
            results.append(call(each, [x.clone() for x in window]))
        assert type(results[0]) is type(results[1])
        for expected, actual in zip(*map(tensors_in, results), strict=True):
            assert actual.dtype == expected.dtype
            assert_close(actual, expected)


def pair(kind=Small, **options):
    return kind(**options), accelerate(kind(**options))


def is_traced(model, method="forward"):
    return any(
        f": {method}(" in line and "traced, with" in line for line in explain(model).splitlines()
    )


def n_computed(model):
    return sum(
        x.n_computed for x in {call.engine for call in model.forward.patch.tracer._engines.calls}
    )


@dataclass
class Output:
    actions: torch.Tensor
    note: str


@pytest.mark.parametrize(
    "finish",
    [
        lambda _, x: (x[:, -1], None, x.argmax(-1), x > 0),
        lambda _, x: {"actions": x, "nested": (x.sum(1), 3)},
        lambda _, x: Output(x.transpose(0, 1), "text"),
        lambda self, x: Normal(x, self.head.bias.exp()),
        lambda _, x: Categorical(logits=x),
    ],
)
@pytest.mark.parametrize("n_rows", [1, 3])
def test_results_keep_their_form(finish, n_rows):
    plain, model = pair(finish=finish)
    compare(plain, model, n_rows=n_rows)
    assert is_traced(model)


def test_the_garbage_collector_is_not_taken_for_the_model(request):
    gc.callbacks.append(lambda *_: time.perf_counter())
    request.addfinalizer(gc.callbacks.pop)
    plain, model = pair(change=lambda _, x: [[] for _ in range(5 * gc.get_threshold()[0])] and x)
    compare(plain, model)
    assert is_traced(model)


class TimeFirst(Small):
    def forward(self, batch, *, scale=1):
        return super().forward(*(x.transpose(0, 1) for x in batch.values())).transpose(0, 1) * scale


@pytest.mark.parametrize("n_rows", [1, 3, CONTEXT])
def test_a_dict_of_time_first_tensors(n_rows):
    def call(model, window):
        return model({index: x.transpose(0, 1) for index, x in enumerate(window)}, scale=2)

    plain, model = pair(TimeFirst)
    compare(plain, model, call, n_rows=n_rows)
    assert is_traced(model)


@pytest.mark.parametrize("n_passes", [1, 2])
@torch.no_grad()
def test_a_sliding_window_is_prepared_between_steps(n_passes):
    model, computed = accelerate(Small()), []
    for window in calls(CONTEXT + 9):
        before = n_computed(model)
        for guess in range(n_passes)[::-1]:  # the last pass has the step's real return
            returns = window[0].clone()
            returns[:, -1] += guess
            model(returns, *window[1:])
        computed.append(n_computed(model) - before)
        for call in model.forward.patch.tracer._engines.calls:
            call.engine.prepare()
    assert computed[-3:] == [1 + 3 * n_passes] * 3  # the last action, and the new step's tokens


@torch.no_grad()
def test_windows_of_several_lengths_come_to_share_an_engine():
    plain, model = pair()
    for _ in range(5):
        compare(plain, model, n_steps=CONTEXT + 1)
    engine_calls = model.forward.patch.tracer._engines.calls
    # The window of one step has only one timestep, so its program is another.
    assert (len(engine_calls), len({call.engine for call in engine_calls})) == (CONTEXT, 2)


class Masked(Small):
    """It pads on the left, and masks as GPT-2 did, so that padding sees the future."""

    def forward(self, returns, states, actions, timesteps, mask):
        x = self.norm(self.embed[1](states) + self.embed[0](returns[..., None]))
        causal = torch.ones(CONTEXT, CONTEXT).tril().bool()
        scores = torch.where(causal, x @ x.mT / 4, -1e4) + (1.0 - mask[:, None]) * -1e4
        return self.head(scores.softmax(-1) @ x)

    def get_action(self, *window):
        mask, n_missing = torch.ones_like(window[3]), CONTEXT - window[3].shape[1]
        padded = (
            functional.pad(x.movedim(1, -1), (n_missing, 0)).movedim(-1, 1) for x in (*window, mask)
        )
        outputs = self.forward(*padded)
        return outputs + 0 * torch.randn(1)


def test_a_method_that_samples_runs_its_own_code_round_a_traced_one():
    plain, model = pair(Masked)
    with warnings.catch_warnings(action="error"):
        compare(plain, model, lambda model, window: model.get_action(*window), n_steps=CONTEXT + 9)
    assert is_traced(model) and "draws random numbers" in explain(model)


@torch.no_grad()
def test_each_mask_has_a_program_of_its_own():
    (plain, model), window = pair(Masked), list(calls())[-1]
    for mask in [[1, 1, 1, 1]] * 5 + [[0, 0, 1, 1]] * 3 + [[0, 1, 1, 1], [1, 1, 1, 1]]:
        # Adding -10,000 leaves a score three decimals, so rounding can move a padded step's output.
        assert_close(*(each(*window, torch.tensor([mask])) for each in (model, plain)), 1e-3)
    assert explain(model).count("traced, with") == 2


def count_calls(self, x):
    self.count += 1
    return x * self.count


def remember_in_a_deque(self, x):
    self.history.append(x[:, -1:])
    return x + self.history[0]


def remember_in_a_buffer(self, x):
    return x + self.total.add_(x[0, -1])


def remember_in_an_attribute(self, x):
    previous, self.last = getattr(self, "last", 0), x[:, -1:]
    return x + previous


def remember_in_a_closure():
    seen = []
    return lambda _, x: seen.append(0) or x * len(seen)


def branch(_, x):
    return x * 2 if x[0, -1, 0] > 0 else x


PLANTED = {
    "changes count": lambda: count_calls,
    "what history holds": lambda: remember_in_a_deque,
    "writes to": lambda: remember_in_a_buffer,
    "reads last, which changes": lambda: remember_in_an_attribute,
    "what seen holds": remember_in_a_closure,
    "reads a later one": lambda: lambda _, x: x + x.roll(-1, 1),
    "Python reads a value": lambda: lambda _, x: x * x.max().item(),
    "Python reads": lambda: lambda _, x: x * float(x.numpy().max()),
    "random numbers": lambda: lambda _, x: x + torch.randn_like(x),
    "random generator": lambda: lambda _, x: x * np.random.rand(),
    "no op for aten.sort": lambda: lambda _, x: x.sort(-1).values,
    "computes in torch.bfloat16": lambda: lambda _, x: x.bfloat16().float(),
}


@pytest.mark.parametrize("cause", PLANTED)
def test_what_cannot_be_compiled_stays_right_and_says_why_once(cause):
    plain, model = Small(PLANTED[cause]()), accelerate(Small(PLANTED[cause]()))
    with pytest.warns(UserWarning, match=cause) as warned:
        compare(plain, model, n_steps=CONTEXT + 9)
    assert len(warned) == 1 and cause in explain(model) and not is_traced(model)


def test_the_cause_names_the_line():
    plain, model = pair(change=remember_in_a_buffer)
    compare(plain, model)
    assert "test_accelerate.py" in explain(model) and "self.total.add_(x[0, -1])" in explain(model)


def test_a_branch_is_guarded():
    plain, model = pair(change=branch)
    compare(plain, model, n_steps=30)
    assert is_traced(model)


def test_attention_that_sees_the_future_is_computed_whole():
    plain, model = pair(change=lambda _, x: functional.scaled_dot_product_attention(x, x, x))
    compare(plain, model)
    assert is_traced(model)


@pytest.mark.parametrize(
    "alter",
    [
        lambda model: model.head.weight.data.mul_(2),
        lambda model: model.times.weight.detach().numpy().fill(1),
        lambda model: setattr(model.settings, "temperature", 3.0),
        lambda model: setattr(model.norm, "eps", 1.0),
        lambda model: setattr(model, "head", nn.Identity()),
        lambda model: model.norm.register_forward_hook(lambda _, __, x: x * 2),
        lambda model: globals().update(GAIN=2.0),
    ],
)
def test_no_call_answers_from_an_old_model(alter, monkeypatch):
    monkeypatch.setitem(globals(), "GAIN", 1.0)
    plain, model = pair()
    compare(plain, model)
    assert is_traced(model)
    alter(plain), alter(model)
    compare(plain, model, n_steps=CONTEXT + 14)


@pytest.mark.parametrize(
    "spoil", [lambda w: w[3].add_(64), lambda w: w[3].sub_(64), lambda w: w[1].fill_(np.nan)]
)
@torch.no_grad()
def test_bad_arguments_get_the_originals_answer(spoil):
    (plain, model), window = pair(), list(calls())[-1]
    compare(plain, model)
    spoil(window)
    try:
        expected = plain(*window)
    except IndexError:
        with pytest.raises(IndexError):
            model(*window)
    else:
        assert_close(model(*window), expected)


def test_gradients_are_the_originals():
    gradients = []
    for model in pair():
        action, total = torch.zeros(1, N_ACTIONS), 0
        for window in calls():
            window[2][:, 0] = action  # so that gradients also flow from call to call
            action = model(*window)[:, -1].tanh()
            total = total + action.square().sum()
        gradients.append(torch.autograd.grad(total, list(model.parameters())))
    assert is_traced(model)
    for actual, expected in zip(*gradients, strict=True):
        assert_close(actual, expected, 1e-4 * max(1, expected.abs().max()))


def leave_a_tensor(self, x):
    self.norm.last_tokens = x.clone()
    return x


@torch.no_grad()
def test_a_tensor_that_a_call_leaves_in_an_attribute_is_that_calls():
    (plain, model), left = pair(change=leave_a_tensor), []
    for window in calls():
        plain(*window), model(*window)
        left.append([plain.norm.last_tokens, model.norm.last_tokens])
    assert is_traced(model)
    for expected, actual in left:
        assert_close(actual.numpy(), expected)
    assert_close(copy.deepcopy(model).norm.last_tokens, plain.norm.last_tokens)


def test_training_mode_is_named_as_the_cause():
    model = accelerate(Small().train())
    assert "training mode" in explain(model) and "training mode" not in explain(model.eval())


def test_a_module_without_a_window_is_left_alone():
    model = accelerate(nn.Linear(2, 2).eval())
    for _ in range(3):
        model(torch.ones(5, 2))
    assert "no attention, convolution or scan" in explain(model)
    assert explain(accelerate(model, enabled=False)) == "it is not accelerated"
