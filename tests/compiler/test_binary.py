"""A program's bytes, as Python and C++ read them."""

import random

import pytest

from fastdt._engine import check_program
from fastdt.compiler.binary import decode, encode
from fastdt.compiler.program import Program
from fastdt.compiler.rules import EpisodeRules
from tests.compiler.random_programs import Generator
from tests.episodes import random_checkpoint
from tests.fuzz.mutations import damaged_bytes


@pytest.mark.parametrize("seed", range(10))
def test_decoding_undoes_encoding(seed):
    data = encode(program := Generator(seed).program())
    assert str(decode(data, Program)) == str(program)
    assert encode(decode(data, Program)) == data


def test_rules_keep_their_text():
    checkpoint = random_checkpoint(observation_keys=[{"name": "größe", "shape": [5]}])
    rules = EpisodeRules.of(checkpoint.model, checkpoint.acting)
    assert decode(encode(rules), EpisodeRules) == rules


def test_every_truncation_is_refused():
    data = encode(Generator(0).program())
    for length in range(0, len(data), 97):
        with pytest.raises(ValueError, match="malformed program"):
            check_program(data[:length])


def test_what_passes_the_check_decodes():
    rng, data, n_refused = random.Random(0), encode(Generator(1).program()), 0
    for _ in range(500):
        try:
            check_program(damaged := damaged_bytes(rng, data))
        except ValueError:
            n_refused += 1
        else:
            assert encode(decode(damaged, Program)) == damaged
    assert 0 < n_refused < 500
