"""Follows every load and store in Triton's interpreter, which by itself is blind to races."""

from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from weakref import WeakSet

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from fastdt_kernels import _tiles


def tensors_in(arguments):
    for argument in arguments:
        if isinstance(argument, tuple | list):
            yield from tensors_in(argument)
        elif isinstance(argument, torch.Tensor):
            yield argument


def _extent(tensor):
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    start = tensor.data_ptr()
    return tensor.untyped_storage(), start, start + (last + 1) * tensor.element_size()


def watch_launches(monkeypatch):
    """Fails a launch that leaves its arguments, or whose result could depend on any ordering.

    That holds between blocks and between the threads of one, if no address is written twice, or
    both read and written. It holds between launches if no block writes, or reads what any launch
    has written, before `await_inputs`.
    """
    builder, executor = interpreter.InterpreterBuilder, interpreter.GridExecutor
    launch, load, store = executor.__call__, builder.create_masked_load, builder.create_masked_store
    begin_block, block = builder.set_grid_idx, SimpleNamespace(has_waited=False)
    extents, reads, writes, results = [], [], [], WeakSet()

    def note(log, pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data.astype(bool), pointers.data.shape)]
        if addresses.size:
            low, high = int(addresses.min()), int(addresses.max())
            memory = next((x for x, start, end in extents if start <= low and high < end), None)
            assert memory is not None, "out of bounds"
            if log is writes:
                results.add(memory)
            assert block.has_waited or memory not in results, "it must await its inputs first"
            log.append(addresses)

    def watched_block(self, *index):
        block.has_waited = False
        begin_block(self, *index)

    def watched_load(self, pointers, mask, *rest):
        note(reads, pointers, mask)
        return load(self, pointers, mask, *rest)

    def watched_store(self, pointers, value, mask, *rest):
        note(writes, pointers, mask)
        return store(self, pointers, value, mask, *rest)

    def watched_launch(self, *arguments, **keywords):
        extents[:] = map(_extent, tensors_in([*arguments, *keywords.values()]))
        reads[:], writes[:] = [], []
        launch(self, *arguments, **keywords)
        if not writes:
            return
        written = np.sort(np.concatenate(writes))
        assert (written[1:] != written[:-1]).all(), "an address is written twice"
        for read in reads:
            if read.min() <= written[-1] and read.max() >= written[0]:
                nearest = written[np.searchsorted(written, read).clip(max=len(written) - 1)]
                assert (nearest != read).all(), "an address is both read and written"

    monkeypatch.setattr(builder, "create_masked_load", watched_load)
    monkeypatch.setattr(builder, "create_masked_store", watched_store)
    monkeypatch.setattr(builder, "set_grid_idx", watched_block)
    monkeypatch.setattr(_tiles, "cuda_capability_geq", lambda major: True)
    monkeypatch.setattr(_tiles, "gdc_launch_dependents", lambda: None)
    monkeypatch.setattr(_tiles, "gdc_wait", lambda: setattr(block, "has_waited", True))
    monkeypatch.setattr(executor, "__call__", watched_launch)


@contextmanager
def patched_once(monkeypatch):
    """The interpreter patches `triton.language` anew in every call, which is most of its time."""
    scope = interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    monkeypatch.setattr(interpreter, "_patch_lang", lambda _: SimpleNamespace(restore=lambda: None))
    # Triton 3.6 converts a one-element array with `int`, which NumPy no longer allows.
    scope.set_attr(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))
    builder = interpreter.interpreter_builder  # it works out overflow checks, and then skips them
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
    try:
        yield
    finally:
        scope.restore()
