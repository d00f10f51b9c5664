"""Engines that give a Trajectory Transformer's logits token by token, for many beams at once.

A token's position counts from the start of its prefix, and decides its dimension. Logits are
those of `TrajectoryTransformer` for the token that would come next: [beams, bins], float32. They
need only stay valid until the next call.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray


class Prefix(NamedTuple):
    """An environment's tokens so far, as a change to those that the engine holds."""

    env: int
    # How many of the held tokens stay. That is 0, or with sliding attention it may be the prefix's
    # length before or after the last call for this environment.
    n_kept: int
    tokens: NDArray[np.int64]  # those that follow. No logits depend on the value tokens here.


class Limits(NamedTuple):
    """What one environment can ask of an engine, which allocates once."""

    n_beams: int
    beam_tokens: int  # of one beam, beyond its prefix
    prefix_tokens: int  # in one call


class TokenEngine(Protocol):
    @property
    def kernels(self) -> str:
        """What does the arithmetic, in a word or two."""

    @property
    def group_size(self) -> int:
        """The most environments that plan at once."""

    def extend_prefixes(self, prefixes: Sequence[Prefix]) -> NDArray[np.float32]:
        """Drops all beams, and makes one of each prefix. Their environments are distinct.

        Either all end with a whole state, or all are empty and the logits mean nothing.
        """

    def extend_beams(
        self, parents: NDArray[np.int64], tokens: NDArray[np.int64]
    ) -> NDArray[np.float32]:
        """Beam i becomes the beam `parents[i]` followed by `tokens[i]`. Parents never decrease.

        With window attention, no beam grows past the context.
        """


@runtime_checkable
class GreedyTokenEngine(TokenEngine, Protocol):
    """An engine that is faster if it picks a run of greedy tokens itself, in one call."""

    def extend_greedily(
        self, parents: NDArray[np.int64], tokens: NDArray[np.int64], count: int
    ) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """`extend_beams`, and `count` more by each beam's likeliest token, all within a state.

        Gives those tokens, [count, beams], and the last logits.
        """
