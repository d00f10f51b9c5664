"""The CPU engine against the PyTorch model, over whole episodes."""

import time
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdt import Policy
from fastdt.checkpoint import Checkpoint
from fastdt.spec import ModelSpec
from tests.episodes import (
    MEMORY_VARIANTS,
    SMALL,
    VARIANTS,
    Episode,
    assert_close,
    check_episode,
    model_actions,
    play,
    random_checkpoint,
    random_episode,
)

VARIANTS = VARIANTS | MEMORY_VARIANTS
CATEGORICAL = [name for name, spec in VARIANTS.items() if spec.head == "categorical"]


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_equals_the_model(variant, instruction_set):
    spec = VARIANTS[variant]
    checkpoint = random_checkpoint(spec)
    policy = Policy(checkpoint, background=False)
    assert policy.kernels == instruction_set
    check_episode(checkpoint, policy, random_episode(spec))  # each window in one pass
    policy.reset()
    check_episode(checkpoint, policy, random_episode(spec, seed=1), policy.prepare)


@pytest.mark.parametrize("variant", CATEGORICAL)
def test_logits_equal_the_model(variant, instruction_set):
    """A choice hides small errors, so read the same network through a linear head."""
    spec = replace(VARIANTS[variant], head="linear")
    checkpoint = random_checkpoint(spec)
    check_episode(checkpoint, Policy(checkpoint), random_episode(spec))


@pytest.mark.parametrize("variant", VARIANTS)
def test_reference_device_equals_the_model(variant):
    spec = VARIANTS[variant]
    checkpoint = random_checkpoint(spec)
    check_episode(checkpoint, Policy(checkpoint, device="reference"), random_episode(spec))


@st.composite
def specs(draw):
    n_heads, context = draw(st.integers(1, 7)), draw(st.integers(1, 9))
    positions = draw(
        st.sampled_from(
            [
                {},
                {"attention": "sliding"},
                {"attention": "sliding", "span_ramp": 2},
                {"attention": "sliding", "lstm": True},
                {"shared_timestep": True},
                {"slots": "from_start"},
                {"slots": "from_end", "slots_after_norm": True},
                {"padded_context": context + 2, "shared_timestep": True},
            ]
        )
    )
    merging = draw(st.sampled_from([{}, {"post_norm": True}, {"gated": True}]))
    return ModelSpec(
        state_shape=(draw(st.integers(1, 140)),),
        n_actions=draw(st.integers(1, 20)),
        width=n_heads * draw(st.integers(-(-8 // n_heads), 35)),
        n_layers=draw(st.integers(1, 3)),
        n_heads=n_heads,
        context=context,
        mlp_width=draw(st.integers(1, 300)),
        activation=draw(st.sampled_from(["relu", "gelu", "gelu_tanh"])),
        relative_positions=draw(st.booleans()),
        action_token=draw(st.booleans()),
        return_token=draw(st.booleans()),
        n_timesteps=draw(st.sampled_from([0, 7, 100])),
        **positions | merging,
    )


@settings(max_examples=60)
@given(specs(), st.booleans())
def test_any_shape_equals_the_model(instruction_set, spec, prepared):
    checkpoint = random_checkpoint(spec)
    policy = Policy(checkpoint, background=False)
    between_steps = policy.prepare if prepared else lambda: None
    check_episode(checkpoint, policy, random_episode(spec), between_steps)


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize(
    "spec",
    [VARIANTS["gym"], ModelSpec((17,), 6, width=384, n_heads=4, context=6), VARIANTS["kzl_atari"]],
    ids=["gym", "large", "image"],
)
def test_workers_never_change_an_action(spec, threads):
    checkpoint = random_checkpoint(replace(spec, head="tanh"))
    episode, rng = random_episode(spec), np.random.default_rng(0)
    expected = play(Policy(checkpoint, background=False), episode)
    # Pauses that find the worker asleep, halfway through a rebuild, and done.
    pause = lambda: time.sleep(rng.choice([0, 1e-4, 3e-3]))  # noqa: E731
    assert_close(play(Policy(checkpoint, threads=threads), episode, pause), expected, 1e-5)


@pytest.mark.parametrize(
    ("variant", "num_envs", "threads"),
    [
        ("small", 5, 1),
        ("small", 150, 3),
        ("gym", 20, 2),
        ("long_context", 3, 2),
        ("sliding", 150, 2),
        ("torchrl", 9, 2),
        ("small_image", 4, 1),
        ("spans", 70, 2),
        ("gtrxl_dt", 5, 1),
        ("lstm", 70, 2),
    ],
)
def test_each_environment_acts_as_if_alone(variant, num_envs, threads):
    spec, rng = VARIANTS[variant], np.random.default_rng(0)
    checkpoint = random_checkpoint(spec)
    many = Policy(checkpoint, num_envs=num_envs, threads=threads)
    alone = [Policy(checkpoint, background=False) for _ in range(num_envs)]
    for step in range(4 * spec.context + 10):
        ids = rng.permutation(num_envs)[: rng.integers(1, num_envs + 1)]
        observations, rewards = random_episode(spec, len(ids), seed=step)
        first = rng.random(len(ids)) < 0.3 / spec.context
        if step % 9 == 8:
            target = rng.normal(30, 10)
            many.reset(target, env_ids=ids[:1])
            alone[ids[0]].reset(target)
        actions = many.act(observations, rewards, first=first, env_ids=ids)
        expected = [
            alone[env].act(observations[row], rewards[row], first=first[row])
            for row, env in enumerate(ids)
        ]
        assert_close(actions, expected, 1e-5)
        time.sleep(rng.choice([0, 2e-4, 2e-3]))


@pytest.mark.parametrize("variant", ["gym", "torchrl", "small_image", "spans", "lstm"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_new_weights_go_into_the_running_engine(variant, precision):
    spec = VARIANTS[variant]
    old, new, episode = random_checkpoint(spec), random_checkpoint(spec, 1), random_episode(spec)
    policy = Policy(old, precision=precision)
    engine = policy._engine
    play(policy, episode)  # leaves the worker rebuilding
    policy.refresh(new)
    assert (policy._engine is engine) == (variant != "spans")  # other spans need other caches
    expected = play(Policy(new, precision=precision, background=False), episode)
    assert_close(play(policy, episode), expected, 1e-5)


@pytest.mark.parametrize("variant", ["gtrxl_dt", "spans", "coberl"])
def test_the_reference_device_keeps_environments_and_episodes_apart(variant):
    checkpoint, rng = random_checkpoint(VARIANTS[variant]), np.random.default_rng(0)
    policies = [Policy(checkpoint, num_envs=4, device=device) for device in ("cpu", "reference")]
    for step in range(40):
        ids, first = rng.permutation(4)[:3], rng.random(3) < 0.1
        inputs = random_episode(checkpoint.model, 3, seed=step)
        assert_close(*(policy.act(*inputs, first=first, env_ids=ids) for policy in policies))


def test_learned_spans_keep_their_context(tmp_path):
    file = random_checkpoint(VARIANTS["spans"]).save(tmp_path)
    with pytest.raises(ValueError, match="so it stays 45"):
        Policy.load(file, context=450)


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_a_step_whose_output_overflows_leaves_no_trace_in_an_lstm(device):
    checkpoint = random_checkpoint(replace(VARIANTS["coberl"], head="linear", action_token=False))
    weights = checkpoint.weights | {"head.weight": checkpoint.weights["head.weight"] * 1e4}
    checkpoint, episode = replace(checkpoint, weights=weights), random_episode()
    policy = Policy(checkpoint, device=device)

    def overflow():
        with pytest.raises(ValueError, match="overflowed"):
            policy.act(np.full(5, 1e11))

    np.testing.assert_array_equal(
        play(policy, episode, overflow), play(Policy(checkpoint, device=device), episode)
    )


@pytest.mark.parametrize("slip", ["reward", "timestep", "action", "rolling_cache"])
def test_the_tolerance_would_catch_a_slip(slip):
    checkpoint, episode = random_checkpoint(), random_episode()
    policy = Policy(checkpoint)
    if slip == "rolling_cache":
        policy = Policy(replace(checkpoint, model=replace(SMALL, attention="sliding")))
    actions = play(policy, episode)
    history = np.roll(actions, 1, 0) if slip == "action" else actions
    if slip == "reward":
        episode = Episode(episode.observations, np.roll(episode.rewards, 1))
    if slip == "timestep":
        table = np.roll(checkpoint.weights["timesteps"], 1, 0)
        checkpoint = Checkpoint(SMALL, checkpoint.acting, checkpoint.weights | {"timesteps": table})
    errors = np.abs(actions - model_actions(checkpoint, episode, history)).max(1)
    assert errors.max() > 1e-2
    if slip == "rolling_cache":
        assert errors[: SMALL.context].max() < 1e-5


@pytest.mark.parametrize("variant", ["gym", "odd_width", "sliding", "small_image"])
def test_bfloat16_is_close_but_not_the_default(variant, instruction_set):
    checkpoint, episode = random_checkpoint(VARIANTS[variant]), random_episode(VARIANTS[variant])
    actions = play(Policy(checkpoint, precision="bfloat16"), episode)
    error = np.abs(actions - model_actions(checkpoint, episode, actions)).max()
    assert 1e-4 < error < 5e-2  # 8 bits of mantissa, through a dozen products


def test_an_instruction_set_that_cannot_run_is_refused(monkeypatch):
    monkeypatch.setenv("FASTDT_ISA", "avx1024")
    with pytest.raises(ValueError, match="FASTDT_ISA is 'avx1024'"):
        Policy(random_checkpoint())
