"""The NumPy evaluator, which is the reference device of a model that is only a program."""

from dataclasses import replace

import numpy as np

from fastdt import Policy
from fastdt.engines import EngineOptions
from fastdt.engines.reference import ProgramEngine
from tests.episodes import MEMORY_VARIANTS, assert_close, play, random_checkpoint, random_episode

LSTM = replace(MEMORY_VARIANTS["lstm"], head="linear")


def test_an_lstm_starts_each_episode_from_zeros(tmp_path):
    source, episode = Policy(random_checkpoint(LSTM)), random_episode(LSTM, 4)
    reference = Policy.load(source.save(tmp_path / "policy.fastdt"), device="reference")
    expected = play(source, episode)
    for _ in range(2):
        assert_close(play(reference, episode), expected)
        reference.reset()


def test_a_step_that_is_given_again_loads_the_same_state():
    engine = ProgramEngine(random_checkpoint(LSTM), EngineOptions())
    shape = 3, 1, LSTM.n_actions + 1 + LSTM.state_size
    for step, inputs in enumerate(np.random.default_rng(0).normal(size=shape)):
        arguments = np.array([0]), np.array([step]), inputs
        assert_close(engine.step(*arguments), engine.step(*arguments), 0)
