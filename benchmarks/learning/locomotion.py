"""What the MuJoCo tasks share: data from public policies, recipes, and test episodes."""

import os
from contextlib import closing
from pathlib import Path
from typing import Any

from benchmarks import behavior
from benchmarks.learning.common import trained
from fastdt import Policy, TrajectoryBuffer
from fastdt.checkpoint import Checkpoint
from fastdt.envs import evaluate, make_envs, rollout
from fastdt.envs.rollout import Agent

RECIPES = Path(__file__).parents[1] / "recipes"
N_TESTS = 50


def generated(name: str, mix: behavior.Mix, steps: int, seed: int) -> TrajectoryBuffer:
    if "FASTDT_TEST_DATA" not in os.environ:
        raise SystemExit(
            "FASTDT_TEST_DATA must name a folder with the public policies in policies/"
        )
    folder = Path(os.environ["FASTDT_TEST_DATA"], "policies")
    return behavior.generate(name, folder, mix, steps, seed)


def tested(checkpoint: Checkpoint, seed: int) -> tuple[float, float | None]:
    """The mean return and its standard error, in episodes that training's evaluations never met."""
    result = evaluate(Policy(checkpoint, num_envs=N_TESTS), episodes=N_TESTS, seed=seed + 1000)
    return result.mean_return, result.standard_error


def hopper_return(agent: Agent, episodes: int, seed: int) -> float:
    """As `tested`, for an agent that wraps a policy with this many environments."""
    with closing(make_envs("Hopper-v4", episodes, seed + 1000)) as envs:
        return sum(float(step.rewards.sum()) for step in rollout(agent, envs, episodes)) / episodes


def beside_cloning(name: str, seed: int, **dt_settings: Any) -> dict[str, Any]:
    """The paper's comparison, on data of mixed quality. Cloning does not get `dt_settings`."""
    data = generated(name, "replay", 200_000, seed)
    shared = {"env": behavior.ENV_IDS[name], "config": RECIPES / "paper_model.toml", "seed": seed}
    methods: dict[str, dict[str, Any]] = {
        "score": dt_settings,
        "control": {"behavior_cloning": True},
        "best_tenth": {"behavior_cloning": True, "best_fraction": 0.1},
    }
    figures = {"data_mean": data.episodes.returns.mean(), "data_best": data.episodes.returns.max()}
    for key, settings in methods.items():
        figures[key], figures[f"{key}_error"] = tested(trained(data, **shared, **settings), seed)
    return figures
