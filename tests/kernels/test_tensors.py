"""Observations that are already on the GPU: the episode rules there against the CPU's."""

import warnings
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch

from fastdt import Policy
from fastdt.spec import ConvLayer, Space
from tests.episodes import SMALL, assert_close, random_checkpoint, random_episode
from tests.kernels.twins import DEVICE, ON_GPU, needs_gpu

TINY = replace(SMALL, n_layers=1, n_heads=1, context=2, width=16)


def resident(values, dtype=None):
    return torch.tensor(np.asarray(values), dtype=dtype, device=DEVICE)


def pair(checkpoint, num_envs=3, **options):
    return [Policy(checkpoint, device=d, num_envs=num_envs, **options) for d in ("cuda", "cpu")]


@contextmanager
def never_waiting(cuda):
    if ON_GPU:
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return
    from support.fake_gpu import NoWaiting

    before = cuda.counts["host waits"]
    with NoWaiting():
        yield
    assert cuda.counts["host waits"] == before


@pytest.mark.parametrize(
    ("changes", "acting", "options"),
    [
        (
            {"n_layers": 2},
            {"action_scale": (2, 3, 4), "action_offset": (1,), "action_high": (1.5,)},
            {},
        ),
        (
            {"head": "linear"},
            {"action_low": (-0.1,), "feed_back_clipped": True},
            {"background": False},
        ),
        (
            {"head": "categorical"},
            {"whole_returns": True, "return_scale": 1, "return_high": 29},
            {},
        ),
        ({"head": "gaussian", "attention": "sliding"}, {"delayed_rewards": True}, {}),
        ({"padded_context": 3, "return_token": False}, {}, {}),
        ({"state_shape": (2, 4, 4), "convs": (ConvLayer(3, 2, 2),)}, {"return_low": 29.5}, {}),
        ({"reward_head": True}, {"reward_scale": 9, "state_low": (-0.5, -9, 0, 0, 1)}, {}),
        ({"reward_head": True, "head": "categorical"}, {"reward_scale": 9, "state_high": 0.5}, {}),
    ],
    ids=[
        "scaled",
        "clipped",
        "discrete",
        "sliding",
        "padded",
        "image",
        "reward",
        "choices",
    ],
)
def test_tensors_follow_the_same_episode_rules_as_the_cpu(cuda, changes, acting, options):
    spec, rng = replace(TINY, **changes), np.random.default_rng(0)
    ours, original = pair(random_checkpoint(spec, **acting), **options)
    for step in range(24 if ON_GPU else 7):
        ids = [2, 0] if step % 7 == 3 else None
        n = len(ids or range(3))
        obs, rewards = random_episode(spec, n, seed=step)
        arguments = {"reward": None if step % 7 in (2, 4, 5) else rewards}
        if step % 7 == 4:
            arguments["first"] = np.array([False, True, False])
        if step % 3 == 1:
            discrete = spec.head == "categorical"
            arguments["executed"] = rng.integers(0, 3, n) if discrete else rng.normal(size=(n, 3))
        if step % 7 == 5:
            for policy in (ours, original):
                policy.reset([11.5], env_ids=[2])
        tensors = {name: x if x is None else resident(x) for name, x in arguments.items()}
        observations = resident(obs)
        with never_waiting(cuda):
            actions = ours.act(observations, env_ids=ids, **(tensors if step % 2 else arguments))
        expected = torch.from_numpy(original.act(obs, env_ids=ids, **arguments))
        assert (actions.device.type, actions.dtype) == (DEVICE, expected.dtype)
        assert_close(actions.cpu(), expected)


def test_one_environment_with_a_dict_and_a_switch_after_reset(cuda):
    keys = (Space("arm", (2, 2)), Space("grip", ()))
    ours, original = pair(random_checkpoint(TINY, observation_keys=keys), num_envs=None)
    for to_input, other in [(resident, np.array), (np.array, resident), (resident, np.array)]:
        for obs, reward in zip(*random_episode(TINY, 3), strict=True):
            parts = {"grip": obs[4], "arm": obs[:4].reshape(2, 2)}
            action = ours.act({name: to_input(x) for name, x in parts.items()}, reward)
            assert isinstance(action, type(to_input(0)))
            assert_close(action.tolist(), original.act(parts, reward))
            ours.prepare()
        with pytest.raises(ValueError, match=r"call reset\(\) to switch"):
            ours.act({name: other(x) for name, x in parts.items()})
        ours.reset()
        original.reset()


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("obs", np.nan, "observation"),
        ("obs", np.inf, "observation"),
        ("reward", np.inf, "reward"),
        ("first", 2, "first"),
        ("executed", 1e20, "executed"),
    ],
)
def test_a_bad_row_is_skipped_and_raised_later(cuda, name, value, message):
    ours, original = pair(random_checkpoint(TINY, state_high=2))
    for step in range(4):
        obs, reward = random_episode(TINY, 3, seed=step)
        given = {"obs": obs, "reward": reward, "first": np.zeros(3), "executed": obs[:, :3].copy()}
        rows = [0, 2] if step == 2 else [0, 1, 2]
        if step == 2:
            given[name][1] = value
        tensors = {key: resident(x) for key, x in given.items()}
        if step == 3:
            with pytest.raises(ValueError, match=f"environment 1: in an earlier call, .*{message}"):
                ours.act(**tensors)
        actions = ours.act(**tensors).cpu()
        assert_close(
            actions[rows], original.act(**{k: x[rows] for k, x in given.items()}, env_ids=rows)
        )
        if step == 1:
            previous = actions[1]
        if step == 2:
            assert torch.equal(actions[1], previous)


def test_a_missing_reward_is_named_only_after_the_first_step(cuda):
    policy, obs = Policy(random_checkpoint(TINY), device="cuda"), resident(np.ones(5))
    with warnings.catch_warnings(action="error", category=UserWarning):
        policy.act(obs), policy.act(obs, 1.0), policy.act(obs, first=True)
    with pytest.warns(UserWarning, match="no reward"):
        policy.act(obs)


def test_an_overflow_is_raised_later(cuda):
    spec = replace(TINY, embed_norm=False, post_norm=True)
    policy = Policy(random_checkpoint(spec), device="cuda", precision="float16")
    assert policy.act(resident([1e11] * 5)).isfinite().all()
    with pytest.raises(ValueError, match="overflowed"):
        policy.reset()


def test_what_the_host_can_see_is_refused_at_once(cuda):
    ours, original = pair(random_checkpoint(TINY))
    obs = resident(np.ones((3, 5)))
    for arguments, message in [
        ({"obs": obs[:2]}, r"obs has shape \(2, 5\), expected \(3, 5\)"),
        ({"obs": obs.cfloat()}, "real numbers"),
        ({"reward": obs}, "reward has shape"),
        ({"reward": "1"}, "real numbers"),
        ({"executed": 0.0}, "executed has shape"),
        ({"env_ids": [0, 1, 3]}, "holds 3"),
        ({"env_ids": resident([0, 1, 1])}, "twice"),
        ({"env_ids": [True, False, True]}, "integers"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            ours.act(**{"obs": obs} | arguments)
    assert ours.act(obs[:0], env_ids=[]).shape == (0, 3)
    with torch.inference_mode():
        assert_close(ours.act(obs.half(), 1.0).cpu(), original.act(np.ones((3, 5)), 1.0))
    with pytest.raises(ValueError, match="no target return"):
        Policy(random_checkpoint(TINY, target_return=None), device="cuda").act(obs[0])


@pytest.mark.parametrize("head", ["gaussian", "categorical"])
def test_samples_follow_the_seed_and_the_distribution(cuda, head, monkeypatch):
    n, outputs = 4000, resident([0.3, -0.5, 1.0, 0.6, 0.2, 0.4], torch.float32)

    def constant(self, steps, inputs, results, steps_copy=None):
        results.copy_(outputs[: results.shape[1]].repeat(len(results), 1), non_blocking=True)

    monkeypatch.setattr("fastdt.engines.cuda.network.PolicyNetwork.step", constant)
    monkeypatch.setattr("fastdt.engines.cuda.self_check.check_against_reference", id)
    checkpoint = random_checkpoint(replace(TINY, head=head, attention="sliding"), sample=True)
    policies = [Policy(checkpoint, device="cuda", num_envs=n, seed=seed) for seed in (1, 1, 2)]
    state, obs = torch.random.get_rng_state(), np.zeros((n, 5))
    first, again, other = (policy.act(resident(obs)).cpu().numpy() for policy in policies)
    assert (first == again).all() and (first != other).any()
    assert torch.equal(state, torch.random.get_rng_state())
    policies[0].reset()
    on_host = policies[0].act(obs)
    for moment in (np.mean, np.std):  # the difference has a standard error under 0.02
        assert_close(moment(first, 0), moment(on_host, 0), 0.08)


@needs_gpu
def test_a_step_keeps_its_place_in_the_callers_stream(cuda):
    ours, original = pair(random_checkpoint(SMALL))
    with torch.cuda.Stream() as stream:
        for step in range(10):
            obs, _ = random_episode(SMALL, 3, seed=step)
            late, given = resident(np.zeros((3, 5))), resident(obs)
            torch.cuda._sleep(5_000_000)  # a slow simulator
            actions = ours.act(late.copy_(given))
            assert torch.cuda.current_stream() == stream
            assert_close(actions.cpu(), original.act(obs))


@needs_gpu
def test_two_streams_take_turns_with_one_policy(cuda):
    ours, original = pair(random_checkpoint(SMALL), num_envs=2)
    streams, episode = [torch.cuda.Stream(), torch.cuda.Stream()], random_episode(SMALL, 20)
    given, actions = resident(episode.observations), []
    for step in range(20):
        with streams[step % 2]:
            torch.cuda._sleep(5_000_000 * (step % 3))
            actions.append(ours.act(given[step, None], env_ids=[step % 2]))
    torch.cuda.synchronize()
    for step, obs in enumerate(episode.observations):
        assert_close(actions[step].cpu(), original.act(obs[None], env_ids=[step % 2]))
