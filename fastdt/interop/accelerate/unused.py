"""Arguments that grow with the episode and are never read, as `rewards` is in most codebases.

Each length would be a form of its own, so no form would come twice.
"""

from collections.abc import Callable
from enum import Enum
from typing import Any, NoReturn

from torch import Tensor

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class ReadError(BaseException):
    """An argument that seemed unused was read. The model's `except Exception` cannot catch it."""


class _Marker(Enum):
    UNUSED = 0


class _Unreadable(Tensor):
    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise ReadError


_UNREADABLE = Tensor().as_subclass(_Unreadable)


class UnusedArguments:
    """A guess for one method, which a trace with `with_unreadable` then proves or refutes."""

    def __init__(self) -> None:
        self.keys = frozenset[int | str]()  # positions and keywords
        self._shapes = dict[int | str, Any]()
        self._changed = frozenset[int | str]()
        self._tried = set[frozenset[int | str]]()

    def observe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Guesses those whose shapes change twice in a row while the others' stay."""
        given: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
        shapes = {key: x.shape for key, x in given if type(x) is Tensor}
        changed = frozenset(key for key, x in shapes.items() if self._shapes.get(key, x) != x)
        if changed == self._changed and changed not in self._tried and changed < shapes.keys():
            self._tried.add(changed)
            self.keys |= changed
        self._shapes, self._changed = shapes, changed

    def marked(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """With one constant in place of each."""
        if not self.keys:
            return args, kwargs
        return _mapped(
            lambda key, x: _Marker.UNUSED if key in self.keys and type(x) is Tensor else x,
            args,
            kwargs,
        )


def with_unreadable(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """Turns each marked argument into a tensor that raises at any use, even of its shape."""
    return _mapped(lambda _, x: _UNREADABLE if x is _Marker.UNUSED else x, args, kwargs)


def _mapped(
    function: Callable[[int | str, Any], Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Arguments:
    return (
        tuple(function(i, x) for i, x in enumerate(args)),
        {key: function(key, x) for key, x in kwargs.items()},
    )
