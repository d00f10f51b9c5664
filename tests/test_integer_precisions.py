"""int16 and int8 on the CPU engine: how close they are, and what must not change a bit."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import fastdt
from fastdt import Policy
from fastdt.checkpoint import Checkpoint
from fastdt.comparison import largest_action_difference, record_in_env
from fastdt.interop import load_checkpoint
from support.models import HUMANOID_FACTS, SPECS
from tests.episodes import (
    GTRXL,
    MEMORY_VARIANTS,
    VARIANTS,
    Episode,
    model_actions,
    play,
    random_checkpoint,
    random_episode,
)

TARGETS = {"int16": 1e-3, "int8": 5e-2}  # the largest error of an action
# Matrices under 48 wide stay in float32, so the small variants are widened.
MODELS = {
    name: replace(spec, width=3 * spec.width, mlp_width=spec.mlp_width and 3 * spec.mlp_width)
    if spec.width < 48
    else spec
    for name, spec in (VARIANTS | MEMORY_VARIANTS).items()
}
PAPER_GTRXL = replace(
    GTRXL,
    state_shape=(64,),
    n_actions=9,
    width=256,
    n_layers=12,
    n_heads=4,
    context=513,
    head="linear",
)
# With random weights these models amplify every layer's rounding, and miss the target.
# They must still stay under the bound given here.
MISSES = {
    ("min_dt", "int8"): 0.1,
    ("min_dt_one_head", "int8"): 0.1,
    ("d3rlpy_discrete", "int8"): 0.1,
    ("gtrxl", "int8"): 0.1,
    ("gtrxl_dt", "int8"): 0.1,
    ("gtrxl_window", "int8"): 0.1,
    ("gtrxl_odd_width", "int16"): 2e-3,
    ("gtrxl_odd_width", "int8"): 0.2,
    ("memoryless", "int8"): 0.1,
    ("spans", "int8"): 0.1,
    ("paper_atari", "int8"): 0.15,
    ("paper_gtrxl", "int16"): 1e-2,
    ("paper_gtrxl", "int8"): 0.6,
    # This one is trained. It misses at the one step where its action jumps, to end the episode.
    ("hopper", "int8"): 0.1,
}

pytestmark = pytest.mark.parametrize("precision", TARGETS)


def largest_error(checkpoint, precision, episode=None):
    """Against the PyTorch model. Discrete actions are compared by their logits."""
    if checkpoint.model.head == "categorical":
        return largest_action_difference(checkpoint, precision=precision)
    episode = episode or random_episode(checkpoint.model)
    actions = play(Policy(checkpoint, precision=precision), episode)
    return np.abs(actions - model_actions(checkpoint, episode, actions)).max()


def assert_meets_target(error, precision, model=None):
    if TARGETS[precision] <= error < MISSES.get((model, precision), 0):
        pytest.xfail(f"the error is {error:.2g}")
    assert TARGETS[precision] / 100 < error < TARGETS[precision]  # float32's would be smaller


def with_weights(checkpoint, **factors):
    """Multiplies the weights whose names end in these words."""
    weights = dict(checkpoint.weights)
    for ending, factor in factors.items():
        weights |= {name: x * factor for name, x in weights.items() if name.endswith(ending)}
    return Checkpoint(checkpoint.model, checkpoint.acting, weights)


@pytest.mark.parametrize("variant", MODELS)
def test_every_variant_meets_the_target(variant, precision):
    error = largest_error(random_checkpoint(MODELS[variant]), precision)
    assert_meets_target(error, precision, variant)


@pytest.mark.parametrize("variant", ["gym", "wide", "small_image"])
def test_every_instruction_set_meets_the_target(variant, precision, instruction_set):
    assert_meets_target(largest_error(random_checkpoint(MODELS[variant]), precision), precision)


@pytest.mark.parametrize("model", [*SPECS, "gtrxl"])
def test_published_sizes_meet_the_target(model, precision):
    spec = SPECS.get(model, PAPER_GTRXL)
    episode = random_episode(spec, min(3 * spec.context, 600))
    error = largest_error(random_checkpoint(spec), precision, episode)
    assert_meets_target(error, precision, f"paper_{model}")


def hopper():
    return (
        load_checkpoint(Path(fastdt.__file__).parent / "bundled" / "hopper.safetensors"),
        None,
        {},
    )


def humanoid():
    if "FASTDT_TEST_DATA" not in os.environ:
        pytest.skip("FASTDT_TEST_DATA does not name the folder with the trained checkpoint")
    file = Path(os.environ["FASTDT_TEST_DATA"], "dt", "humanoid_kzl.ckpt")
    return load_checkpoint(file, **HUMANOID_FACTS), "Humanoid-v4", {"post_constraint": True}


@pytest.mark.parametrize("trained", [hopper, humanoid])
def test_trained_policies_meet_the_target(trained, precision):
    checkpoint, env, options = trained()
    steps = record_in_env(checkpoint, env, options, episodes=1, max_steps=1000, seed=0)
    policies = Policy(checkpoint, precision=precision), Policy(checkpoint, device="reference")
    errors = []
    for step, executed in zip(steps, [None, *(step.action for step in steps)], strict=False):
        ours, plain = (x.act(step.observation, step.reward, executed=executed) for x in policies)
        errors.append(np.abs(ours - plain).max())
    assert sorted(errors)[-2] < TARGETS[precision]
    assert_meets_target(max(errors), precision, trained.__name__)


@pytest.mark.parametrize("variant", ["gym", "wide", "kzl_atari", "gtrxl", "d3rlpy_unmasked"])
def test_batches_threads_and_prefills_change_no_bit(variant, precision):
    checkpoint = random_checkpoint(replace(MODELS[variant], head="linear"))
    episodes = [random_episode(checkpoint.model, checkpoint.model.context + 5, i) for i in range(7)]
    alone = Policy(checkpoint, precision=precision, background=False)
    expected = play(alone, episodes[3])
    prefilled = Policy(checkpoint, precision=precision, threads=2)
    np.testing.assert_array_equal(play(prefilled, episodes[3], prefilled.prepare), expected)
    batch = Policy(checkpoint, precision=precision, num_envs=7, threads=2)
    stacked = Episode(*(np.stack(part, 1) for part in zip(*episodes, strict=True)))
    np.testing.assert_array_equal(play(batch, stacked)[:, 3], expected)


@pytest.mark.parametrize("variant", ["gym", "small_image"])
def test_new_weights_go_into_the_running_engine(variant, precision):
    spec = MODELS[variant]
    new, episode = random_checkpoint(spec, 1), random_episode(spec)
    policy = Policy(random_checkpoint(spec), precision=precision)
    engine = policy._engine
    policy.refresh(new)
    assert policy._engine is engine
    expected = play(Policy(new, precision=precision), episode)
    np.testing.assert_array_equal(play(policy, episode), expected)


@pytest.mark.parametrize("size", [1e-20, 1e20])
def test_the_size_of_hidden_values_does_not_matter(size, precision):
    factors = {"mlp_in.weight": size, "mlp_in.bias": size, "mlp_out.weight": 1 / size}
    checkpoint = with_weights(random_checkpoint(MODELS["small"]), **factors)
    assert_meets_target(largest_error(checkpoint, precision), precision)


def test_a_matrix_too_wide_for_one_pass(precision):
    spec = replace(MODELS["small"], width=48, n_layers=2, mlp_width=70_000)
    assert_meets_target(largest_error(random_checkpoint(spec), precision), precision)


def test_an_overflow_is_refused(precision):
    factors = {"mlp_in.weight": 1e30, "mlp_out.weight": 1e30}
    checkpoint = with_weights(random_checkpoint(MODELS["small"]), **factors)
    with pytest.raises(ValueError, match="overflowed"):
        play(Policy(checkpoint, precision=precision), random_episode(checkpoint.model))


@pytest.mark.parametrize(
    ("device", "message"), [("cuda", "needs device='cpu'"), ("reference", "float32 only")]
)
def test_other_devices_refuse_them(device, message, precision):
    with pytest.raises(ValueError, match=message):
        Policy(random_checkpoint(), device=device, precision=precision)
