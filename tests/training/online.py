"""Checks that every online method shares."""

import os
import signal

import pytest

from fastdt.interop import load_checkpoint
from fastdt.training.run.folder import RunFolder
from fastdt.training.run.rounds import Rounds, stored_buffer
from tests.training.runs import interrupt_at, logged, same_weights


def assert_resumes_exactly(start, tmp_path, monkeypatch):
    """start(out, **settings) begins an online run, which is stopped in the middle of a round."""
    rounds = {"steps": 10, "updates_per_round": 4, "episodes_per_round": 3, "log_every": 1}
    rounds |= {"eval_every": 10, "eval_episodes": 1, "batch_size": 8}
    start(whole := tmp_path / "whole", **rounds)
    interrupt_at(monkeypatch, 5, lambda: os.kill(os.getpid(), signal.SIGINT), Rounds)
    with pytest.raises(KeyboardInterrupt):
        start(broken := tmp_path / "broken", **rounds)
    assert len(logged(broken, "loss")) == 6
    start(broken, resume=True)
    assert same_weights(whole, broken)
    assert load_checkpoint(whole).acting == load_checkpoint(broken).acting
    for name in ("loss", "env_steps", "explored_return", "mean_return"):
        assert logged(whole, name) == logged(broken, name)
    assert len(set(logged(whole, "env_steps").values()) - {0}) == 3


def buffer_in(folder):
    return stored_buffer(RunFolder(folder).load().tensors)
