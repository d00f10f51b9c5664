"""`support.watch` catches races and stray addresses in Triton's interpreter."""

import pytest
import torch
import triton
import triton.language as tl

from fastdt_kernels._tiles import await_inputs
from tests.kernels.twins import needs_stand_in


@triton.jit
def _copy_kernel(source_ptr, target_ptr, step, early: tl.constexpr = False):
    index = tl.arange(0, 4)
    if early:
        values = tl.load(source_ptr + index)
    await_inputs()
    if not early:
        values = tl.load(source_ptr + index)
    tl.store(target_ptr + tl.program_id(0) * step + index, values)


@needs_stand_in
@pytest.mark.parametrize(
    ("in_place", "step", "message"),
    [(True, 4, "both read and written"), (False, 3, "written twice"), (False, 5, "out of bounds")],
)
def test_a_planted_fault_is_caught(in_place, step, message):
    source, target = torch.ones(16)[:8], torch.zeros(16)[:8]
    with pytest.raises(Exception, match=message):
        _copy_kernel[(2,)](source, source if in_place else target, step)


@needs_stand_in
def test_a_result_that_is_read_too_early_is_caught():
    weights, result = torch.ones(4), torch.zeros(4)
    _copy_kernel[(1,)](weights, result, 4, early=True)
    with pytest.raises(Exception, match="must await its inputs"):
        _copy_kernel[(1,)](result, torch.zeros(4), 4, early=True)
