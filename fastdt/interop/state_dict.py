"""Another codebase's tensors, and which of them an importer has explained."""

import copy
import re
from collections.abc import Collection, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fastdt._util.extras import require
from fastdt.checkpoint import Weights
from fastdt.spec import ModelSpec

require("torch", extra="torch")

import torch  # noqa: E402

# From DataParallel, DistributedDataParallel and torch.compile, which also wraps parts of a model.
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")

# Public forks that have these weights keep their parents' names, and compute something else.
_SIGNS_OF_OTHER_CODE = {
    "transformer.wpe.weight": "adds this table, or its timesteps, after the embeddings' norm",
    "predict_rtg2.weight": "puts the state before the return, as Elastic-DT does",
    "predict_action.log_std": "puts the state before the return, as Reinformer does",
}

Names = Mapping[str, str | tuple[str, ...]]


class StateDict:
    """Tensors by name. An importer takes or ignores each one, so that none is lost unnoticed."""

    def __init__(
        self,
        tensors: Mapping[str, torch.Tensor],
        beside: Mapping[Any, Any] | None = None,
        rename: Mapping[str, str | None] | None = None,
    ) -> None:
        """`beside` is the rest of a training checkpoint. `rename` maps a regular expression to its
        replacement, or to None to leave out the tensors that match."""
        self.beside = beside or {}
        self._prefix = ""
        self._tensors: dict[str, torch.Tensor] = {}
        for stored, tensor in tensors.items():
            name = _renamed(_WRAPPERS.sub("", stored), rename or {})
            if name in self._tensors:
                raise ValueError(f"{stored} and another weight would both be named {name}")
            if name is not None:
                self._tensors[name] = tensor
            else:
                _check_can_leave_out(stored)
        self._unexplained = set(self._tensors)

    def nestings(self) -> list[Self]:
        """This state dict and a view of each submodule in it, outermost first."""
        prefixes = {name[: dot.end()] for name in self._tensors for dot in re.finditer(r"\.", name)}
        views = [copy.copy(self) for _ in prefixes]
        for view, prefix in zip(views, sorted(prefixes, key=lambda p: (len(p), p)), strict=True):
            view._prefix = prefix
        return [self, *views]

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._tensors

    def names(self) -> list[str]:
        inside = (name for name in self._tensors if name.startswith(self._prefix))
        return [name.removeprefix(self._prefix) for name in inside]

    def shape(self, name: str) -> tuple[int, ...] | None:
        return tuple(self._tensors[self._prefix + name].shape) if name in self else None

    def take(self, name: str, n_dims: int) -> NDArray[np.float32]:
        """A float32 copy."""
        name = self._prefix + name
        if name not in self._tensors:
            raise ValueError(f"the weight {name} is missing")
        tensor = self._tensors[name]
        if tensor.ndim != n_dims or not tensor.is_floating_point() or not tensor.numel():
            raise ValueError(f"the weight {name} is {tensor.dtype} of shape {tuple(tensor.shape)}")
        # A few stored values can be expanded to any shape.
        if tensor.layout != torch.strided or tensor.is_meta or _is_expanded(tensor):
            raise ValueError(f"the weight {name} does not hold a value for each of its entries")
        self._unexplained.discard(name)
        return tensor.detach().to("cpu", torch.float32).numpy().copy()

    def table(self, name: str) -> NDArray[np.float32]:
        """Embeddings that are stored as [1, rows, D]."""
        table = self.take(name, 3)
        if len(table) != 1:
            raise ValueError(f"the weight {self._prefix}{name} has shape {table.shape}")
        return table[0]

    def layers(
        self, names: Names, *, transposed: bool = False, without: Collection[str] = ()
    ) -> Weights:
        """The weight and bias of each layer in `names`, which maps fastdt's names to theirs.

        `{}` stands for every block's number, and a tuple for layers to be stacked, such as q, k
        and v. `transposed` is for GPT-2's Conv1D, which stores [inputs, outputs]. The layers
        that `without` lists play no part, whether they are stored or not.
        """
        weights: Weights = {}
        parts = {ours: (name,) if isinstance(name, str) else name for ours, name in names.items()}
        for ours in parts.keys() & without:
            for name in parts.pop(ours):
                self._unexplained -= {f"{self._prefix}{name}.{x}" for x in ("weight", "bias")}
        repeated = [f"{theirs[0]}.weight" for ours, theirs in parts.items() if "{}" in ours]
        n_blocks = 1
        while any(name.format(n_blocks) in self for name in repeated):
            n_blocks += 1
        for ours, theirs in parts.items():
            n_dims = 1 if ours.endswith("norm") else 4 if ".convs." in ours else 2
            for i in range(n_blocks if "{}" in ours else 1):
                weight = self._stacked([f"{name.format(i)}.weight" for name in theirs], n_dims)
                bias = self._stacked([f"{name.format(i)}.bias" for name in theirs], 1)
                weights[f"{ours.format(i)}.weight"] = weight.T.copy() if transposed else weight
                weights[f"{ours.format(i)}.bias"] = bias
        return weights

    def discrete_actions(self, table: str, head: str) -> Weights:
        """A table of action embeddings, as a map of one-hot actions, and a head without bias."""
        weights = {
            "embed_action.weight": self.take(f"{table}.weight", 2).T.copy(),
            "head.weight": self.take(f"{head}.weight", 2),
        }
        return weights | {
            name.replace("weight", "bias"): np.zeros(len(weight), np.float32)
            for name, weight in weights.items()
        }

    def finish(self, ignored: str = "") -> None:
        """Refuses every tensor that was not taken, unless the pattern `ignored` covers it."""
        excused = re.compile(f"{re.escape(self._prefix)}(?:{ignored})")
        if extra := sorted(name for name in self._unexplained if not excused.fullmatch(name)):
            raise ValueError(
                f"these weights could change the actions and are unknown: {', '.join(extra[:8])}. "
                "If the model uses them, compile its code with fastdt.trace. Otherwise the fact "
                "rename maps a fork's names, and leaves out weights that play no part"
            )

    def _stacked(self, names: list[str], n_dims: int) -> NDArray[np.float32]:
        parts = [self.take(name, n_dims) for name in names]
        if len({part.shape for part in parts}) > 1:
            raise ValueError(f"the weights {', '.join(names)} differ in shape")
        return np.concatenate(parts)


def spec_for(weights: Weights, **options: Any) -> ModelSpec:
    """The spec that has these weights' sizes. `options` are what shapes cannot tell."""
    width, state_size = weights["embed_state.project.weight"].shape
    sizes: dict[str, Any] = {
        "state_shape": (state_size,),
        "n_actions": len(weights["head.bias"]) // (2 if options.get("head") == "gaussian" else 1),
        "width": width,
        "n_layers": sum(name.endswith(".qkv.bias") for name in weights),
        "mlp_width": len(weights["blocks.0.mlp_in.bias"]),
        "n_timesteps": len(weights.get("timesteps", ())),
        "return_token": "embed_return.bias" in weights,
        "action_token": "embed_action.bias" in weights,
        "embed_norm": "embed_norm.bias" in weights,
    }
    return ModelSpec(**sizes | options)


def _check_can_leave_out(name: str) -> None:
    for sign, change in _SIGNS_OF_OTHER_CODE.items():
        if f".{name}".endswith(f".{sign}"):
            raise ValueError(
                f"rename cannot leave out {name}: a fork that has it usually {change}, which "
                "needs fastdt.trace. If yours does not, delete the weight from the state dict"
            )


def _is_expanded(tensor: torch.Tensor) -> bool:
    return tensor.numel() * tensor.element_size() > tensor.untyped_storage().nbytes()


def _renamed(name: str, rules: Mapping[str, str | None]) -> str | None:
    if not isinstance(rules, Mapping):
        raise ValueError("rename must map regular expressions to their replacements")
    for pattern, replacement in rules.items():
        try:
            if replacement is not None:
                name = re.sub(pattern, replacement, name)
            elif re.search(pattern, name):
                return None
        except (re.error, TypeError, IndexError) as error:
            raise ValueError(f"rename cannot use {pattern!r}: {replacement!r} ({error})") from None
    return name
