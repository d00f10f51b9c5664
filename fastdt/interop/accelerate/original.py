"""When a model must run its own code, and how fastdt runs that."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from fastdt.interop.accelerate.watch import hook_tables


class _Thread(threading.local):
    runs_own_code = False


_thread = _Thread()


def wants_own_code() -> bool:
    """Within `own_code`, or if PyTorch would do more for an operator than compute it in float32."""
    return (
        _thread.runs_own_code
        or torch._C._is_any_autocast_enabled()
        or forward_ad._current_level >= 0
        or torch._C._len_torch_dispatch_stack() > 0
        or (
            torch._C._is_torch_function_mode_enabled()
            and any(type(mode) is not DeviceContext for mode in _get_current_function_mode_stack())
        )
    )


@contextmanager
def own_code(module: nn.Module, evaluating: bool = False) -> Iterator[None]:
    """No patch answers on this thread. With `evaluating`, every layer is in evaluation mode."""
    modes = {part: part.training for part in module.modules() if evaluating}
    earlier, _thread.runs_own_code = _thread.runs_own_code, True
    for part in modes:
        part.training = False
    try:
        yield
    finally:
        _thread.runs_own_code = earlier
        for part, training in modes.items():
            part.training = training


def check_no_hooks(module: nn.Module) -> None:
    for table in hook_tables(module):
        # Those that transformers leaves behind are idle unless a call asks for hidden states.
        if any(
            not str(getattr(x, "__module__", None)).startswith("transformers.")
            for x in table.values()
        ):
            raise ValueError("its layers have forward hooks, which fastdt would not call")
