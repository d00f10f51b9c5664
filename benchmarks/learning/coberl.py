"""A smoke test of CoBERL, in a corridor with distractors. The control has no contrastive loss."""

from typing import Any, NamedTuple

import numpy as np

from benchmarks.learning.memory import in_corridor
from fastdt import Policy

RECIPE: dict[str, Any] = {"distractors": 8, "lstm": True, "learning_rate": 5e-3}
WEIGHT = 0.05  # of the contrastive loss. At 1 it can swamp the gradient of the rewarded step.


class WithoutMemory(NamedTuple):
    """Begins a new episode at every step, which empties the caches and the LSTM."""

    policy: Policy

    def act(self, obs: Any, reward: Any, *, first: Any, env_ids: Any) -> Any:
        return self.policy.act(obs, reward, first=np.ones_like(first), env_ids=env_ids)


def run(seed: int) -> dict[str, Any]:
    coberl, plain = (
        in_corridor(seed, contrastive_weight=weight, **RECIPE) for weight in (WEIGHT, 0)
    )
    return {
        "score": coberl.success(),
        "control": plain.success(),
        "memory_wiped": coberl.success(WithoutMemory(coberl.policy())),
        "retrieval": coberl.metrics[-1]["retrieval"],
        "steps_to_learn": {
            "score": coberl.steps_to_learn(),
            "control": plain.steps_to_learn(),
        },
    }
