"""d3rlpy pins an old Gymnasium, so it runs under the Python that FASTDT_D3RLPY_PYTHON names."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.buffer_cases import BATCH, CONTEXT, d4rl_arrays, median_seconds
from benchmarks.training_cases import RECIPES, seconds_an_update


def call(function: str, *arguments: Any) -> Any:
    """The result of one of the functions below, or None if there is no such Python."""
    if not (python := os.environ.get("FASTDT_D3RLPY_PYTHON")):
        return None
    command = [python, "-m", __name__, function, json.dumps(arguments)]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    return json.loads(output.splitlines()[-1])


def time_sampling(steps: int) -> float:
    from d3rlpy.dataset import MDPDataset

    dataset = MDPDataset(**d4rl_arrays(steps))
    return median_seconds({"": lambda: dataset.sample_trajectory_batch(BATCH, CONTEXT)})[""]


def time_update(name: str, device: str) -> float:
    from d3rlpy import algos, dataset, models, optimizers, preprocessing

    recipe = RECIPES[name]
    data = dataset.MDPDataset(**recipe.arrays())
    shared = {
        "batch_size": recipe.batch_size,
        "context_size": recipe.context,
        "num_layers": recipe.n_layers,
        "num_heads": recipe.n_heads,
    }
    if recipe.images:
        config = algos.DiscreteDecisionTransformerConfig(
            encoder_factory=models.PixelEncoderFactory(
                feature_size=128, exclude_last_activation=True
            ),
            optim_factory=optimizers.GPTAdamWFactory(weight_decay=0.1, clip_grad_norm=1),
            observation_scaler=preprocessing.PixelObservationScaler(),
            **shared,
        )
    else:
        config = algos.DecisionTransformerConfig(
            encoder_factory=models.VectorEncoderFactory([128], exclude_last_activation=True),
            optim_factory=optimizers.AdamWFactory(weight_decay=1e-4, clip_grad_norm=0.25),
            **shared,
        )
    algorithm = config.create(device)
    algorithm.build_with_dataset(data)
    return seconds_an_update(
        lambda _: algorithm.update(data.sample_trajectory_batch(recipe.batch_size, recipe.context))
    )[0]


def train_cql(arrays: str, policy: str, steps: int, seed: int) -> str:
    """Discrete CQL with d3rlpy's defaults, but a rate and a target period for few steps."""
    import d3rlpy

    d3rlpy.seed(seed)
    data = d3rlpy.dataset.MDPDataset(**np.load(arrays))
    config = d3rlpy.algos.DiscreteCQLConfig(learning_rate=3e-4, target_update_interval=steps // 50)
    algorithm = config.create()
    algorithm.build_with_dataset(data)
    for _ in range(steps):
        algorithm.update(data.sample_transition_batch(config.batch_size))
    algorithm.save_policy(policy)
    return policy


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
