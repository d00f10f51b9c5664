"""PyTorch modules: what is trained, and what every engine must equal."""

from fastdt._util.extras import require

require("torch", extra="torch")

from fastdt.models.decision_transformer import DecisionTransformer, Memory

__all__ = ["DecisionTransformer", "Memory"]
