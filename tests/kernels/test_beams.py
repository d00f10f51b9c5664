"""A Trajectory Transformer's beams on the GPU engine, against the uncached model."""

import numpy as np
import pytest
import torch

from fastdt import Policy
from fastdt.engines import EngineOptions
from fastdt.engines.create import create_token_engine
from fastdt.engines.cuda import gpu, tokens
from fastdt.engines.tokens import Limits, Prefix
from fastdt.planning.self_check import largest_logit_difference
from tests.episodes import assert_close
from tests.kernels.test_engine import THOROUGH
from tests.kernels.twins import ON_GPU, needs_stand_in
from tests.planning.models import Uncached, tiny
from tests.planning.test_engines import VARIANTS, largest_difference

# Four tokens a step, and a window of eight.
TINY = {"state_shape": (1,), "n_actions": 1, "context": 2, "width": 4, "n_heads": 1, "n_layers": 1}
TOO_WIDE = ("one_head", "eight_heads")  # for the interpreter, which would take minutes
thorough = pytest.mark.skipif(not THOROUGH, reason="set FASTDT_THOROUGH=1")


def engine_for(checkpoint, limits, **options):
    return create_token_engine(checkpoint, EngineOptions("cuda", **options), limits)


@thorough
@pytest.mark.parametrize("variant", [v for v in VARIANTS if ON_GPU or v not in TOO_WIDE])
def test_cached_logits_equal_uncached_ones(cuda, variant):
    n_beams, n_envs = (200, 3) if ON_GPU else (1, 2)
    assert largest_difference(tiny(**VARIANTS[variant]), n_beams, n_envs, device="cuda") < 1e-4


@thorough
@pytest.mark.parametrize("attention", ["window", "sliding"])
def test_the_logits_of_a_search_that_outgrows_the_window(cuda, attention):
    checkpoint = tiny(**TINY | {"n_layers": 2, "state_shape": (2,)}, attention=attention, horizon=3)
    assert largest_logit_difference(checkpoint, EngineOptions("cuda")) < 1e-4


@thorough
@pytest.mark.parametrize("precision", ["float16", "bfloat16"] if ON_GPU else ["float16"])
def test_half_precision_is_near(cuda, precision):
    checkpoint = tiny(**TINY | {"context": 6, "width": 16})
    assert 1e-5 < largest_difference(checkpoint, 2, 1, device="cuda", precision=precision) < 0.1


def test_beams_swap_places_while_the_window_slides_past_their_prefixes(cuda):
    checkpoint = tiny(**TINY | {"n_heads": 2}, attention="sliding")
    engine, uncached = engine_for(checkpoint, Limits(2, 10, 5), num_envs=2), Uncached(checkpoint)
    rng = np.random.default_rng(0)
    given = rng.integers(7, size=(2, 13))

    def check(logits, sequences):
        assert_close(logits, np.concatenate([uncached([each]) for each in sequences]))

    # Eight rows take two passes. Then a step is given again, and one ring turns.
    engine.extend_prefixes([Prefix(env, 0, given[env, :5]) for env in (0, 1)])
    engine.extend_prefixes([Prefix(1, 5, 6 - given[1, 5:9])])
    engine.extend_prefixes([Prefix(1, 5, given[1, 5:9])])
    sequences = [[*given[1]], [*given[0, :9]]]
    prefixes = [Prefix(1, 9, given[1, 9:]), Prefix(0, 5, given[0, 5:9])]
    check(engine.extend_prefixes(prefixes), sequences)
    for parents in ([0, 0, 1], [1, 2, 2], [0, 2], [0, 0, 1], [1, 2], *[[0, 1]] * 4, [1]):
        chosen = rng.integers(7, size=len(parents))
        sequences = [[*sequences[i], token] for i, token in zip(parents, chosen, strict=True)]
        check(engine.extend_beams(np.array(parents), chosen), sequences)


def test_a_policy_plans_as_on_the_cpu_though_the_window_is_cropped(cuda):
    checkpoint = tiny(**TINY | {"state_shape": (1 + THOROUGH,)}, beam_width=1, horizon=3)
    num_envs = 8 if ON_GPU else 1
    policies = [Policy(checkpoint, device=d, num_envs=num_envs, seed=0) for d in ("cuda", "cpu")]
    for obs in np.random.default_rng(0).normal(size=(3 if THOROUGH else 1, num_envs, 1 + THOROUGH)):
        assert_close(*(policy.act(obs, 0.5) for policy in policies))
        assert_close(*(policy.plan().values for policy in policies))
    assert policies[0].kernels == "triton"


def test_a_greedy_run_waits_once_and_can_be_extended(cuda):
    checkpoint = tiny(**TINY | {"state_shape": (3,), "width": 8})
    engine, uncached = engine_for(checkpoint, Limits(4, 4, 3)), Uncached(checkpoint)
    engine.extend_prefixes([Prefix(0, 0, np.zeros(0, int))])
    sequences, waits = np.array([[1], [5]]), cuda and cuda.counts["host waits"]
    chosen, logits = engine.extend_greedily(np.zeros(2, int), sequences[:, 0], 2)
    assert not cuda or cuda.counts["host waits"] == waits + 1
    for each in chosen:
        assert each.tolist() == uncached(sequences).argmax(1).tolist()
        sequences = np.column_stack([sequences, each])
    assert_close(logits, uncached(sequences))
    assert_close(engine.extend_beams(np.array([1]), np.array([2])), uncached([[*sequences[1], 2]]))


@needs_stand_in
def test_a_token_is_one_replay_that_moves_no_keys(cuda):
    engine = engine_for(tiny(**TINY | {"n_heads": 2}), Limits(2, 4, 1))
    engine.extend_prefixes([Prefix(0, 0, np.array([3]))])
    engine.extend_beams(np.array([0, 0]), np.array([1, 2]))
    (memory,) = (cache.memory for cache in engine.network.caches)
    before, counts = memory.clone(), cuda.counts.copy()
    engine.extend_beams(np.array([1, 1]), np.array([1, 2]))
    assert [int(x.flatten(1).any(1).sum()) for x in (before, memory != before)] == [3, 2]
    assert cuda.counts - counts == {"replays": 1, "host waits": 1}
    assert len(cuda.graphs[0].launches) == 4 + 4  # with two copies, the embedding and the head


def test_the_check_at_load_catches_beams_with_the_wrong_parents(full_cuda, monkeypatch):
    checkpoint, limits, branch = tiny(**TINY), Limits(4, 3, 1), tokens.branch
    engine_for(checkpoint, limits)

    def unordered(given, *rest):
        return branch(torch.cat([given[:, :4], 3 - given[:, 4:].clamp(min=0)], 1), *rest)

    monkeypatch.setattr(tokens, "branch", unordered)
    with pytest.raises(RuntimeError, match=r"differs from PyTorch .* beams"):
        engine_for(checkpoint, limits)


def test_too_wide_a_beam_is_refused_before_anything_is_allocated(cuda, monkeypatch):
    monkeypatch.delattr(tokens, "TokenNetwork")
    monkeypatch.delattr(gpu.Gpu, "pinned")
    with pytest.raises(ValueError, match=r"GB free: lower beam_width"):
        engine_for(tiny(width=512, context=40), Limits(2**20, 240, 6))


@needs_stand_in
def test_environments_plan_in_groups_that_leave_half_the_memory(cuda, monkeypatch):
    monkeypatch.setattr(gpu.Gpu, "free_bytes", lambda _: 2**24)
    checkpoint = tiny(n_layers=1, attention="sliding")
    engine = engine_for(checkpoint, Limits(64, 30, 6), num_envs=100)
    assert 1 < engine.group_size < 100
    assert sum(cache.memory.nbytes for cache in engine.network.caches) < 2**23


def test_no_index_out_of_range_reaches_a_kernel(cuda):
    engine = engine_for(tiny(**TINY), Limits(2, 2, 5))
    for prefix in (1, 0, [0]), (-1, 0, [0]), (0, -4, [0]), (0, 0, [7]), (0, 0, [0] * 9):
        with pytest.raises(ValueError, match="bad prefixes"):
            engine.extend_prefixes([Prefix(*prefix)])
    engine.extend_prefixes([Prefix(0, 0, np.zeros(0, int))])
    for beams in ([1], [0]), ([0], [-1]), ([0] * 3, [0] * 3), ([0], [0, 0]), ([], []):
        with pytest.raises(ValueError, match="bad beams"):
            engine.extend_beams(*beams)
    with pytest.raises(ValueError, match="bad beams"):  # too deep
        engine.extend_greedily([0], [0], 2)
