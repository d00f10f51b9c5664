"""Small datasets and settings that train in a moment."""

import json

import numpy as np
from safetensors.numpy import load_file

from fastdt import TrajectoryBuffer
from fastdt.training.parts.supervised import SupervisedLearner

TINY = {"width": 16, "n_layers": 2, "n_heads": 2, "context": 4, "batch_size": 8, "steps": 12}
TINY_FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in TINY.items()]


def random_data(obs_shape=(3,), action_size=1, choices=None, seed=0, **options):
    rng, data = np.random.default_rng(seed), TrajectoryBuffer(1000, **options)
    for length in (1, 2, 7, 15, 30):
        observations = rng.normal(2, 3, (length + 1, *obs_shape))
        if len(obs_shape) == 3:
            observations = rng.integers(256, size=observations.shape, dtype=np.uint8)
        actions = rng.uniform(-1, 1, (length, action_size))
        if choices:
            actions = rng.integers(choices, size=length)
        data.add_episode(observations, actions, rng.normal(1, 1, length))
    return data


def weights_in(folder):
    latest = folder / "latest.safetensors"  # an online run's
    return load_file(latest if latest.exists() else folder / "policy.safetensors")


def same_weights(one, other):
    one, other = weights_in(one), weights_in(other)
    return all(np.array_equal(one[name], other[name]) for name in one)


def logged(folder, name):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return {line["step"]: line[name] for line in lines if name in line}


def interrupt_at(monkeypatch, when, action, learner=SupervisedLearner):
    update = learner.update

    def interrupted(self, step):
        if step == when:
            monkeypatch.setattr(learner, "update", update)
            action()
        return update(self, step)

    monkeypatch.setattr(learner, "update", interrupted)
