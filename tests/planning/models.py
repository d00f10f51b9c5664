"""Small Trajectory Transformers, and their logits without any engine."""

import numpy as np
import torch

from fastdt.models.trajectory_transformer import TrajectoryTransformer
from fastdt.models.untrained import untrained
from fastdt.spec import ActingSpec, SearchSpec, Space, TrajectorySpec

TINY = {"state_shape": (2,), "n_actions": 2, "width": 24, "n_layers": 2, "n_heads": 4}
TINY |= {"context": 3, "bins": 7, "activation": "gelu", "head": "linear"}
GOAL_KEYS = (Space("achieved_goal", (1,)), Space("desired_goal", (1,)))


def tiny(keys=(), **changes):
    """A checkpoint with random weights. `changes` are of its model and its search."""
    search = {"beam_width": 4, "horizon": 3}
    search |= {name: changes.pop(name) for name in changes.keys() & vars(SearchSpec()).keys()}
    acting = ActingSpec(observation_keys=keys, search=SearchSpec(**search))
    return untrained(TrajectorySpec(**TINY | changes), acting)


class Uncached:
    """The next token's logits, by the pass that training makes."""

    def __init__(self, checkpoint):
        self.spec, self.model = checkpoint.model, TrajectoryTransformer.from_checkpoint(checkpoint)

    @torch.inference_mode()
    def __call__(self, sequences):
        sequences, per_step = np.array(sequences), self.spec.tokens_per_step
        step, dimension = divmod(sequences.shape[1] - 1, per_step)
        steps = np.pad(sequences, [(0, 0), (0, per_step - 1 - dimension)])
        steps = steps.reshape(len(steps), step + 1, per_step)
        if self.spec.attention == "window":
            steps = steps[:, -self.spec.context :]
        return self.model(torch.from_numpy(steps))[:, -1, dimension].numpy()


def log_softmax(logits):
    return torch.from_numpy(logits).log_softmax(-1).numpy()


def softmax(logits):
    return np.exp(log_softmax(logits))
