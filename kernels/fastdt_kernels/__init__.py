"""Triton kernels for small causal transformers. They know nothing of policies.

The attention functions are public, and work on any tensors: see docs/gpu.md.
"""

from importlib.util import find_spec

for _name in ("torch", "triton"):
    if find_spec(_name) is None:
        raise ModuleNotFoundError(f"{_name} is not installed: pip install 'fastdt[cuda]'")

from fastdt_kernels.attention import append_to_cache, cached_attention, causal_attention
from fastdt_kernels.flash import flash_attention

__all__ = ["append_to_cache", "cached_attention", "causal_attention", "flash_attention"]
