"""Evaluates Hopper across local Ray workers. Needs `pip install 'fastdt[envs]' ray`."""

import os
from importlib.resources import files
from unittest.mock import patch

import numpy as np

import fastdt
from fastdt.envs import evaluate

# Ray reads these on import. They keep it on 127.0.0.1, on Linux too, and turn its reports off.
os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
import ray

# Even with the dashboard off, Ray starts its process, which probes for cloud metadata servers.
# No option prevents that. Ray's search for TPUs may ask such a server too.
with patch("ray._private.node.Node.start_api_server"):
    ray.init("local", num_cpus=2, include_dashboard=False, resources={"TPU": 0})


@ray.remote
def play(policy: fastdt.Policy, seed: int) -> float:
    return evaluate(policy, episodes=2, seed=seed).mean_return


hopper, tasks = str(files("fastdt") / "bundled" / "hopper.safetensors"), {}
for target in (2400, 3700):
    # The policy is pickled once, and each task gets a copy of its own.
    policy = ray.put(fastdt.Policy.load(hopper, num_envs=2, target_return=target))
    tasks[target] = [play.remote(policy, seed) for seed in range(2)]

for target, returns in tasks.items():
    print(f"Asked for {target}, got {np.mean(ray.get(returns)):.0f}")
