"""From a dataset or an environment to a policy.

`api.py` has the entry points. Each file in methods/ is one algorithm with its settings, parts/ has
what several of them share, and run/ has the loop, the folder and the rest of a run.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from fastdt._util.extras import require

__all__ = ["Prediction", "fuse"]

_LAZY = {"Prediction": "custom_loss", "fuse": "fused_model"}

if TYPE_CHECKING:
    from fastdt.training.parts.custom_loss import Prediction
    from fastdt.training.parts.fused_model import fuse
else:

    def __getattr__(name: str) -> object:  # The command line imports this package without PyTorch.
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        require("torch", extra="torch")
        return getattr(import_module(f"{__name__}.parts.{_LAZY[name]}"), name)
