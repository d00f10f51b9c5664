"""Exact, fast Decision Transformer inference for real-time control."""

from importlib import import_module
from typing import TYPE_CHECKING

from fastdt._util.extras import require
from fastdt.policy import Policy

__all__ = [
    "Planner",
    "Policy",
    "TrajectoryBuffer",
    "accelerate",
    "compare",
    "explain",
    "finetune",
    "learn",
    "trace",
    "train",
    "validate",
]

# Acting pays for importing none of these.
_LAZY = {
    "TrajectoryBuffer": "fastdt.data",
    "accelerate": "fastdt.interop.accelerate",
    "explain": "fastdt.interop.accelerate",
    "trace": "fastdt.tracing",
    "train": "fastdt.training.api",
    "finetune": "fastdt.training.api",
    "learn": "fastdt.training.api",
    "compare": "fastdt.experiments.runs",
    "validate": "fastdt.experiments.validation",
    "Planner": "fastdt.training.methods.tdm",
}

if TYPE_CHECKING:
    from fastdt.data import TrajectoryBuffer
    from fastdt.experiments.runs import compare
    from fastdt.experiments.validation import validate
    from fastdt.interop.accelerate import accelerate, explain
    from fastdt.tracing import trace
    from fastdt.training.api import finetune, learn, train
    from fastdt.training.methods.tdm import Planner
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'fastdt' has no attribute {name!r}")
        if name in ("accelerate", "explain", "trace"):
            require("torch", extra="torch")
        elif _LAZY[name].startswith("fastdt.training"):
            require("torch", "gymnasium", "matplotlib", "filelock", "tomli_w", extra="train")
        return getattr(import_module(_LAZY[name]), name)
