"""One form of call to a model's method, compiled from a trace and checked against that method."""

from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastdt.compiler.ops import Attend, Delay, Scan
from fastdt.compiler.tracing.recorder import Recorder
from fastdt.compiler.tracing.trace import Ids, Trace, UnsupportedError, constant_ids
from fastdt.compiler.tracing.windows import compile_call
from fastdt.engines import Precision
from fastdt.interop.accelerate.adapter import array
from fastdt.interop.accelerate.engines import Engines
from fastdt.interop.accelerate.nesting import Rebuild, template, tensors_in
from fastdt.interop.accelerate.self_check import TOLERANCES
from fastdt.interop.accelerate.windows import MAX_STEPS, DeclinedError

_TOLERANCE = 1e-4  # in float32, of a result's largest value, or of 1
_MAX_ROWS_FROM_A_GPU = 8  # a larger batch keeps a GPU busy enough to be the faster
_TYPES = torch.float32, torch.float64, torch.int64, torch.int32, torch.uint8, torch.bool

Function = Callable[[Sequence[Tensor]], Any]  # the method, called with these tensors


class MasksNeededError(Exception):
    """The call can be compiled for given values of these arguments."""

    def __init__(self, indices: set[int]) -> None:
        self.indices = indices


class _Result(NamedTuple):
    shape: tuple[int, ...]  # for one row of the batch
    batch_axis: int | None
    like: Tensor  # has no values, but the shape, type and device


class CompiledMethod:
    """The program is that of one row, so a batch's rows must not affect each other."""

    def __init__(
        self,
        function: Function,
        tensors: Sequence[Tensor],
        result: Any,
        masks: Container[int],
        engines: Engines,
    ) -> None:
        """`result` is the function's for these tensors. It raises an UnsupportedError."""
        if unusual := [x.dtype for x in tensors if x.dtype not in _TYPES]:
            raise UnsupportedError(f"it is given a tensor of {unusual[0]}")
        expected = list[Tensor]()
        self.rebuild: Rebuild = template(result, expected)
        if not expected:
            raise UnsupportedError("it returns no tensor")
        self.differentiable = [x.requires_grad for x in expected]
        self._unknown = [i for i, x in enumerate(tensors) if i not in masks and x.numel()]
        self._on_cpu = all(x.is_cpu for x in (*tensors, *expected))
        errors = []
        for axis, n_rows in _possible_batches(tensors):
            self._n_rows = n_rows
            self._axes = [
                axis if n_rows > 1 and x.shape[axis : axis + 1] == (n_rows,) else None
                for x in tensors
            ]
            try:
                self._compile(function, tensors, expected, engines)
                if engines.precision == "float32":
                    self._check(function, tensors, expected)
                else:
                    self._check_rounded(function, tensors, expected, engines.precision)
                engines.keep(self._call)
                return
            except (UnsupportedError, MasksNeededError) as error:
                errors.append(error)
        raise errors[0]

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The results' tensors. Raises a DeclinedError if only the original can answer."""
        arrays = []
        for index in self._unknown:
            values = array(
                tensors[index].detach().cpu()
                if tensors[index].requires_grad or not self._on_cpu
                else tensors[index]
            )
            arrays.append(values.swapaxes(0, 1) if self._axes[index] else values)
        outputs = self._call.run(arrays, self._n_rows)
        if outputs is None or (self._has_guards and outputs.pop().any()):
            raise DeclinedError
        results = []
        for rows, (shape, axis, like) in zip(outputs, self._results, strict=True):
            if axis:
                rows = np.ascontiguousarray(np.moveaxis(rows.reshape(-1, *shape), 0, axis))
            tensor = torch.from_numpy((rows[0] if axis is None else rows).reshape(like.shape))
            results.append(
                tensor if self._on_cpu and like.dtype is torch.float32 else tensor.to(like)
            )
        return results

    def _compile(
        self,
        function: Function,
        tensors: Sequence[Tensor],
        expected: list[Tensor],
        engines: Engines,
    ) -> None:
        recorder, given, outputs = self._record(function, tensors, n_rows=1)
        if len(outputs) != len(expected):
            raise UnsupportedError("its results take another form for one row of its batch")

        own = {x.untyped_storage().data_ptr() for x in given}
        recorder.note_read(outputs)
        self.read = [x for x in recorder.read.values() if x.untyped_storage().data_ptr() not in own]
        self._results = [
            _Result(
                tuple(row.shape),
                _first_difference(row.shape, x.shape),
                x.new_empty(()).expand(x.shape),
            )
            for row, x in zip(outputs, expected, strict=True)
        ]
        if self._n_rows > 1:
            self._check_rows_are_independent(function, tensors)
        trace, results = recorder.trace, list(map(recorder.ids, outputs))
        self._has_guards = bool(trace.guards)
        integers = {
            i for i, index in enumerate(self._unknown) if not tensors[index].is_floating_point()
        }
        compiled = compile_call(trace, results + _broken_guards(trace), integers)
        if not any(
            isinstance(op, Attend | Delay | Scan)
            for stage in compiled.program.stages.values()
            for op in stage.ops
        ):
            raise UnsupportedError("it has no attention, convolution or scan over steps")
        self.n_tokens = len(compiled.layout.kinds)
        if self._n_rows * self.n_tokens > 3 * MAX_STEPS or (
            not self._on_cpu and self._n_rows > _MAX_ROWS_FROM_A_GPU
        ):
            raise UnsupportedError("its batch is so large that its own code is the faster")
        self._call = engines.call_for(compiled)

    def _record(
        self, function: Function, tensors: Sequence[Tensor], n_rows: int
    ) -> tuple[Recorder, list[Tensor], list[Tensor]]:
        """A call with this many rows of the batch: its recorder, its tensors and its results'."""
        recorder, given = Recorder(), []
        for index, (x, axis) in enumerate(zip(tensors, self._axes, strict=True)):
            rows = x if axis is None else x.narrow(axis, 0, n_rows)
            given.append(recorder.argument(rows) if index in self._unknown else rows)
            if (
                index not in self._unknown
                and axis is not None
                and not (x == x.narrow(axis, 0, 1)).all()
            ):
                raise UnsupportedError("the rows of its batch have different masks")
        try:
            return recorder, given, tensors_in(recorder.run(lambda: function(given)))
        except UnsupportedError as error:
            raise self._as_masks(error, recorder.trace, tensors) from None
        except Exception as error:  # whatever the model raises for fewer rows
            raise recorder.effect or UnsupportedError(
                f"it fails on part of its batch: {error!r}"
            ) from None

    def _check_rows_are_independent(self, function: Function, tensors: Sequence[Tensor]) -> None:
        """A comparison would miss this where rows are equal, as timesteps often are."""
        recorder, _, outputs = self._record(function, tensors, n_rows=2)
        trace, reads = recorder.trace, []  # by row, and then by ID: whether a value depends on it
        for row in range(2):
            marks = np.full(trace.size, -1, np.int32)
            for ids, index in zip(trace.arguments, self._unknown, strict=True):
                if (axis := self._axes[index]) is not None:
                    marks[ids.take(row, axis)] = 0
            reads.append(trace.propagate_max(lambda _: None, marks) == 0)
        crossed = [(reads[0] & reads[1])[guard.ids.clip(0)] for guard in trace.guards]
        for output, (_, axis, _) in zip(outputs, self._results, strict=True):
            ids = recorder.ids(output).clip(0)
            halves = [ids, ids] if axis is None else np.split(ids, 2, axis)
            crossed += [reads[1][halves[0]], reads[0][halves[1]]]
        if any(x.any() for x in crossed):
            raise UnsupportedError("the rows of its batch affect each other")

    def _as_masks(
        self, error: UnsupportedError, trace: Trace, tensors: Sequence[Tensor]
    ) -> Exception:
        """An argument with at most two different values counts as a mask."""
        if error.wanted_constant is None:
            return error
        needed = trace.needed_by(error.wanted_constant)
        masks = {
            index
            for index, ids in zip(self._unknown, trace.arguments, strict=True)
            if needed[ids].any()
        }
        return (
            MasksNeededError(masks)
            if masks and all(len(tensors[i].unique()) <= 2 for i in masks)
            else error
        )

    def _check(self, function: Function, tensors: Sequence[Tensor], expected: list[Tensor]) -> None:
        """On the call's own arguments, and on random ones."""
        try:
            _compare(self(tensors), expected)
        except DeclinedError:
            raise UnsupportedError(
                "its arguments or results are not all finite and below 1e12"
            ) from None
        generator = torch.Generator().manual_seed(0)
        probe = [
            _random_like(x, generator) if i in self._unknown else x for i, x in enumerate(tensors)
        ]
        try:
            with torch.no_grad():
                actual, expected = self(probe), tensors_in(function(probe))
        except Exception:  # these arguments break a guard, or a rule of the model's
            return
        _compare(actual, expected)

    def _check_rounded(
        self,
        function: Function,
        tensors: Sequence[Tensor],
        expected: list[Tensor],
        precision: Precision,
    ) -> None:
        """Rounding could hide a wrong trace, so that is checked in float32 first."""
        rounded, self._call = self._call, self._call.in_float32()
        self._check(function, tensors, expected)
        self._call = rounded
        try:
            _compare(self(tensors), expected, precision)
        except DeclinedError:
            raise UnsupportedError(f"in {precision} its results break one of its checks") from None


def _possible_batches(tensors: Sequence[Tensor]) -> list[tuple[int, int]]:
    """The axis and size of each. A batch's axis comes first, or second after time."""
    n_axes = max(x.ndim for x in tensors)
    shape = max((x.shape for x in tensors if x.ndim == n_axes), key=torch.Size.numel)
    sizes = list(enumerate(shape[: min(2, n_axes - 1)]))
    batches = [(axis, size) for axis, size in sizes if size > 1]
    return [(0, 1), *batches] if len(batches) < len(sizes) else [*batches, (0, 1)]


def _first_difference(one: Sequence[int], other: Sequence[int]) -> int | None:
    if len(one) < len(other):  # the model squeezes a batch of one away
        return 0
    return next((axis for axis, size in enumerate(other) if one[axis] != size), None)


def _broken_guards(trace: Trace) -> list[Ids]:
    """One more result, if there are guards, which is all zeros while they hold."""
    broken = [
        trace.pointwise("equal", ids, constant_ids(0)) if expected else ids
        for ids, expected, *_ in trace.guards
    ]
    return [np.concatenate([ids.ravel() for ids in broken])] if broken else []


def _random_like(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """Integers stay within the range of those given, since they may be indices."""
    if tensor.is_floating_point():
        return tensor.detach() + torch.randn(tensor.shape, generator=generator, device="cpu").to(
            tensor
        )
    low, high = (int(tensor.min()), int(tensor.max())) if tensor.numel() else (0, 0)
    return torch.randint(low, high + 1, tensor.shape, generator=generator, device="cpu").to(tensor)


def _compare(
    actual: list[Tensor], expected: list[Tensor], precision: Precision = "float32"
) -> None:
    exact = precision == "float32"
    tolerance, where = (_TOLERANCE, "") if exact else (TOLERANCES[precision], f"in {precision} ")
    if [x.shape for x in actual] != [x.shape for x in expected]:
        raise UnsupportedError("the shapes of its results depend on the values of its inputs")
    for ours, theirs in zip(actual, expected, strict=True):
        if not (exact or theirs.is_floating_point()):  # rounding may change a close choice
            continue
        ours, theirs = ours.double(), theirs.detach().double()
        size = float(theirs.nan_to_num(0, 0, 0).abs().max()) if theirs.numel() else 0
        if not torch.allclose(ours, theirs, 0, tolerance * max(1, size), equal_nan=True):
            largest = float((ours - theirs).abs().max())
            raise UnsupportedError(f"{where}its trace gives results that differ by {largest:.2g}")
