"""Runs PyTorch code, and keeps a tensor of IDs beside each tensor that depends on its arguments.

The IDs belong to a tensor's storage and are laid out like it. So views need no rule, and a write
in place is seen through every view.
"""

import inspect
import math
import sys
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from fastdt.compiler.tracing.aten import ON_BOOLS, RULES
from fastdt.compiler.tracing.symbolic import Symbolic
from fastdt.compiler.tracing.trace import (
    DONT_CARE,
    Guard,
    Ids,
    Line,
    Trace,
    UnsupportedError,
    constant_ids,
)

# Operators that only rearrange the arguments named in `_MOVED`. Their indices must be constants.
_MOVES = {
    *("cat", "stack", "clone", "repeat", "flip", "roll", "tril", "triu", "constant_pad_nd"),
    *("index", "index_select", "gather", "index_put", "index_fill", "index_copy", "scatter"),
    *("slice_scatter", "select_scatter", "fill", "zero"),
}
_MOVED = {"self", "tensors", "value", "values", "src", "source"}
_SHAPE_ONLY = {
    *(f"{name}_like" for name in ("empty", "zeros", "ones", "full")),
    *(f"new_{name}" for name in ("empty", "empty_strided", "zeros", "ones", "full")),
}
# Methods that hand Python a tensor's values without calling an operator.
_ESCAPES = {
    "tolist",
    "numpy",
    "__array__",
    "__dlpack__",
    "data_ptr",
    "untyped_storage",
    "__repr__",
    "__reduce_ex__",
}
_COMPUTED_TYPES = {torch.float32, torch.float64, torch.int64, torch.int32, torch.bool}


def _tensors(values: Any) -> list[Tensor]:
    """Those that are plain blocks of memory."""
    leaves = tree_leaves(values)
    return [
        x for x in leaves if isinstance(x, Tensor) and x.layout is torch.strided and not x.is_nested
    ]


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


class Effects(TorchDispatchMode):
    """Notes what a call does besides computing its results, and changes nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.effect: UnsupportedError | None = None
        self.read = dict[Any, Tensor]()  # the parts of older tensors whose values it read
        self._made = dict[int, Tensor]()  # kept, so that no other storage takes their address

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise PyTorch imports its compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = _tensors((args, kwargs))
        if func.overloadpacket is torch.ops.aten.lift_fresh:  # how `torch.tensor` announces one
            self._made[_storage(given[0])] = given[0]
        is_attention = "attention" in func.name()  # which is tagged for its dropout
        if torch.Tag.nondeterministic_seeded in func.tags and not is_attention:
            self._note(f"it draws random numbers, with {func}")
        if any(_storage(x) not in self._made for x in _written(func, args, kwargs)):
            self._note(
                f"it writes to an argument or to a tensor that outlasts the call, with {func}"
            )
        result = self._run(func, args, kwargs)
        old = set(map(_storage, given))
        new = {_storage(x): x for x in _tensors(result) if _storage(x) not in old}
        self._made |= new
        if new or func._schema.is_mutable or not _tensors(result):  # so it is no mere view
            self.note_read(given)
        return result

    def note_read(self, tensors: Sequence[Tensor]) -> None:
        for x in tensors:
            if _storage(x) not in self._made:
                self.read[x.data_ptr(), x.shape, x.stride()] = x

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        return func(*args, **kwargs)

    def _note(self, effect: str) -> None:
        self.effect = self.effect or UnsupportedError(effect, Line.running())


def _written(func: Any, args: Any, kwargs: Any) -> list[Tensor]:
    if not func._schema.is_mutable:
        return []
    named = _by_name(func, args, kwargs)
    parameters = (x for x in func._schema.arguments if x.alias_info and x.alias_info.is_write)
    return _tensors([named.get(x.name) for x in parameters])


def _by_name(func: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    return dict(zip((x.name for x in func._schema.arguments), args, strict=False)) | kwargs


class Recorder(Effects):
    def __init__(self) -> None:
        super().__init__()
        self.trace = Trace()
        self._ids = dict[int, Tensor]()  # by storage
        # If `all` is true or `any` is false, every input is known.
        # This has the inputs and that outcome, by the ID of the result.
        self._boolean_reductions = dict[int, tuple[Ids, bool]]()
        self._decomposing = list[Any]()

    def argument(self, tensor: Tensor) -> Tensor:
        """A copy, whose values the trace takes as unknown."""
        copy = tensor.detach().clone(memory_format=torch.contiguous_format)
        self._assign(copy, self.trace.add_argument(tuple(copy.shape)))
        return copy

    def run(self, call: Callable[[], Any]) -> Any:
        with torch.no_grad(), _PythonReads(self), self:
            result = call()
        if self.effect:  # the user's code caught our exception
            raise self.effect
        return result

    def ids(self, tensor: Tensor) -> Ids:
        return np.array(self._symbolic(tensor).ids)

    def _note(self, effect: str) -> None:
        super()._note(effect)
        raise UnsupportedError(effect, Line.running())

    def _view(self, tensor: Tensor) -> Ids:
        ids = self._ids[_storage(tensor)]
        return ids.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).numpy()

    def _symbolic(self, tensor: Tensor) -> Symbolic:
        return Symbolic(
            self.trace, self._view(tensor) if _storage(tensor) in self._ids else None, tensor
        )

    def _assign(self, tensor: Tensor, ids: Ids) -> None:
        if (storage := _storage(tensor)) not in self._ids:
            size = tensor.untyped_storage().nbytes() // tensor.itemsize
            whole = tensor.detach().as_strided((size,), (1,), 0)
            covered = size == tensor.numel()
            start = np.empty(size, np.int64) if covered else Symbolic(self.trace, None, whole).ids
            self._ids[storage] = torch.from_numpy(start)
            self._made.setdefault(storage, tensor)
        shape = tuple(tensor.shape)
        self._view(tensor)[...] = ids.reshape(shape) if ids.size == math.prod(shape) else ids

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        try:
            return self._record(func, args, kwargs)
        except UnsupportedError as error:
            self.effect = self.effect or error
            raise

    def _record(self, func: Any, args: Any, kwargs: Any) -> Any:
        name, given = func.overloadpacket.__name__, _tensors((args, kwargs))
        if len(given) < sum(isinstance(x, Tensor) for x in tree_leaves((args, kwargs))):
            raise UnsupportedError("it uses a sparse or nested tensor", Line.running())
        if name == "_nested_tensor_from_mask_left_aligned":  # it reads only the mask
            given = given[1:]
        traced = [x for x in given if _storage(x) in self._ids]
        if not traced or name in _SHAPE_ONLY or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if written := _written(func, args, kwargs):
            options = {key: value for key, value in kwargs.items() if key != "out"}
            out_of_place = getattr(torch.ops.aten, name.removesuffix("_"))
            with self:
                new = out_of_place(*args, **options).to(written[0].dtype)
            result = func(*args, **kwargs)
            self._assign(written[0], self.ids(new))
            return result

        result = func(*args, **kwargs)
        outputs = _tensors(result)
        if outputs and all(_storage(x) in self._ids for x in outputs):  # views
            if outputs[0].dtype != given[0].dtype:
                raise UnsupportedError("it reads a tensor's bits as another type", Line.running())
        elif any((self._view(x) > DONT_CARE).any() for x in traced):
            if not outputs:
                self.read_in_python(traced, result if name == "_local_scalar_dense" else None)
            computed = self._compute(func, name, args, kwargs, outputs[0]) if outputs else []
            for index, tensor in enumerate(outputs):
                if index >= len(computed):  # such as the statistics that a norm returns too
                    computed.append(
                        self.trace.opaque(f"it uses a further result of {func}", tensor.shape)
                    )
                self._assign(tensor, computed[index])
            if name in ("all", "any", "_is_all_true") and result.numel() == 1:
                self._boolean_reductions[int(computed[0].flat[0])] = (
                    self.ids(args[0]),
                    name != "any",
                )
        return result

    def _compute(self, func: Any, name: str, args: Any, kwargs: Any, result: Tensor) -> list[Ids]:
        """The IDs of the operator's results, or of the first of them."""
        named = _by_name(func, args, kwargs)
        if name in _MOVES and not (named.get("accumulate") or named.get("reduce")):
            indices = _tensors([x for key, x in named.items() if key not in _MOVED])
            unknown = [x for x in map(self._symbolic, indices) if not x.is_constant]
            if not unknown:
                return [self._move(func, args, kwargs)]
            if name not in RULES:
                unknown[0].constant("an index")
        if result.dtype not in _COMPUTED_TYPES:
            raise UnsupportedError(f"it computes in {result.dtype}", Line.running())
        rule = RULES.get(ON_BOOLS.get(name, name) if result.dtype == torch.bool else name)
        symbolic_args, symbolic_kwargs = tree_map_only(Tensor, self._symbolic, (args, kwargs))
        if rule and _accepts(rule, args, kwargs):
            values = rule(*symbolic_args, **symbolic_kwargs)
            if values is not NotImplemented:
                if name in ("mul", "pow") and result.dtype in (torch.int64, torch.int32):
                    # The engine's float32 skips larger integers, so those become infinite.
                    values = values("divide", values("abs")("less", 2**24))
                return [x.ids for x in (values if isinstance(values, tuple) else (values,))]
        return list(map(self.ids, _tensors(self._decompose(func, args, kwargs))))

    def _move(self, func: Any, args: Any, kwargs: Any) -> Ids:
        def as_ids(value: Any) -> Any:
            if isinstance(value, Tensor):
                return torch.from_numpy(self.ids(value))
            return [*map(as_ids, value)] if isinstance(value, list) else int(constant_ids(value))

        named = {
            key: as_ids(x) if key in _MOVED else tree_map_only(Tensor, Tensor.cpu, x)
            for key, x in _by_name(func, args, kwargs).items()
        }
        return func(*[*named.values()][: len(args)], **{key: named[key] for key in kwargs}).numpy()

    def _decompose(self, func: Any, args: Any, kwargs: Any) -> Any:
        simpler = decomposition_table.get(func) or getattr(func, "impl_aten", func.decompose)
        self._decomposing.append(func)
        try:
            with self:
                result = (
                    NotImplemented
                    if self._decomposing.count(func) > 1
                    else simpler(*args, **kwargs)
                )
        finally:
            self._decomposing.pop()
        if result is NotImplemented:
            ids = np.concatenate([self.ids(x).ravel() for x in _tensors((args, kwargs))])
            raise UnsupportedError(
                f"fastdt has no op for {(self._decomposing or [func])[0]}", Line.running(), ids
            )
        return result

    def read_in_python(self, tensors: Sequence[Tensor], value: Any = None) -> None:
        """A truth value becomes a guard. Nothing else can, since Python may do anything with it."""
        self.note_read(tensors)
        ids = np.concatenate([self.ids(x).ravel() for x in tensors])
        if not (ids > DONT_CARE).any():
            return
        line = Line.running()
        inputs, outcome = self._boolean_reductions.get(int(ids[0]), (ids, value))
        if not isinstance(value, bool) or value != outcome:
            self.effect = UnsupportedError(
                "Python reads a value that depends on its inputs", line, ids
            )
            raise self.effect
        is_assertion = line.text.startswith("assert ") or _validates_a_distribution()
        self.trace.guards.append(Guard(inputs, value, line, is_assertion))


def _accepts(rule: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    """Whether the rule's signature takes these arguments. If not, the operator is decomposed."""
    try:
        inspect.signature(rule).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _validates_a_distribution() -> bool:
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__name__") != "torch.distributions.distribution":
        frame = frame.f_back
    return frame is not None


class _PythonReads(TorchFunctionMode):
    """Sees what never reaches an operator, and spells out two functions that hide their arithmetic.

    Under any such mode, PyTorch's transformer layers also leave their fused kernels.
    """

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", None) in _ESCAPES:
            with _disable_current_modes():
                self._recorder.read_in_python(args[:1])
        spelled_out: dict[Any, Any] = {
            functional.scaled_dot_product_attention: _attention,
            functional.one_hot: _one_hot,
        }
        if func is functional.multi_head_attention_forward:  # which calls the first of those
            # A copy that does not hand the call back to this mode, which stays on for its body.
            names = func.__globals__ | {"has_torch_function": lambda _: False}
            with self:
                return FunctionType(func.__code__, names, None, func.__defaults__)(*args, **kwargs)
        return spelled_out.get(func, func)(*args, **kwargs)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        scores = scores.where(torch.ones_like(scores, dtype=torch.bool).tril(), -math.inf)
    # A query that sees no key gives zeros. It is shown the first, so that its softmax is defined.
    sees_no_key = None
    if attn_mask is not None:
        hidden = ~attn_mask if attn_mask.dtype == torch.bool else attn_mask == -math.inf
        sees_no_key = hidden.all(-1, keepdim=True)
        shown = sees_no_key & (torch.arange(scores.shape[-1], device=scores.device) == 0)
        attn_mask = attn_mask.expand_as(shown).masked_fill(shown, attn_mask.dtype == torch.bool)
        scores = (
            scores.where(attn_mask, -math.inf)
            if attn_mask.dtype == torch.bool
            else scores + attn_mask
        )
    mixed = functional.dropout(scores.softmax(-1), dropout_p) @ value
    return mixed if sees_no_key is None else mixed.where(~sees_no_key, 0)


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    size = int(tensor.max()) + 1 if num_classes < 0 else num_classes
    return functional.embedding(tensor, torch.eye(size, dtype=torch.int64, device=tensor.device))
