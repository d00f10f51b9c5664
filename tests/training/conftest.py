import pytest


@pytest.fixture
def no_curves(monkeypatch):
    """Drawing one takes longer than a small run."""
    monkeypatch.setattr("fastdt.training.run.metrics.plot_learning_curve", lambda *_: None)
