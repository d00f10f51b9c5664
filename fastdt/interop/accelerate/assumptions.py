"""All that a model's traces took as fixed, and the check that it still is."""

from collections.abc import Iterable, Sequence

import numpy as np
from torch import Tensor, nn

from fastdt.interop.accelerate.attributes import Attribute, removed
from fastdt.interop.accelerate.state import ReachableState, Variable
from fastdt.interop.accelerate.watch import Watch

_LAYER_INTERNALS = frozenset(vars(nn.Module()))


class Assumptions:
    def __init__(self, module: nn.Module, ignored: Sequence[Attribute], frozen: bool) -> None:
        """`ignored` attributes may change, since the traces were made without them."""
        self._module, self.ignored, self._frozen = module, ignored, frozen
        self.weights: list[Tensor] = list(module.parameters())  # all that a gradient may reach
        self._read = dict[object, Tensor]()
        self._variables = dict[object, Variable]()
        self._names = set[str]()
        self._watch: Watch | None = None

    def add(self, read: Iterable[Tensor], variables: Iterable[Variable], names: set[str]) -> None:
        """For one more trace: the tensors and variables that it read, and all names in its code."""
        self._read |= {(x.data_ptr(), x.shape, x.stride()): x for x in read}
        self._variables |= {x.key: x for x in variables}
        self._names |= names
        bases = (x if x._base is None else x._base for x in self._read.values())
        self.weights = list(
            {
                id(x): x
                for x in (*self.weights, *bases)
                if x.requires_grad or isinstance(x, nn.Parameter)
            }.values()
        )
        if not self._frozen:
            mutable = dict, list, set, np.ndarray, Tensor
            settings = [x.value for x in self._variables.values() if isinstance(x.value, mutable)]
            with removed(self.ignored):
                self._watch = Watch(self._module, settings, list(self._read.values()))
                self._state = ReachableState(self._module)

    def hold(self) -> bool:
        if self._watch is None:
            return True
        if not all(read() is value for _, read, value in self._variables.values()):
            return False
        if not self.ignored:
            return self._watch.is_unchanged()
        with removed(self.ignored):
            return self._watch.is_unchanged()

    def unrelated_changes(self) -> list[Attribute]:
        """Changed attributes that no traced code names, such as a wrapper's history."""
        changed = self._state.changed_attributes()
        return [x for x in changed if x.name not in self._names and x.name not in _LAYER_INTERNALS]
