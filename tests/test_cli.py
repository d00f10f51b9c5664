import json
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from fastdt import Policy
from fastdt.envs import demo, make_envs, rollout
from tests.episodes import SMALL, VARIANTS, random_checkpoint

HOPPER = replace(SMALL, state_shape=(11,))


@pytest.fixture
def hopper(tmp_path):
    return random_checkpoint(HOPPER, target_return=None).save(tmp_path)


def test_eval_prints_only_json_on_standard_output(hopper):
    arguments = "--env Hopper-v4 --episodes 3 --seed 1 --target 100 --json".split()  # noqa: SIM905
    command = [sys.executable, "-m", "fastdt", "eval", hopper, *arguments]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert len(report["returns"]) == 3
    assert report["mean_return"] == pytest.approx(np.mean(report["returns"]))


def test_eval_takes_facts_options_and_seeds(fastdt, hopper, tmp_path):
    facts = tmp_path / "facts.json"
    facts.write_text('{"target_return": 5,\r\n"env_id": "Ant-v4"}', encoding="utf-8-sig")
    command = "eval", hopper, "--facts", facts, "--fact", "env_id=Hopper-v4"
    command += "--env-option", "max_episode_steps=4", "--env-option", "post_constraint=true"
    reports = [json.loads(fastdt(*command, "--seed", seed, "--json")) for seed in (0, 0, 1)]
    assert reports[0]["lengths"] == [4] * 10
    assert reports[0]["returns"] == reports[1]["returns"] != reports[2]["returns"]
    assert "D4RL-normalised score" in fastdt(*command, "--episodes", 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--env Hopper-v4", "no default target"),
        ("--target 1", "names no environment"),
        ("--target 1 --env Walker2d-v4", "the environment's are Box(17)"),
        ("--target 1 --env Hopper-v4 --env-option fast", "expected NAME=VALUE"),
        ("--target 1 --env gymnasium:CartPole-v1 --env-option size=3", "can make"),
        ("--target nan --env Hopper-v4", "target_return must be a finite number"),
        ("--fact contxt=3", "did you mean context"),
        ("--facts absent.json", "absent.json"),
    ],
)
def test_a_mistake_is_one_line(fastdt, hopper, arguments, message):
    output = fastdt("eval", hopper, *arguments.split())
    assert output.startswith("error: ")
    assert message in output
    assert "\n" not in output


@pytest.mark.parametrize("variant", ["small", "d3rlpy_discrete", "small_image"])
def test_bench(fastdt, tmp_path, variant):
    file = random_checkpoint(VARIANTS[variant], target_return=None).save(tmp_path)
    report = json.loads(fastdt("bench", file, "--steps", 5, "--num-envs", 2, "--json"))
    paced = report["latency_us"]["fastdt"]["paced"]
    assert 0 < paced["p50"] <= paced["p99"] <= paced["max"]
    assert report["largest_difference"] < 1e-4
    lower = json.loads(fastdt("bench", file, "--steps", 1, "--precision", "bfloat16", "--json"))
    assert lower["largest_difference"] > 1e-4
    assert "back to back" in fastdt("bench", file, "--steps", 1)


def test_demo(fastdt):
    assert "Asked for a return of 2,000" in fastdt("demo", "--steps", 2)
    assert json.loads(fastdt("demo", "--steps", 30, "--json"))["largest_difference"] < 1e-4


@pytest.mark.parametrize("rewards", [True, False])
def test_the_bundled_policy_is_small_and_follows_its_target(rewards):
    assert demo.HOPPER.stat().st_size < 4_000_000
    targets = np.array([600, *demo.TARGETS, 3400])
    policy, returns = Policy.load(demo.HOPPER, num_envs=5), np.zeros(5)
    policy.reset(targets)
    blind = SimpleNamespace(act=lambda obs, _, **keywords: policy.act(obs, **keywords))
    for step in rollout(policy if rewards else blind, make_envs("Hopper-v4", 5, 0), 5):
        returns[step.env_ids] += step.rewards
    np.testing.assert_allclose(returns, targets, rtol=0.2)
