"""FlashAttention: from flash-attn 2 or 4 if one works here, and otherwise from PyTorch.

The calls into flash-attn follow its source (2.8 and 4.0.0b45), but have not been run against it.
"""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor
from torch.nn import functional

from fastdt_kernels import _checks

_MAX_BATCH = 65_535  # FlashAttention puts the batch on the second axis of its grid


@functools.cache
def _package(name: str, device: torch.device) -> ModuleType | None:
    try:
        package = importlib.import_module(name)
        probe = torch.zeros(1, 2, 1, 64, dtype=torch.float16, device=device)
        package.flash_attn_func(probe, probe, probe, causal=True)
    except Exception:  # a build for another torch fails to import, and one for another GPU to run
        return None
    return package


def _capability(device: torch.device) -> int:
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0


def _suits_flash(heads: Tensor, dropout: float) -> bool:
    """Whether FlashAttention takes this [batch, ..., head size] as it is."""
    # With dropout and wider heads, its backward pass silently launches nothing on sm_86 and sm_89.
    size, widest = heads.shape[-1], 192 if dropout else 256
    fits = size <= widest and size % 8 == 0 and 0 < len(heads) <= _MAX_BATCH
    half = heads.dtype in (torch.float16, torch.bfloat16)
    return fits and half and _capability(heads.device) >= 8


def flash_attn_for(heads: Tensor, dropout: float = 0.0) -> ModuleType | None:
    """flash-attn 2, if it works and takes these heads. No other release reads a KV cache."""
    return _package("flash_attn", heads.device) if _suits_flash(heads, dropout) else None


def flash_prefix_attention(
    package: ModuleType, queries: Tensor, key_cache: Tensor, value_cache: Tensor, cache_rows: Tensor
) -> Tensor:
    """As `cached_attention` with `starts=None` and `scale=1`; a spare sequence's result is junk."""
    n_tokens = queries.shape[1]  # flash-attn aligns the last query with the last key
    return package.flash_attn_with_kvcache(
        queries,
        key_cache[:, :n_tokens],
        value_cache[:, :n_tokens],
        cache_batch_idx=cache_rows.clamp(min=0),
        softmax_scale=1.0,
        causal=True,
    )


def _choose_flash(
    inputs: tuple[Tensor, Tensor, Tensor], scale: float | None, dropout: float
) -> Callable[[int], Tensor]:
    """Causal attention as a function of how many earlier tokens a query sees, or -1 for all."""
    (_, n_tokens, _, head_size), device = inputs[0].shape, inputs[0].device
    options = {"softmax_scale": scale, "causal": True}
    if second := _package("flash_attn", device):
        return lambda back: second.flash_attn_func(
            *inputs, dropout_p=dropout, window_size=(back, 0), **options
        )
    # flash-attn 4 has no dropout, no backward pass before Hopper, and few wider heads after it.
    suits_fourth = not dropout and _capability(device) >= 9 and head_size <= 128
    if suits_fourth and (fourth := _package("flash_attn.cute", device)):
        return lambda back: fourth.flash_attn_func(*inputs, window_size=(back, 0), **options)[0]
    return lambda back: torch.ops.aten._flash_attention_forward(
        *inputs,
        cum_seq_q=None,
        cum_seq_k=None,
        max_q=n_tokens,
        max_k=n_tokens,
        dropout_p=dropout,
        is_causal=True,
        return_debug_mask=False,
        scale=scale,
        window_size_left=back,
        window_size_right=0,
    )[0]


def flash_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    window: int | None = None,
    tokens_per_step: int = 1,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """`causal_attention` with a backward pass, for training. It runs on any device.

    `dropout` is the probability of zeroing each attention weight, drawn from PyTorch's generator.
    It always applies, so a module passes `p if self.training else 0`.
    """
    _checks.check_self_attention(queries, keys, values, window, tokens_per_step)
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, not {dropout}")
    n_tokens = queries.shape[1]
    if window is not None and window * tokens_per_step >= n_tokens:
        window = None

    if _suits_flash(queries, dropout):
        attend = _choose_flash((queries, keys, values), scale, dropout)
        if window is None:
            return attend(-1)
        # Its window is a fixed number of tokens, but a step's later tokens look further back.
        out = torch.empty_like(queries)
        for token in range(tokens_per_step):
            mixed = attend((window - 1) * tokens_per_step + token)
            out[:, token::tokens_per_step] = mixed[:, token::tokens_per_step]
        return out

    visible = None
    if window is not None:
        step = torch.arange(n_tokens, device=queries.device) // tokens_per_step
        visible = (step[:, None] - step < window).tril()
    queries, keys, values = (tensor.transpose(1, 2) for tensor in (queries, keys, values))
    return functional.scaled_dot_product_attention(
        queries,
        keys,
        values,
        attn_mask=visible,
        dropout_p=dropout,
        is_causal=visible is None,
        scale=scale,
        enable_gqa=keys.shape[1] != queries.shape[1],
    ).transpose(1, 2)
