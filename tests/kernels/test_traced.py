"""Traced models on the GPU runtime, and `accelerate` on a model that lives on a GPU."""

import pytest
import torch

import fastdt
from tests.episodes import assert_close
from tests.kernels.twins import ON_GPU
from tests.tracing.models import N_ACTIONS, RandomModel, play, windows
from tests.tracing.test_accelerate import Small, calls, is_traced


@pytest.mark.parametrize("seed", range(24 if ON_GPU else 3))
@torch.no_grad()
def test_a_traced_policy_equals_its_module(cuda, seed):
    model = RandomModel(seed)
    sizes = {"observation_shape": model.observation_shape, "context": model.context}
    policy = fastdt.trace(model, n_actions=N_ACTIONS, device="cuda", **sizes)
    episode = list(windows(n_steps=model.context + 2, **sizes))
    assert_close(play(policy, episode), [model(*x).reshape(-1, N_ACTIONS)[-1] for x in episode])


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@torch.no_grad()
def test_an_accelerated_model_answers_on_its_device_and_follows_its_weights():
    with torch.device("cuda"):
        plain, model = Small(), fastdt.accelerate(Small())
    for has_changed in (False, True):
        for window in calls():
            with torch.device("cuda"):
                actual, expected = (each(*(x.cuda() for x in window)) for each in (model, plain))
            assert actual.is_cuda
            assert_close(actual.cpu(), expected.cpu())
        assert has_changed or is_traced(model)
        for each in (plain, model):
            each.head.weight.data.mul_(2)
