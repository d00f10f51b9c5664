"""Online DT on Hopper, from a partly trained policy's data. The control plays no episodes."""

import tempfile
from typing import Any

from benchmarks.learning.common import trained
from benchmarks.learning.locomotion import RECIPES, generated, tested
from fastdt import finetune
from fastdt.interop import load_checkpoint

ONLINE_STEPS = 200_000  # as in Zheng et al. (2022)
MOST_ROUND_STEPS = 4 * 1000


def run(seed: int) -> dict[str, float]:
    data = generated("hopper", "medium", 200_000, seed)
    start = trained(data, config=RECIPES / "hopper_offline.toml", seed=seed)
    offline, lines = tested(start, seed)[0], list[dict[str, float]]()

    def is_spent(line: dict[str, float]) -> bool:
        lines.append(line)
        return line["env_steps"] > ONLINE_STEPS - MOST_ROUND_STEPS

    def gains(**settings: Any) -> list[float]:
        """Of the policy that the run's folder loads, and of the last one."""
        with tempfile.TemporaryDirectory() as folder:
            recipe = RECIPES / "hopper_online.toml"
            result = finetune(start, data, folder, config=recipe, seed=seed, **settings)
            policies = load_checkpoint(folder), load_checkpoint(result.checkpoint)
        return [tested(policy, seed)[0] / offline - 1 for policy in policies]

    score, last = gains(callbacks=is_spent)
    control, control_last = gains(episodes_per_round=0, steps=lines[-1]["step"])
    return {
        "score": score,
        "control": control,
        "last": last,
        "control_last": control_last,
        "offline_return": offline,
        "data_mean": data.episodes.returns.mean(),
        "env_steps": lines[-1]["env_steps"],
    }
