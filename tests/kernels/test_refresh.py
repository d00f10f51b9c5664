"""New weights for a policy that is already on a GPU."""

import copy
from dataclasses import replace

import numpy as np
import pytest

from fastdt import Policy
from tests.episodes import assert_close, play, random_checkpoint, random_episode
from tests.kernels.test_memory import EVERYTHING, everything, with_spans
from tests.kernels.test_tensors import TINY, resident


def with_new_weights(checkpoint):
    weights = random_checkpoint(checkpoint.model, seed=1).weights
    spans = {name: x for name, x in checkpoint.weights.items() if name.endswith("spans")}
    return replace(checkpoint, weights=weights | spans)


@pytest.mark.parametrize(
    "old", [random_checkpoint(replace(TINY, padded_context=3)), everything()], ids=["dt", "memory"]
)
def test_a_refresh_keeps_the_graphs_and_acts_as_a_new_load(cuda, old):
    new, episode = with_new_weights(old), random_episode(old.model, 2)
    new = replace(new, acting=replace(new.acting, target_return=7.0))
    policy = Policy(old, device="cuda")
    policy.act(episode.observations[0])  # which leaves a rebuild running
    before = policy._engine, cuda and len(cuda.graphs)
    policy.refresh(new)
    assert (policy._engine, cuda and len(cuda.graphs)) == before
    assert_close(play(policy, episode), play(Policy(new), episode))


@pytest.mark.parametrize("seed", [0, 1], ids=["same_units", "other_units"])
def test_tensors_see_the_new_checkpoint_and_no_old_problem(cuda, seed):
    spec, obs = replace(TINY, attention="sliding"), np.ones(5)
    new = with_new_weights(random_checkpoint(spec, seed))
    policy = Policy(random_checkpoint(spec), device="cuda")
    policy.act(resident(np.nan * obs))
    policy.refresh(new)
    assert_close(policy.act(resident(obs)).cpu(), Policy(new).act(obs))


def test_other_spans_get_other_caches(cuda):
    policy, episode = Policy(everything(), device="cuda"), random_episode(EVERYTHING, 3)
    new = with_spans(everything(), 1.0, 0.2)
    policy.refresh(new)
    assert_close(play(policy, episode), play(Policy(new), episode))


def test_weights_that_do_not_fit_the_precision_change_nothing(cuda):
    old, obs = random_checkpoint(replace(TINY, attention="sliding")), np.ones(5)
    policy = Policy(old, device="cuda", precision="float16")
    new, name = with_new_weights(old), "blocks.0.mlp_out.weight"
    with pytest.raises(ValueError, match="too large for precision='float16'"):
        policy.refresh(replace(new, weights=new.weights | {name: 1e7 * new.weights[name]}))
    assert_close(policy.act(obs), Policy(old).act(obs), 1e-2)


def test_a_swap_and_a_copy_go_on_with_the_episode(cuda):
    old, new = (random_checkpoint(TINY, seed) for seed in (0, 1))
    policy, twin = Policy(old, device="cuda"), Policy(old)
    for step, (obs, reward) in enumerate(zip(*random_episode(TINY, 7), strict=True)):
        if step == 3:
            policy.swap(new), twin.swap(new)
        if step == 5:
            policy = copy.copy(policy)
        assert_close(policy.act(obs, reward), twin.act(obs, reward))
    assert_close(policy.act_without_obs(1), twin.act_without_obs(1))


def test_cuda_tensors_get_the_swapped_model_but_keep_no_history(cuda):
    old, new = (random_checkpoint(TINY, seed) for seed in (0, 1))
    policy, obs = Policy(old, device="cuda"), random_episode(TINY, 1).observations[0]
    policy.swap(new)
    for reward in (0, 2):
        action = policy.act(resident(obs), reward)
    twin = Policy(new)
    assert_close(action.cpu(), [twin.act(obs, reward) for reward in (0, 2)][1])
    assert (policy.timestep, policy.return_to_go) == (2, 28)
    for refused in (lambda: policy.swap(old), lambda: copy.copy(policy), policy.act_without_obs):
        with pytest.raises(ValueError, match="CUDA tensors keep no history"):
            refused()
