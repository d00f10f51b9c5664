"""The real models of the codebases that cannot be installed, from the user's own clones.

FASTDT_CHECKOUTS names a folder that holds them under their repositories' names.
"""

import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

from torch import nn

from support.loops import Sizes


def _load(folder: str, name: str, absent: tuple[str, ...] = ()) -> ModuleType:
    """`absent` are packages that the file imports but its model does not use."""
    path = Path(os.environ.get("FASTDT_CHECKOUTS", ""), folder)
    if "FASTDT_CHECKOUTS" not in os.environ or not path.is_dir():
        raise ModuleNotFoundError(f"FASTDT_CHECKOUTS names no folder that holds {folder}")
    sys.path.insert(0, str(path))
    sys.modules.update({package: mock.MagicMock(unsafe=True) for package in absent})
    return importlib.import_module(name)


@contextmanager
def _transformers_4() -> Iterator[None]:
    """Gives their copy of GPT-2 the helpers that it imports from transformers 4.5."""
    from transformers import file_utils, modeling_utils, pytorch_utils

    modeling_utils.Conv1D = pytorch_utils.Conv1D
    for name in ("SequenceSummary", "find_pruneable_heads_and_indices", "prune_conv1d_layer"):
        setattr(modeling_utils, name, None)
    for name in (
        "add_code_sample_docstrings",
        "add_start_docstrings",
        "add_start_docstrings_to_model_forward",
        "replace_return_docstrings",
    ):
        setattr(file_utils, name, lambda *_, **__: lambda decorated: decorated)
    base = modeling_utils.PreTrainedModel
    base.get_head_mask = lambda self, mask, n_layers: [None] * n_layers
    with mock.patch.object(base, "init_weights", lambda self: self.apply(self._init_weights)):
        yield


def _kzl_model(folder: str, sizes: Sizes, **options: Any) -> nn.Module:
    with _transformers_4():
        module = _load(
            folder,
            "decision_transformer.models.decision_transformer",
            absent=("transformers.utils.model_parallel_utils",),
        )
        return module.DecisionTransformer(
            state_dim=sizes.state,
            act_dim=sizes.actions,
            hidden_size=sizes.width,
            max_length=sizes.context,
            n_layer=sizes.layers,
            n_head=sizes.heads,
            n_ctx=1024,
            activation_function="relu",
            **options,
        ).eval()


def kzl_gym(sizes: Sizes) -> nn.Module:
    return _kzl_model("decision-transformer/gym", sizes)


def online_dt(sizes: Sizes) -> nn.Module:
    options = {"action_range": (-1, 1), "eval_context_length": 5, "stochastic_policy": True}
    return _kzl_model("online-dt", sizes, **options)


def kzl_atari(sizes: Sizes) -> nn.Module:
    module = _load("decision-transformer/atari", "mingpt.model_atari")
    shape = {"n_layer": sizes.layers, "n_head": sizes.heads, "n_embd": sizes.width}
    options = {"model_type": "reward_conditioned", "max_timestep": 1000}
    config = module.GPTConfig(sizes.actions, 3 * sizes.context, **shape, **options)
    return module.GPT(config).eval()


def min_dt(sizes: Sizes) -> nn.Module:
    module = _load("min-decision-transformer", "decision_transformer.model")
    return module.DecisionTransformer(
        sizes.state, sizes.actions, sizes.layers, sizes.width, sizes.context, sizes.heads, 0.1
    ).eval()


def corl(sizes: Sizes) -> nn.Module:
    module = _load("CORL/algorithms/offline", "dt", absent=("d4rl", "gym", "pyrallis", "wandb"))
    shape = {"embedding_dim": sizes.width, "num_layers": sizes.layers, "num_heads": sizes.heads}
    return module.DecisionTransformer(sizes.state, sizes.actions, sizes.context, **shape).eval()
