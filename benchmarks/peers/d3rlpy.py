"""d3rlpy pins an old Gymnasium, so it runs under the Python that FASTDT_D3RLPY_PYTHON names."""

import os
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from benchmarks.harness import BUFFER, median_seconds
from benchmarks.workloads import BATCH, CONTEXT, RECIPES, d4rl_arrays

PYTHON = os.environ.get("FASTDT_D3RLPY_PYTHON")


def time_sampling(steps: int) -> float:
    from d3rlpy.dataset import MDPDataset

    dataset = MDPDataset(**d4rl_arrays(steps))
    calls = {"d3rlpy": lambda: dataset.sample_trajectory_batch(BATCH, CONTEXT)}
    return median_seconds(calls, BUFFER)["d3rlpy"]


@cache
def _updater(name: str) -> Callable[[], Any]:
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
    algorithm = config.create("cpu")
    algorithm.build_with_dataset(data)
    sample = partial(data.sample_trajectory_batch, recipe.batch_size, recipe.context)
    return lambda: algorithm.update(sample())


def update(recipe: str, _step: int) -> None:
    """The first call builds the model."""
    _updater(recipe)()


def train_cql(arrays: str, policy: str, steps: int, seed: int) -> None:
    """CQL with d3rlpy's defaults, but a learning rate and target updates for a short run."""
    import d3rlpy
    import torch

    d3rlpy.seed(seed)
    data = d3rlpy.dataset.MDPDataset(**np.load(arrays))
    config = d3rlpy.algos.DiscreteCQLConfig(learning_rate=3e-4, target_update_interval=steps // 50)
    algorithm = config.create()
    algorithm.build_with_dataset(data)
    for _ in range(steps):
        algorithm.update(data.sample_transition_batch(config.batch_size))

    # d3rlpy's `save_policy` needs `torch.jit.trace`, which PyTorch no longer has.
    class Greedy(torch.nn.ModuleList):
        def forward(self, observations: torch.Tensor) -> torch.Tensor:
            return algorithm.impl.predict_best_action(observations)

    module = Greedy(algorithm.impl.q_function)
    example = torch.zeros(2, *algorithm.observation_shape)
    exported = torch.export.export(module, (example,), dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    torch.export.save(exported, policy)
