"""Every token engine's cached logits against the model's uncached ones."""

import numpy as np
import pytest

from fastdt._engine import instruction_sets
from fastdt.engines import EngineOptions
from fastdt.engines.create import create_token_engine
from fastdt.engines.tokens import Limits, Prefix
from tests.planning.models import Uncached, tiny

VARIANTS = {
    "window": {"context": 6},
    "sliding": {"attention": "sliding"},
    "one_head": {"attention": "sliding", "n_heads": 1, "width": 150, "activation": "relu"},
    "two_heads": {"context": 6, "n_heads": 2, "width": 10, "n_layers": 1},
    "odd_heads": {"attention": "sliding", "n_heads": 3, "width": 21, "mlp_width": 5},
    "eight_heads": {"context": 6, "n_heads": 8, "width": 80, "state_shape": (30,), "bins": 40},
    "discrete": {"attention": "sliding", "head": "categorical", "n_actions": 3, "context": 2},
}


def largest_difference(checkpoint, n_beams=9, n_envs=3, **options):
    """Over random trees of three steps, after prefixes that grow, restart and are given again."""
    spec, rng, uncached = checkpoint.model, np.random.default_rng(0), Uncached(checkpoint)
    per_step, differences = spec.tokens_per_step, []
    limits = Limits(n_beams, 3 * per_step, 3 * per_step)
    engine = create_token_engine(checkpoint, EngineOptions(num_envs=n_envs, **options), limits)

    def compare(logits, sequences):
        for length in set(map(len, sequences)):
            rows = [row for row, each in enumerate(sequences) if len(each) == length]
            differences.append(np.abs(logits[rows] - uncached([sequences[i] for i in rows])).max())

    held = [[] for _ in range(n_envs)]
    for turn in range(7 if spec.attention == "sliding" else 2):
        prefixes, sequences = [], []
        for env in rng.permutation(n_envs)[: engine.group_size].tolist():
            kept = held[env] if spec.attention == "sliding" and (turn, env) != (3, 0) else []
            length = rng.integers(1, 4) * per_step - (0 if kept else per_step - spec.state_size)
            prefixes.append(Prefix(env, len(kept), rng.integers(spec.bins, size=length)))
            sequences.append([*kept, *prefixes[-1].tokens])
            held[env] = held[env] if turn == 4 else sequences[-1]  # that step is given again
        compare(engine.extend_prefixes(prefixes), sequences)
        for _ in range(3 * per_step if turn % 3 == 0 else 1):
            count = rng.integers(1, n_beams * len(prefixes) + 1)
            parents = np.sort(rng.integers(len(sequences), size=count))
            tokens = rng.integers(spec.bins, size=count)
            sequences = [[*sequences[i], token] for i, token in zip(parents, tokens, strict=True)]
            compare(engine.extend_beams(parents, tokens), sequences)
    return np.max(differences)


@pytest.mark.parametrize("variant", VARIANTS)
def test_cached_logits_equal_uncached_ones(variant):
    assert largest_difference(tiny(**VARIANTS[variant]), n_beams=3) < 1e-4


@pytest.mark.parametrize("name", instruction_sets()[1:])
def test_every_instruction_set(name, monkeypatch):
    monkeypatch.setenv("FASTDT_ISA", name)
    assert largest_difference(tiny(context=6), n_envs=1) < 1e-4


def test_threads_and_several_passes():
    assert largest_difference(tiny(context=6), n_beams=100, threads=2) < 1e-4


@pytest.mark.parametrize("variant", ["window", "sliding"])
def test_the_reference_engine(variant):
    assert largest_difference(tiny(**VARIANTS[variant]), n_envs=1, device="reference") < 1e-4


@pytest.mark.parametrize(("precision", "tolerance"), [("int16", 1e-3), ("int8", 0.1)])
def test_integers_are_near(precision, tolerance):
    error = largest_difference(tiny(context=6, width=64), n_envs=2, precision=precision)
    assert tolerance / 100 < error < tolerance


def test_bfloat16_is_near():
    assert 1e-4 < largest_difference(tiny(context=6), n_envs=1, precision="bfloat16") < 0.1


@pytest.mark.parametrize("attention", ["window", "sliding"])
def test_no_later_token_sees_a_value(attention):
    uncached = Uncached(tiny(attention=attention))
    sequence = np.arange(15) % 7

    def after_changing(position):
        return uncached([np.where(np.arange(15) == position, 6 - sequence, sequence)])

    assert np.array_equal(after_changing(11), uncached([sequence]))
    assert not np.allclose(after_changing(9), uncached([sequence]), atol=1e-3)


def test_calls_beyond_the_limits_are_refused():
    engine = create_token_engine(tiny(), EngineOptions(), Limits(2, 6, 8))
    with pytest.raises(ValueError, match="parents"):
        engine.extend_beams([0], [0])
    for prefix in (
        (1, 0, [0, 0]),
        (0, 2, [0] * 6),
        (0, 0, [0, 7]),
        (0, 0, [0] * 14),
        (0, 0, [0] * 6),
    ):
        with pytest.raises(ValueError, match="got bad"):
            engine.extend_prefixes([Prefix(*prefix)])
    engine.extend_prefixes([Prefix(0, 0, [0, 0])])
    for parents, tokens in ([1], [0]), ([0], [-1]), ([0] * 3, [0] * 3), ([0], [0, 0]), ([], []):
        with pytest.raises(ValueError, match="got bad"):
            engine.extend_beams(parents, tokens)
    with pytest.raises(ValueError, match="got bad greedy tokens"):
        engine.extend_greedily([0], [0], 3)
    with pytest.raises(ValueError, match="got bad beams"):
        for _ in range(10):
            engine.extend_beams([0, 0], [0, 1])
