"""The Ray example, and a policy and a buffer that go through Ray mid-episode."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray")

# It goes on in the example's instance, which stays on this machine.
SCRIPT = """
import runpy
runpy.run_path("examples/evaluate_with_ray.py")

import fastdt, numpy as np, ray
from tests.data.in_workers import HOPPER, continued, mid_episode, play

assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
policy, observations = fastdt.Policy.load(HOPPER), np.random.default_rng().normal(0, 0.1, (30, 11))
play(policy, observations)
for function, *arguments in ((play, policy, observations), (continued, *mid_episode(25))):
    theirs = ray.get(ray.remote(function).remote(*arguments))
    np.testing.assert_equal(theirs, function(*arguments))
"""


def test_the_example_runs_and_workers_go_on_mid_episode():
    command, root = [sys.executable, "-c", SCRIPT], Path(__file__).parents[1]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    modest, ambitious = map(int, re.findall(r"Asked for \d+, got (\d+)", result.stdout))
    assert 1000 < modest < ambitious
