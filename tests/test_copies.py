"""A pickled or copied policy goes on with its episodes."""

import copy
import multiprocessing
import pickle
from dataclasses import replace

import numpy as np
import pytest

from fastdt import Policy
from tests.episodes import (
    MEMORY_VARIANTS,
    SMALL,
    VARIANTS,
    assert_close,
    play,
    random_checkpoint,
    random_episode,
)
from tests.planning.models import tiny as tiny_planner

ALL = VARIANTS | MEMORY_VARIANTS


def pickled(policy):
    """Its arrays come back read-only, as they do from Ray."""
    buffers = []
    data = pickle.dumps(policy, protocol=5, buffer_callback=buffers.append)
    return pickle.loads(data, buffers=map(bytes, buffers))


def go_on(policy, episode):
    return np.array([policy.act(*step) for step in zip(*episode, strict=True)])


@pytest.mark.parametrize("variant", ALL)
def test_a_copy_goes_on_as_the_original_does(variant):
    spec = ALL[variant]
    policy, rest = Policy(random_checkpoint(spec)), random_episode(spec, 6, seed=1)
    for length in (None, 1, 2 * spec.history_steps + 1):
        if length:
            play(policy, random_episode(spec, length))
        twin = pickled(pickled(policy))
        assert (twin.timestep, twin.return_to_go) == (policy.timestep, policy.return_to_go)
        assert_close(go_on(twin, rest), go_on(policy, rest), 1e-5)
        policy.reset()


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickled])
@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_a_copy_has_the_options_targets_and_random_numbers(tmp_path, duplicate, device):
    spec = replace(SMALL, head="gaussian", reward_head=True, state_shape=(6,))
    file = random_checkpoint(spec, horizon=7).save(tmp_path)
    policy = Policy.load(file, device=device, num_envs=3, sample=True, seed=5, deadline=1e-9)
    policy.reset([1, 2, 3], horizon=[4, 5, 6])
    obs = np.random.default_rng(0).normal(size=(12, 3, 5))
    for each in obs[:6]:
        policy.act(each[:2], env_ids=[2, 0])
    twin = duplicate(policy)
    for step, each in enumerate(obs[6:]):
        if step == 4:
            twin.refresh(policy.checkpoint), policy.refresh(policy.checkpoint)
        assert_close(twin.act(each), policy.act(each), 1e-5)
    twin.reset(9)
    assert twin.health().deadline_misses == 2 and twin.kernels == policy.kernels
    assert policy.timestep.tolist() == [2, 2, 2] and twin.checkpoint != policy.checkpoint


def test_an_unseeded_copy_draws_its_own_random_numbers():
    policy = Policy(random_checkpoint(VARIANTS["online_dt"], sample=True))
    assert (
        len({x.act(np.ones(5)).tobytes() for x in [pickled(policy), pickled(policy), policy]}) == 3
    )


class Counting(Policy):
    def __init__(self, checkpoint):
        self.before = 1
        super().__init__(checkpoint)
        self.after = 2


def test_a_subclass_keeps_its_attributes():
    twin = pickled(pickled(Counting(random_checkpoint())))
    assert (type(twin), twin.before, twin.after) == (Counting, 1, 2)


def test_a_copy_after_a_swap_has_the_new_model():
    policy, rest = Policy(random_checkpoint(VARIANTS["sliding"])), random_episode(seed=1)
    play(policy, random_episode())
    policy.swap(random_checkpoint(seed=1))
    assert_close(go_on(pickled(policy), rest), go_on(policy, rest), 1e-5)


@pytest.mark.parametrize("attention", ["window", "sliding"])
@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize("length", [1, 5, 24])
def test_a_planner_keeps_its_plan(attention, device, length):
    checkpoint = tiny_planner(attention=attention, replan_every=2)
    policy, rng = Policy(checkpoint, device=device, seed=0), np.random.default_rng(0)
    obs = rng.normal(size=(length + 6, *checkpoint.model.state_shape))
    for each in obs[:length]:
        policy.act(each, 0.5)
    twin = pickled(policy)
    for step, each in enumerate(obs[length:]):
        assert twin.plan().score == pytest.approx(policy.plan().score, abs=1e-4)
        assert_close(twin.act(each, first=step == 4), policy.act(each, first=step == 4))


def test_only_the_cpu_engine_can_copy_a_running_lstm():
    policy = pickled(Policy(random_checkpoint(MEMORY_VARIANTS["lstm"]), device="reference"))
    policy.act(np.ones(5))
    with pytest.raises(ValueError, match="LSTM can be copied only with device='cpu'"):
        pickled(policy)


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_a_worker_process_takes_a_running_policy(method):
    policy, rest = Policy(random_checkpoint()), random_episode(seed=1)
    play(policy, random_episode())
    with multiprocessing.get_context(method).Pool(1) as pool:
        actions = pool.apply(Policy.act, (policy, rest.observations[0], 1.0))
    assert_close(actions, policy.act(rest.observations[0], 1.0), 1e-5)
