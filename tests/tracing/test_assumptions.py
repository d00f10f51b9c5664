"""Whatever a trace took as fixed is checked in each call, and no effect of a call is lost."""

import os
import random
from argparse import Namespace
from collections import deque
from dataclasses import dataclass
from types import ModuleType

import numpy as np
import pytest
import torch
from torch.nn import functional

from fastdt import accelerate, explain
from tests.episodes import assert_close
from tests.tracing.test_accelerate import Small, calls, compare, is_traced, leave_a_tensor, pair

pytestmark = pytest.mark.filterwarnings("ignore:.*runs its own code")


@dataclass(slots=True)
class Slotted:
    gain: float = 1.0


class Helper:
    gain = 1.0

    def __init__(self):
        self.array, self.tensor, self.queue = np.ones(1, np.float32), torch.ones(1), deque([1.0])


@pytest.mark.parametrize(
    ("read", "alter"),
    [
        (lambda: arguments.gain, lambda: setattr(arguments, "gain", 2.0)),
        (lambda: getattr(arguments, "extra", 1), lambda: setattr(arguments, "extra", 2.0)),
        (lambda: config.gain, lambda: setattr(config, "gain", 2.0)),
        (lambda: slotted.gain, lambda: setattr(slotted, "gain", 2.0)),
        (lambda: Helper.gain, lambda: setattr(Helper, "gain", 2.0)),
        (lambda: float(helper.array[0]), lambda: helper.array.fill(2)),
        (lambda: helper.tensor, lambda: setattr(helper.tensor, "data", torch.zeros(1))),
        (lambda: helper.queue[0], lambda: helper.queue.appendleft(2.0)),
        (lambda: float(os.environ["GAIN"]), lambda: os.environ.update(GAIN="2")),
    ],
)
def test_settings_outside_the_model_are_followed(read, alter, monkeypatch):
    global arguments, config, slotted, helper
    arguments, config, slotted, helper = (
        Namespace(gain=1),
        ModuleType("config"),
        Slotted(),
        Helper(),
    )
    config.gain = 1.0
    monkeypatch.setattr(Helper, "gain", 1.0)
    monkeypatch.setenv("GAIN", "1")
    plain, model = pair(change=lambda _, x: x * read())
    compare(plain, model)
    assert is_traced(model)
    alter()
    compare(plain, model)


@pytest.mark.parametrize("kind", [random.Random, np.random.RandomState, np.random.default_rng])
def test_a_generator_of_the_models_own_gives_the_same_draws(kind):
    plain, model = pair(change=lambda self, x: x * (self.rng.random() < 0.8))
    plain.rng, model.rng = kind(0), kind(0)
    compare(plain, model, n_steps=20)


class WritesToItsBatch(Small):
    def forward(self, batch):
        batch["action"] = super().forward(*batch["window"])
        return batch["action"]


@torch.no_grad()
def test_writes_to_arguments_and_printing_go_on(capsys):
    writer, printer = accelerate(WritesToItsBatch()), accelerate(Small(lambda _, x: print() or x))
    for window in calls(10):
        writer(batch := {"window": window}), printer(*window)
        assert "action" in batch
    assert capsys.readouterr().out == "\n" * 10


@torch.no_grad()
def test_rows_that_affect_each_other_are_not_taken_apart():
    class SharesTimesteps(Small):
        def forward(self, *window):
            return super().forward(*window[:3], window[3][:1])

    plain, model = pair(SharesTimesteps)
    compare(plain, model, n_rows=3)
    window = list(calls(n_rows=3))[-1]
    window[3][1] += 9
    assert_close(model(*window), plain(*window))


class KeepsItsHistory(Small):
    def act(self, window):
        self.windows = [*getattr(self, "windows", []), window.copy()]
        return self.forward(*window).numpy()


@torch.no_grad()
def test_attributes_that_the_traced_code_never_names_may_change():
    plain, model = pair(KeepsItsHistory)
    for window in calls(16):
        assert_close(model.act(window), plain.act(window))
    assert is_traced(model) and "have changed" not in explain(model)


@torch.no_grad()
def test_large_integers_are_left_to_the_original():
    class Hashes(Small):
        def forward(self, *window):
            return super().forward(*window[:3], window[3] * 1000003 % 59)

    compare(*pair(Hashes), n_steps=40)


def test_one_hot_by_scatter_is_compiled():
    def change(_, x):
        return x + torch.zeros_like(x).scatter_(-1, x.argmax(-1, keepdim=True), 1)

    plain, model = pair(change=change)
    compare(plain, model)
    assert is_traced(model), explain(model)


def test_queries_that_see_no_key_give_zeros():
    def change(_, x):
        seen = torch.ones(x.shape[1], x.shape[1]).tril(-1).bool()
        return x + functional.scaled_dot_product_attention(x, x, x, seen)

    plain, model = pair(change=change)
    compare(plain, model)
    assert is_traced(model)


def served_call(**options):
    """A plain and an accelerated model that have made the same calls, with gradients on."""
    models = pair(**options)
    for window in calls():
        outputs = [model(*window) for model in models]
    assert is_traced(models[1])
    return models, outputs, window


def test_a_weights_hook_runs_once():
    models, outputs, _ = served_call()
    for model, output in zip(models, outputs, strict=True):
        model.head.weight.register_hook(lambda gradient: 2 * gradient)
        output.sum().backward()
    assert_close(models[1].head.weight.grad, models[0].head.weight.grad)


def test_inputs_that_come_to_need_gradients_get_them():
    models, _, window = served_call()
    window[1].requires_grad_()
    assert_close(*(torch.autograd.grad(model(*window).sum(), window[1])[0] for model in models))


def test_gradients_flow_through_a_tensor_that_a_call_leaves():
    models, _, _ = served_call(change=leave_a_tensor)
    losses = [model.norm.last_tokens.square().sum() for model in models]
    assert_close(
        *(
            torch.autograd.grad(x, model.norm.weight)[0]
            for x, model in zip(losses, models, strict=True)
        )
    )


def test_the_atari_codes_gather_of_one_timestep_for_each_row():
    class Gathers(Small):
        def forward(self, *window):
            index = window[3][:, -1:, None].repeat_interleave(self.times.embedding_dim, -1)
            time = self.times.weight.expand(len(index), -1, -1).gather(1, index)
            return super().forward(*window[:3], 0 * window[3]) + self.head(time)

    plain, model = pair(Gathers)
    compare(plain, model, n_rows=3)
    assert is_traced(model), explain(model)


def test_second_derivatives():
    models, outputs, _ = served_call(finish=lambda _, x: x.tanh())
    second = []
    for model, output in zip(models, outputs, strict=True):
        (gradient,) = torch.autograd.grad(output.sum(), model.head.weight, create_graph=True)
        second.append(torch.autograd.grad(gradient.square().sum(), model.head.bias)[0])
    assert_close(second[1], second[0], 1e-3)


def test_what_can_no_longer_be_computed_is_an_error():
    (_, model), (_, output), window = served_call()
    model.norm.eps = 1.0
    with pytest.raises(RuntimeError, match="changed between a call and its backward pass"):
        output.sum().backward()

    model = accelerate(Small(leave_a_tensor))
    with torch.no_grad():
        for _ in range(3):
            model(*window)
        model.norm.weight.mul_(2)
    with pytest.raises(RuntimeError, match="has changed since that call"):
        model.norm.last_tokens.sum()
