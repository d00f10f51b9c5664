"""Notices, on every call, that a model is no longer what it was."""

import re
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastdt._engine import Fingerprint, prefetch, same_values
from fastdt.interop.accelerate.adapter import array
from fastdt.interop.accelerate.windows import Array

# The codebases' tables of which a call reads a few rows. Together they can outweigh all the layers.
_ROW_PER_TIMESTEP = re.compile(
    r"(embed_timestep|embed_ordering|timestep_emb)\.weight|global_pos_emb"
    r"|_position_encoding\._(embed|global_position_embedding)\.weight"
)
_ROW_PER_TOKEN = re.compile(r"(transformer|encoder)\.(wpe\.weight|h\.\d+\.attn\.bias)")

_MEMBERS = "_modules", "_parameters", "_buffers"
_BOOKKEEPING = frozenset(vars(nn.Module()))


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    """The hooks that calling `module.forward` runs."""
    inner = list(module.modules())[1:]
    return [
        torch.nn.modules.module._global_forward_hooks,
        torch.nn.modules.module._global_forward_pre_hooks,
        *(table for part in inner for table in (part._forward_hooks, part._forward_pre_hooks)),
    ]


class Watch:
    """Covers every layer's class, attributes, hooks, children and tensors, and `settings`.

    Fused optimisers and writes through `.data` or NumPy leave a tensor's version counter alone, so
    values are compared by their checksums.
    """

    def __init__(
        self, module: nn.Module, settings: Iterable[object], read: Sequence[Tensor] | None = None
    ) -> None:
        """If the tensors, or parts of them, that calls `read` are known, no other values count."""
        found: dict[int, tuple[str, Any]] = {}
        _collect("", module, found)
        self._n_own_containers = sum(_is_container(x) for _, x in found.values())
        for owner in settings:
            _collect(type(owner).__name__, owner, found, is_settings=True)
        named = list(found.values())
        # These copies also keep the items alive, so that no other object can take their address.
        self._copies = [(name, x, _items(x)) for name, x in named if _is_container(x)]
        self._hooks = [(table, table.copy()) for table in hook_tables(module)]
        tensors = {name: x for name, x in named if isinstance(x, Tensor)}
        others = [x for _, x in named if not isinstance(x, Tensor)]
        classes = {type(x) for x in others if hasattr(x, "__dict__")}
        objects = (*others, *(table for table, _ in self._hooks), *classes)

        dlpack_api = Tensor.__dlpack_c_exchange_api__
        self._structure = objects, tuple(tensors.values()), dlpack_api, bytearray()
        same_values(*self._structure)

        whole = [_memory_of(x) for x in others if isinstance(x, np.ndarray) and x.size]
        per_timestep: list[Array] = []
        per_token: list[Array] = []
        watched = tensors.items() if read is None else [("", x) for x in read]
        # Memory on a GPU is compared there, with a copy.
        self._on_gpu = [x for _, x in watched if x.is_cuda and read is not None]
        self._copy_on_gpu = _joined_values(self._on_gpu) if self._on_gpu else None
        for name, tensor in watched:
            if not (tensor.is_cpu and tensor.layout == torch.strided and tensor.numel()):
                continue
            memory, has_rows = _bytes_of(tensor), tensor.ndim > 1 and tensor.is_contiguous()
            if has_rows and _ROW_PER_TIMESTEP.fullmatch(name):
                per_timestep.append(memory.reshape(-1, tensor.shape[-1] * tensor.itemsize))
            elif has_rows and _ROW_PER_TOKEN.fullmatch(name):
                per_token.append(memory.reshape(-1, tensor.shape[-1] * tensor.itemsize))
            else:
                whole.append(memory[None])
        self._whole, self._per_timestep, self._per_token = map(
            Fingerprint.of, (whole, per_timestep, per_token)
        )

        # After a pause all these objects have left the caches. Fetched at once, the misses overlap.
        lines = [x._cdata + offset for x in tensors.values() for offset in (0, 64, 128, 175)]
        addresses = [*map(id, objects), *map(id, tensors.values()), *lines]
        self._about_to_read = np.array(addresses, np.uintp).tobytes()

    def is_unchanged(self) -> bool:
        """Reads everything but the tables' values."""
        prefetch(self._about_to_read)
        # The structure comes first: memory that a tensor has left may have been freed.
        same = same_values(*self._structure) and self._whole.all_match()
        return same and (
            self._copy_on_gpu is None or self._copy_on_gpu.equal(_joined_values(self._on_gpu))
        )

    def tables_are_unchanged(self, timesteps: tuple[int, int], n_tokens: int) -> bool:
        """Reads the rows of this range of timesteps, and of the first `n_tokens` tokens."""
        return self._per_timestep.rows_match(*timesteps) and self._per_token.rows_match(0, n_tokens)

    def values_are_unchanged(self) -> bool:
        """Reads every value. No tensor may have moved."""
        return all(x.all_match() for x in (self._whole, self._per_timestep, self._per_token))

    def restore_attributes(self) -> None:
        """Gives the layers' attributes, and the containers in them, their old contents again."""
        for _, container, old in self._copies[: self._n_own_containers]:
            if isinstance(container, list):
                container[:] = old.values()
            elif [*map(id, _items(container).values())] != [*map(id, old.values())]:
                container.clear()
                container.update(old if isinstance(container, dict) else old.values())

    def changed_attributes(self) -> Iterator[str]:
        """The layers' attributes that hold another object, or whose items do.

        The settings are left out, because d3rlpy's scalers fill a cache on their first call.
        """
        for name, container, old in self._copies[: self._n_own_containers]:
            new = _items(container)
            for key in old.keys() | new.keys():
                if key not in old or key not in new or old[key] is not new[key]:
                    yield _joined(name, key) if isinstance(container, dict) else name


def _collect(
    name: str, value: Any, found: dict[int, tuple[str, Any]], is_settings: bool = False
) -> None:
    """Adds `value` to `found` by its id, and all that it holds, if it can change in place."""
    if id(value) in found:
        return
    if isinstance(value, Tensor | np.ndarray):
        found[id(value)] = name, value
    elif _is_container(value) or isinstance(value, tuple):
        found[id(value)] = name, value
        for key, item in _items(value).items():
            _collect(_joined(name, key), item, found)
    elif isinstance(value, nn.Module):
        found[id(value)], found[id(vars(value))] = (name, value), (name, vars(value))
        for key, item in vars(value).items():
            if key in _MEMBERS:
                _collect(name, item, found)
            elif key not in _BOOKKEEPING:
                _collect(_joined(name, key), item, found)
    elif hasattr(value, "__dict__") and (is_settings or _is_config(value)):
        found[id(value)] = name, value
        _collect(name, vars(value), found)


def _is_config(value: object) -> bool:
    """Other objects, such as an environment or a logger, change at every step and do no harm."""
    kind = type(value)
    return (
        isinstance(value, Namespace | SimpleNamespace)
        or is_dataclass(kind)
        or kind.__name__.endswith("Config")
    )


def _is_container(value: object) -> bool:
    return isinstance(value, dict | list | set)


def _items(container: Any) -> dict[Any, Any]:
    return dict(container if isinstance(container, dict) else enumerate(container))


def _joined(name: str, key: object) -> str:
    return f"{name}.{key}" if name else str(key)


def _joined_values(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([x.detach().flatten() for x in tensors])


def _bytes_of(tensor: Tensor) -> Array:
    """A view of the memory from a tensor's first value to its last."""
    span = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    flat = tensor.detach().as_subclass(Tensor).as_strided((span,), (1,))
    return array(flat.view(torch.uint8))


def _memory_of(values: Array) -> Array:
    """The same of an array, as one row."""
    low, high = np.lib.array_utils.byte_bounds(values)
    backwards = tuple(axis + 1 for axis, step in enumerate(values.strides) if step < 0)
    from_lowest = np.flip(values[None], backwards)  # a scalar would be copied
    shape = 1, (high - low) // values.itemsize
    return np.lib.stride_tricks.as_strided(from_lowest, shape, (0, values.itemsize))
