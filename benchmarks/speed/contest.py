"""Times fastdt's policies beside all set-ups of their peers, and judges the results."""

from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import dataclass
from itertools import islice

import numpy as np

from benchmarks.harness import ACTING, HEAT, Contender, Inputs, latencies
from benchmarks.peers.gtrxl import RingLoop
from benchmarks.peers.runtimes import Graphs
from benchmarks.peers.trimmed import WindowLoop
from benchmarks.speed.common import Results, fastest_setups
from benchmarks.speed.limits import NEAR_LIMIT
from fastdt.latency import Latency, Stopwatch

Watches = dict[Contender, Stopwatch]

_MAX_ERROR = {"float32": 1e-4, "int16": 1e-3, "int8": 5e-2}
_MAX_NARROW_PEER_ERROR = 0.25  # Outputs are of order 1, so this only catches a broken conversion.
_CLOSE = 1.3  # A set-up that is within this factor of the fastest in the heat might yet win.


def checked_peers(loop: WindowLoop | RingLoop, graphs: Graphs, inputs: Inputs) -> Watches:
    """Puts each graph in a copy of a loop that is full and known to be right, and compares them.

    The copies share the loop's arrays, so that only one history has to be played.
    """
    assert loop.graph is not None
    for arguments in islice(inputs, 3):
        loop.act(*arguments)
        expected = loop.graph(loop.inputs)[0].copy()
        for peer, graph in graphs.items():
            atol = _MAX_ERROR["float32"] if peer.precision == "float32" else _MAX_NARROW_PEER_ERROR
            np.testing.assert_allclose(graph(loop.inputs)[0], expected, 0, atol, err_msg=str(peer))
    watches = {}
    for peer, graph in graphs.items():
        own = copy(loop)
        own.graph, watches[peer] = graph, Stopwatch(own.act)
        watches[peer].act(*next(inputs))
    return watches


def fastest_peer(peers: Results, narrow: bool) -> tuple[Contender, Latency]:
    """Among those in int8 or bfloat16, or else among those in float32."""
    rivals = (each for each in peers.items() if (each[0].precision != "float32") == narrow)
    return min(rivals, key=lambda each: each[1].p50)


def race(ours: Watches, peers: Watches, inputs: Inputs, pause: float) -> tuple[Results, Results]:
    """fastdt's latencies, and those of each peer's fastest set-up.

    All set-ups run a short heat. Those that could be the fastest in float32, or in a narrower
    precision, then take turns with fastdt, and the others keep their times from the heat.
    """
    heat = latencies(peers, inputs, pause, HEAT)
    finalists = {
        peer: watch
        for peer, watch in peers.items()
        if heat[peer].p50 <= _CLOSE * fastest_peer(heat, peer.precision != "float32")[1].p50
    }
    results = heat | latencies(ours | finalists, inputs, pause, ACTING)
    return {name: results.pop(name) for name in ours}, fastest_setups(results)


@dataclass(frozen=True)
class Outcome:
    """Of one of fastdt's policies in one case."""

    name: str
    precision: str
    latency: Latency
    peers: Results
    target: float | None
    limit: tuple[str, float]  # what bounds the step, and its microseconds
    error: float  # the largest in an action, against plain PyTorch
    tail_below_peer: bool = False

    @property
    def peer(self) -> tuple[Contender, Latency]:
        return fastest_peer(self.peers, narrow=self.precision == "int8")

    @property
    def speedup(self) -> float:
        return self.peer[1].p50 / self.latency.p50

    def misses(self) -> Iterator[str]:
        near_limit = self.latency.p50 <= NEAR_LIMIT * self.limit[1]
        if self.target and self.speedup < self.target and not near_limit:
            yield "speed"
        if self.tail_below_peer and self.latency.p99 >= self.peer[1].p50:
            yield "p99"
        if not self.error <= _MAX_ERROR[self.precision]:
            yield "error"

    def row(self) -> dict[str, str]:
        (peer, theirs), ours, (bound, limit) = self.peer, self.latency, self.limit
        speedup, in_float32 = f"{self.speedup:.2f}x", fastest_peer(self.peers, narrow=False)[1]
        if in_float32.p50 < theirs.p50:
            speedup += f" ({in_float32.p50 / ours.p50:.2f}x a faster peer in float32)"
        return {
            "Case": self.name,
            "Precision": self.precision,
            "p50": f"{ours.p50:,.0f}",
            "p99": f"{ours.p99:,.0f}",
            "max": f"{ours.max:,.0f}",
            "First call": f"{ours.first_call:,.0f}",
            "Peer": f"{theirs.p50:,.0f} ({_label(peer)})",
            "Speed-up": speedup,
            "Target": f"{self.target}x" if self.target else "",
            "Limit": f"{limit:,.0f} ({bound})",
            "Error": f"{self.error:.1e}",
            "Missed": ", ".join(self.misses()),
        }


def peers_row(name: str, peers: Mapping[Contender, Latency]) -> dict[str, str]:
    return {"Case": name} | {_label(peer): f"{peers[peer].p50:,.0f}" for peer in sorted(peers)}


def _label(peer: Contender) -> str:
    return f"{peer.runtime} {peer.precision}".removesuffix(" float32")
