"""The GPU engine against the PyTorch model, over whole episodes."""

import os
from dataclasses import replace

import numpy as np
import pytest

from fastdt import Policy
from fastdt.engines.cuda import engine
from tests.episodes import (
    SMALL,
    VARIANTS,
    assert_close,
    check_episode,
    model_actions,
    play,
    random_checkpoint,
    random_episode,
)
from tests.kernels.twins import ON_GPU

# A step takes the interpreter a good part of a second. Unless told to be thorough, it plays the
# variants with a shorter context, and stops once the window has moved twice.
THOROUGH = ON_GPU or bool(os.environ.get("FASTDT_THOROUGH"))
SHORT_CONTEXTS = {"small": 4, "gym": 4, "wide": 2, "kzl_atari": 2}  # from 4, rebuilds take tiles
TINY = replace(SMALL, n_layers=2, n_heads=1, context=2, width=16)


def episode_for(spec, seed=0):
    return random_episode(spec, None if THOROUGH else spec.context + 2, seed)


@pytest.mark.parametrize("variant", [v for v in VARIANTS if THOROUGH or v != "long_context"])
def test_variant_equals_the_model(cuda, variant):
    spec = VARIANTS[variant]
    if spec.head == "categorical":  # a choice would hide small errors
        spec = replace(spec, head="linear")
    if not THOROUGH:
        spec = replace(spec, context=min(spec.context, SHORT_CONTEXTS.get(variant, 3)))
        if variant == "wide":
            spec = replace(spec, width=130, mlp_width=40)  # still wider than any one tile
    checkpoint = random_checkpoint(spec)
    policy = Policy(checkpoint, device="cuda")
    assert policy.kernels == "triton"
    check_episode(checkpoint, policy, episode_for(spec))


@pytest.mark.parametrize("attention", ["window", "sliding"])
def test_rings_turn_many_times_and_forget_the_last_episode(cuda, attention):
    spec = replace(TINY, attention=attention, n_timesteps=5)
    checkpoint = random_checkpoint(spec)
    policy = Policy(checkpoint, device="cuda")
    check_episode(checkpoint, policy, random_episode(spec))
    policy.reset()
    check_episode(checkpoint, policy, random_episode(spec, 3, seed=1))


@pytest.mark.parametrize("prepared", [False, True])
def test_without_background_work(cuda, prepared):
    checkpoint = random_checkpoint(TINY)
    policy = Policy(checkpoint, device="cuda", background=False)
    check_episode(
        checkpoint, policy, episode_for(TINY), policy.prepare if prepared else lambda: None
    )


@pytest.mark.parametrize(
    ("changes", "num_envs"),
    [({}, 6), ({"attention": "sliding"}, 3), ({"padded_context": 3, "slots": "from_end"}, 2)],
)
def test_each_environment_acts_as_on_the_cpu(cuda, changes, num_envs, monkeypatch):
    if not THOROUGH:
        monkeypatch.setattr(engine, "_MAX_ADDRESSED_VALUES", 12)  # so that 6 rows are a large batch
    spec, rng = replace(TINY, **changes), np.random.default_rng(0)
    num_envs *= 100 if ON_GPU else 1
    policies = [
        Policy(random_checkpoint(spec), device=d, num_envs=num_envs) for d in ("cuda", "cpu")
    ]
    for step in range(60 if THOROUGH else 9):
        ids = rng.permutation(num_envs)[: [num_envs, 3, num_envs - 1, 1][step % 4]]
        first = rng.random(len(ids)) < 0.15
        if step % 9 == 6:
            for policy in policies:
                policy.reset(12.0, env_ids=ids[:1])
        arguments = random_episode(spec, len(ids), seed=step)
        assert_close(*(policy.act(*arguments, first=first, env_ids=ids) for policy in policies))


def test_a_step_that_overflows_is_refused_and_leaves_the_episode(cuda):
    """Without a norm before it, a huge state fills the float16 caches with infinities."""
    spec = replace(TINY, embed_norm=False, post_norm=True)
    checkpoint, episode = random_checkpoint(spec), episode_for(spec)
    policy = Policy(checkpoint, device="cuda", precision="float16")
    expected = play(policy, episode)
    policy.reset()

    def overflow():
        with pytest.raises(ValueError, match="overflowed"):
            policy.act(np.full(5, 1e11), 0.0)

    assert_close(play(policy, episode, overflow), expected, 2e-3)


@pytest.mark.parametrize("precision", ["float16", "bfloat16"] if ON_GPU else ["float16"])
@pytest.mark.parametrize("variant", ["small_image", "sliding_no_return"])
def test_half_precision_is_close_but_not_the_default(cuda, variant, precision):
    spec = replace(VARIANTS[variant], context=3)
    checkpoint, episode = random_checkpoint(spec), episode_for(spec)
    actions = play(Policy(checkpoint, device="cuda", precision=precision), episode)
    error = np.abs(actions - model_actions(checkpoint, episode, actions)).max()
    assert 1e-5 < error < {"float16": 1e-2, "bfloat16": 5e-2}[precision]
