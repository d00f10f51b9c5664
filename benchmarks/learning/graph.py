"""Shortest paths from random walks. One model predicts the steps left, and another takes them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from benchmarks.learning.common import collect, trained
from fastdt import Policy, TrajectoryBuffer
from fastdt.checkpoint import Checkpoint
from fastdt.data.arrays import Array
from fastdt.envs.tasks.graph import Graph
from fastdt.models import DecisionTransformer

ENV = "fastdt/Graph-v0"
N_GRAPHS, N_WALKS, CONTROL_TRIES = 8, 1000, 50
TILT = 10
MIN_PROBABILITY = 0.002  # a node has about 500 visits, so anything rarer was not in the data
RECIPE: dict[str, Any] = {
    "width": 32,
    "n_layers": 2,
    "context": 1,
    "n_timesteps": 0,
    "steps": 1500,
    "batch_size": 256,
    "learning_rate": 1e-2,
    "dropout": 0,
}


class RandomWalk:
    def __init__(self, graph: Graph, seed: int) -> None:
        self._edges, self._rng = graph.edges, np.random.default_rng(seed)

    def act(self, obs: Array, *_: Any, **__: Any) -> Array:
        leaving = self._edges[obs.argmax(-1)]
        return (leaving + self._rng.random(leaving.shape)).argmax(-1)


def run(seed: int) -> dict[str, float]:
    solved: dict[str, list[bool]] = {"score": [], "control": []}
    for graph_seed in np.random.SeedSequence(seed).generate_state(N_GRAPHS).tolist():
        graph = Graph(graph_seed=graph_seed)
        walker = RandomWalk(graph, seed)
        walks = collect(walker, ENV, N_WALKS, seed, graph_seed=graph_seed)
        solved["score"] += takes_shortest_paths(graph, tilted_policy(graph, walks, seed))
        for _ in range(CONTROL_TRIES):
            solved["control"] += takes_shortest_paths(graph, walker.act)
    return {name: float(np.mean(x)) for name, x in solved.items()} | {
        "starts": len(solved["score"])
    }


def tilted_policy(graph: Graph, walks: TrajectoryBuffer, seed: int) -> Callable[[Array], int]:
    """At every node it asks for the number of steps k with the highest P(k) (T + 1 - k)^10."""
    policy = Policy(trained(walks, env=ENV, return_scale=3, seed=seed, **RECIPE))
    lengths = trained(_labelled_by_steps_left(walks), behavior_cloning=True, seed=seed, **RECIPE)

    def act(obs: Array) -> int:
        chances = _probabilities(lengths, obs)[1:]
        steps_left = np.arange(1, len(chances) + 1)
        likely = chances > MIN_PROBABILITY
        weights = chances * likely * (graph.max_steps + 1.0 - steps_left) ** TILT
        policy.reset(-steps_left[weights.argmax()])
        return policy.act(obs)

    return act


def takes_shortest_paths(graph: Graph, act: Callable[[Array], Any]) -> list[bool]:
    """Whether `act` takes a shortest path, for each node from which the goal can be reached."""
    results = []
    for start in np.flatnonzero(np.isfinite(graph.distances))[1:]:
        obs, _ = graph.reset(options={"start": int(start)})
        for _ in range(int(graph.distances[start])):
            obs, _, arrived, *_ = graph.step(act(obs))
        results.append(arrived)
    return results


def _labelled_by_steps_left(walks: TrajectoryBuffer) -> TrajectoryBuffer:
    """The same states, with the steps left in place of the action, or 0 if the walk failed."""
    labelled = TrajectoryBuffer(walks.n_steps)
    for episode in map(walks.episode, range(walks.n_episodes)):
        steps_left = np.arange(len(episode.rewards), 0, -1) * episode.terminated
        labelled.add_episode(*episode._replace(actions=steps_left))
    return labelled


@torch.inference_mode()
def _probabilities(checkpoint: Checkpoint, obs: Array) -> Array:
    state = (obs - checkpoint.acting.state_mean) / checkpoint.acting.state_std
    nothing = torch.zeros(1, 1, checkpoint.model.n_actions)
    model = DecisionTransformer.from_checkpoint(checkpoint)
    logits = model(
        nothing[..., 0], torch.tensor(state).float().view(1, 1, -1), nothing, nothing[..., 0].long()
    )
    return logits[0, 0].softmax(-1).numpy()
