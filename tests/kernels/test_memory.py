"""Gates, relative positions, learned spans and LSTMs on the GPU engine, against the model."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from fastdt import Policy
from fastdt.engines import EngineOptions
from fastdt.engines.create import create_engine
from fastdt.engines.cuda import launches, self_check
from fastdt.engines.reference import MemoryEngine
from fastdt.spec import DenseLayer
from fastdt_kernels import decode_attention
from tests.episodes import (
    GTRXL,
    MEMORY_VARIANTS,
    assert_close,
    check_episode,
    model_actions,
    play,
    random_checkpoint,
    random_episode,
)
from tests.kernels.test_engine import THOROUGH
from tests.kernels.test_tensors import never_waiting, resident
from tests.kernels.twins import ON_GPU, needs_stand_in

VARIANTS = MEMORY_VARIANTS | {
    "encoded_state": replace(GTRXL, dense=(DenseLayer(9),), gated=False, lstm=True, n_layers=1),
    "padded": replace(GTRXL, attention="window", padded_context=5, return_token=True, n_layers=2),
}
# All the parts of a long memory, with a ring of another size for each head.
EVERYTHING = replace(GTRXL, n_layers=1, width=8, context=3, span_ramp=1, lstm=True, head="linear")


def with_spans(checkpoint, *shares):
    spans = {name: np.float32(shares) for name in checkpoint.weights if name.endswith("spans")}
    return replace(checkpoint, weights=checkpoint.weights | spans)


def everything(**changes):
    return with_spans(random_checkpoint(replace(EVERYTHING, **changes)), 0.2, 1.0)


@pytest.mark.parametrize("variant", VARIANTS)
def test_memory_variant_equals_the_model_across_a_reset(cuda, variant):
    spec, lengths = replace(VARIANTS[variant], head="linear"), (None, 3)
    if not THOROUGH:
        n_layers = min(spec.n_layers, 1 if spec.attention == "sliding" else 2)
        spec = replace(
            spec, n_layers=n_layers, context=min(spec.context, 2), width=2 * spec.n_heads
        )
        lengths = (3, 1)
    checkpoint = random_checkpoint(spec)
    policy = Policy(checkpoint, device="cuda")
    for seed, length in enumerate(lengths):
        check_episode(checkpoint, policy, random_episode(spec, length, seed))
        policy.reset()


@pytest.mark.parametrize("tensors", [False, True], ids=["arrays", "tensors"])
def test_environments_keep_their_own_memories(cuda, tensors):
    """For three memory lengths and more, while some rest and others begin again."""
    num_envs = 600 if ON_GPU else 10 if THOROUGH else 2
    checkpoint, rng = everything(action_token=tensors), np.random.default_rng(0)
    ours, model = (Policy(checkpoint, device=d, num_envs=num_envs) for d in ("cuda", "reference"))
    for step in range(11):
        ids = np.r_[rng.permutation(num_envs - 1)[: num_envs * (step % 3) // 2], num_envs - 1]
        first = (ids % 2 == 0) & (ids < num_envs - 1) & (step == 5)
        obs = random_episode(EVERYTHING, len(ids), seed=step).observations
        if tensors:
            given = resident(obs), resident(first)
            with never_waiting(cuda):
                actions = ours.act(given[0], first=given[1], env_ids=ids)
        else:
            actions = ours.act(obs, first=first, env_ids=ids)
        assert_close(actions.tolist(), model.act(obs, first=first, env_ids=ids))


def test_a_step_given_again_leaves_no_trace(cuda):
    checkpoint = everything(action_token=True, context=2)
    engine = create_engine(checkpoint, EngineOptions("cuda"))
    reference = MemoryEngine(checkpoint, EngineOptions())
    for step, inputs in enumerate(np.random.default_rng(0).normal(size=(4, 1, 9)).astype("f")):
        place = np.array([0]), np.array([step])
        assert np.isnan(engine.step(*place, np.nan * inputs)).all()
        assert_close(engine.step(*place, inputs), reference.step(*place, inputs))


def test_a_long_memory_is_read_in_parts(cuda, monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(
            decode_attention,
            "_choose_tiles",
            lambda *sizes: decode_attention._Tiles(2, sizes[1], 1),
        )
    checkpoint = everything(lstm=False, gated=False, context=600 if ON_GPU else 4)
    episode = random_episode(checkpoint.model, None if THOROUGH else 6)
    check_episode(checkpoint, Policy(checkpoint, device="cuda"), episode)


def test_each_head_keeps_only_its_span(cuda):
    checkpoint = with_spans(random_checkpoint(replace(EVERYTHING, context=64)), 1 / 16, 1 / 2)
    (cache,) = create_engine(checkpoint, EngineOptions("cuda", num_envs=3)).network.caches
    assert cache.memory.shape == (3, (4 + 1) + (32 + 1), 2, 4)


@pytest.mark.parametrize("precision", ["float16", "bfloat16"] if ON_GPU else ["float16"])
def test_half_precision_is_close(cuda, precision):
    checkpoint, episode = everything(head="tanh"), random_episode(EVERYTHING, 4)
    actions = play(Policy(checkpoint, device="cuda", precision=precision), episode)
    error = np.abs(actions - model_actions(checkpoint, episode, actions)).max()
    assert 1e-5 < error < {"float16": 1e-2, "bfloat16": 5e-2}[precision]


def test_the_check_at_load_follows_an_lstm_through_segments(full_cuda, monkeypatch):
    monkeypatch.setattr(self_check, "_SEGMENT_TOKENS", 5)
    create_engine(everything(action_token=True, context=2), EngineOptions("cuda"))

    step = launches.lstm_step  # now it goes on from the last episode, as if at step 2

    def never_starting(source, steps, *rest):
        return step(source, torch.stack([steps[0], steps[1] + 2]), *rest)

    monkeypatch.setattr(launches, "lstm_step", never_starting)
    with pytest.raises(RuntimeError, match=r"differs from PyTorch .* at step 0"):
        create_engine(random_checkpoint(VARIANTS["lstm"]), EngineOptions("cuda"))


@needs_stand_in
@pytest.mark.parametrize(("variant", "n_launches"), [("gtrxl", 2 + 9 * 3), ("lstm", 4)])
def test_launches_of_a_step(cuda, variant, n_launches):
    create_engine(random_checkpoint(VARIANTS[variant]), EngineOptions("cuda"))
    assert len(cuda.graphs[0].launches) == n_launches, cuda.graphs[0].launches
