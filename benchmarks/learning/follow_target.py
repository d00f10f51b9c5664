"""The demo's policy: how far its return lands from each target. The control is told no target."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.learning.common import trained
from benchmarks.learning.locomotion import RECIPES, generated, hopper_return
from fastdt import Policy
from fastdt.checkpoint import Checkpoint

TARGETS = np.arange(600, 3401, 200)
N_TESTS = 16


class WithoutRewards(NamedTuple):
    policy: Policy

    def act(self, obs: Any, reward: Any, *, first: Any, env_ids: Any) -> Any:
        return self.policy.act(obs, first=first, env_ids=env_ids)


def achieved(checkpoint: Checkpoint, target: float | None, rewards: bool, seed: int) -> float:
    policy = Policy(checkpoint, num_envs=N_TESTS)
    policy.reset(target)
    return hopper_return(policy if rewards else WithoutRewards(policy), N_TESTS, seed)


def run(seed: int) -> dict[str, Any]:
    data = generated("hopper", "spread", 400_000, seed)
    checkpoint = trained(data, config=RECIPES / "bundled_hopper.toml", seed=seed)
    file = checkpoint.save(Path(f"build/follow-target-{seed}.safetensors"))
    given, predicted = (
        np.array([achieved(checkpoint, target, rewards, seed) for target in TARGETS])
        for rewards in (True, False)
    )
    best = achieved(checkpoint, None, True, seed)
    return {
        "score": np.abs(given / TARGETS - 1).max(),
        "without_rewards": np.abs(predicted / TARGETS - 1).max(),
        "control": np.abs(best / TARGETS - 1).max(),
        "best_return": best,
        "returns": given.round().tolist(),
        "returns_without_rewards": predicted.round().tolist(),
        "policy": str(file),
    }
