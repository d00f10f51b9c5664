"""Beam search over a `TokenEngine`. It is the same for every device."""

import time
from collections.abc import Iterator, Sequence
from itertools import pairwise, takewhile
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastdt.bins import EMPTY_LOGIT, Bins, Floats, Tokens
from fastdt.checkpoint import Checkpoint
from fastdt.engines.tokens import GreedyTokenEngine, Prefix, TokenEngine
from fastdt.spec import SearchSpec, TrajectorySpec
from fastdt.spec.spaces import DESIRED, with_columns

_BELOW_ONE = 1 - 1e-6  # so that rounding never adds a sample

Indices = NDArray[np.int64]
Doubles = NDArray[np.float64]


class Path(NamedTuple):
    """The best plan of one environment, from its current step on."""

    tokens: Tokens  # [steps, tokens a step]
    expected: Doubles  # [steps, 2]: each step's reward and value
    score: float


class _Level(NamedTuple):
    """The beams after one more token. They are in the order of their environments."""

    parents: Indices  # in the level before
    tokens: Tokens
    expected: Doubles | None  # the mean of the distribution that a reward or value came from


def goal_dimensions(checkpoint: Checkpoint) -> range:
    """The part of the state that is given for a whole episode, and so never predicted."""
    for key, columns in with_columns(checkpoint.acting.observation_keys):
        if key.name == DESIRED:
            return range(columns.start, columns.stop)
    return range(0)


class BeamSearch:
    def __init__(self, checkpoint: Checkpoint, spec: SearchSpec, engine: TokenEngine) -> None:
        self._model, self._spec, self._engine = checkpoint.spec(TrajectorySpec), spec, engine
        self._values = Bins.of(checkpoint.weights).values.astype(float)
        self._goal = goal_dimensions(checkpoint)
        # Under a time budget, the clock is read at every token.
        greedy = spec.objective == "reward" and spec.time_budget is None
        self._greedy = engine if greedy and isinstance(engine, GreedyTokenEngine) else None

    def plan(
        self,
        prefixes: Sequence[Prefix],
        generators: Sequence[np.random.Generator],
        deadline: float | None = None,
    ) -> list[Path]:
        """A plan for each prefix, which ends with a whole state.

        At the `deadline`, on `time.perf_counter`, it gives the best of the last depth that it
        finished. It always finishes the first.
        """
        model, spec = self._model, self._spec
        n_states, per_step = model.state_size, model.tokens_per_step
        states = np.array([prefix.tokens[-n_states:] for prefix in prefixes])
        logits = self._engine.extend_prefixes(prefixes)
        beams, levels = _Beams(len(prefixes)), list[_Level]()
        depth, winners, scores = 0, beams.envs, beams.scores
        began = time.perf_counter()

        while True:
            step, dimension = divmod(n_states + len(levels), per_step)
            if not np.isfinite(logits).all():
                raise ValueError("the model's output overflowed on this input")
            if dimension in self._goal:
                level = _Level(np.arange(len(logits)), states[beams.envs, dimension], None)
            elif spec.objective == "reward":
                level = self._by_reward(beams, logits, step, dimension, generators)
            else:
                level = self._by_likelihood(beams, logits, dimension)
            levels.append(level)
            if dimension == per_step - 1:
                depth, winners = step + 1, beams.best(beams.scores, 1)
                scores = beams.scores[winners]
                if depth == spec.horizon:
                    return self._paths(states, levels, depth, winners, scores)

            cropped = dimension == 0 and self._overflows(prefixes, step)
            if self._greedy and not cropped and (count := self._n_predicted_after(dimension)):
                chosen, logits = self._greedy.extend_greedily(level.parents, level.tokens, count)
                levels += [_Level(level.parents, tokens, None) for tokens in chosen]
                continue
            for parents, tokens in self._replay(prefixes, levels, step) if cropped else [level[:2]]:
                if deadline is not None:  # the next pass will take about as long as the last
                    began, last = time.perf_counter(), began
                    if depth and began + (began - last) > deadline:
                        return self._paths(states, levels, depth, winners, scores)
                logits = self._engine.extend_beams(parents, tokens)

    def _by_reward(
        self,
        beams: "_Beams",
        logits: Floats,
        step: int,
        dimension: int,
        generators: Sequence[np.random.Generator],
    ) -> _Level:
        """Draws actions, and ranks beams by rewards plus value. Other tokens are the likeliest."""
        spec, n_states = self._spec, self._model.state_size
        reward = self._model.tokens_per_step - 2
        parents = np.arange(len(logits))
        if dimension < n_states:
            return _Level(parents, logits.argmax(1), None)
        if dimension < reward:
            if dimension == n_states:
                beams.share_out(spec.n_candidates)
            return _Level(*beams.draw(_likeliest(logits, spec.discard), generators), None)
        expected = _probabilities(logits) @ self._values[dimension]
        if dimension == reward:
            beams.earned = beams.earned + spec.discount**step * expected
        else:
            beams.scores = beams.earned + spec.discount ** (step + 1) * expected
            parents = beams.best(beams.scores, spec.beam_width)
            beams.select(parents)
        return _Level(parents, logits.argmax(1)[parents], expected[parents])

    def _by_likelihood(self, beams: "_Beams", logits: Floats, dimension: int) -> _Level:
        """Keeps the likeliest continuations. A value tells of what comes later, and is left out."""
        reward = self._model.tokens_per_step - 2
        probabilities = _probabilities(logits)
        if dimension > reward:
            parents, tokens = np.arange(len(logits)), logits.argmax(1)
        else:
            log_sums = logits.max(1) - np.log(probabilities.max(1))  # each row's logsumexp
            totals = logits + (beams.scores - log_sums)[:, None]
            best = beams.best(totals, self._spec.beam_width)
            parents, tokens = np.divmod(best[logits.flat[best] > EMPTY_LOGIT / 2], logits.shape[1])
            beams.select(parents)
            beams.scores = totals[parents, tokens]
        if dimension < reward:
            return _Level(parents, tokens, None)
        return _Level(parents, tokens, (probabilities @ self._values[dimension])[parents])

    def _n_predicted_after(self, dimension: int) -> int:
        """How many values of the state follow, up to its end or its goal."""
        later = range(dimension + 1, self._model.state_size)
        return len(list(takewhile(lambda each: each not in self._goal, later)))

    def _overflows(self, prefixes: Sequence[Prefix], step: int) -> bool:
        """Whether the window has no room for the plan's step `step`."""
        model = self._model
        longest = max(len(prefix.tokens) for prefix in prefixes) // model.tokens_per_step + 1
        return model.attention == "window" and longest + step > model.context

    def _replay(
        self, prefixes: Sequence[Prefix], levels: Sequence[_Level], step: int
    ) -> Iterator[tuple[Indices, Tokens]]:
        """Crops the window so that it ends at `step`, and gives the passes that rebuild the beams.

        Every key and value has changed, but an ancestor of many beams is computed only once.
        """
        n_states, per_step = self._model.state_size, self._model.tokens_per_step
        # Counted from the end of the prefixes: negative within them.
        first = (step + 1 - self._model.context) * per_step - n_states
        self._engine.extend_prefixes(
            [
                Prefix(env, 0, tokens[first:] if first < 0 else tokens[:0])
                for env, _, tokens in prefixes
            ]
        )
        alive, passes = np.arange(len(levels[-1].tokens)), []
        for level in reversed(levels):
            tokens = level.tokens[alive]
            alive, parents = np.unique(level.parents[alive], return_inverse=True)
            passes.append((parents, tokens))
        parents = np.arange(len(prefixes))
        for index, (inner, tokens) in enumerate(reversed(passes)):
            parents = parents[inner] if index <= max(first, 0) else inner
            if index >= first:
                yield parents, tokens

    def _paths(
        self, states: Tokens, levels: Sequence[_Level], depth: int, rows: Indices, scores: Doubles
    ) -> list[Path]:
        n_envs, n_states = states.shape
        tokens, expected = [], []
        for level in reversed(levels[: depth * self._model.tokens_per_step - n_states]):
            tokens.append(level.tokens[rows])
            if level.expected is not None:
                expected.append(level.expected[rows])
            rows = level.parents[rows]
        steps = np.column_stack([states, *tokens[::-1]]).reshape(n_envs, depth, -1)
        means = np.column_stack(expected[::-1]).reshape(n_envs, depth, 2)
        return list(map(Path, steps, means, scores.tolist()))


class _Beams:
    """What the search knows of each beam."""

    def __init__(self, n_envs: int) -> None:
        self._n_envs = n_envs
        self.envs = np.arange(n_envs)  # never decreasing
        self.scores, self.earned = np.zeros(n_envs), np.zeros(n_envs)
        self._draws = np.ones(n_envs, np.int64)  # how many of this step's samples it stands for

    def select(self, parents: Indices) -> None:
        self.envs = self.envs[parents]
        self.scores, self.earned = self.scores[parents], self.earned[parents]

    def best(self, scores: Doubles, count: int) -> Indices:
        """The flat indices, in order, of each environment's highest of scores [beams, ...]."""
        flat, chosen = scores.ravel(), []
        bounds = self._bounds() * (flat.size // len(scores))
        for start, end in pairwise(bounds):
            n_left = max(end - start - count, 0)
            chosen.append(start + np.sort(flat[start:end].argpartition(n_left)[n_left:]))
        return np.concatenate(chosen)

    def share_out(self, n_samples: int) -> None:
        """Gives each environment's beams equal parts of its samples, as nearly as can be."""
        bounds = self._bounds()
        ranks = np.arange(len(self.envs)) - bounds[self.envs]
        self._draws = (n_samples + ranks) // np.diff(bounds)[self.envs]

    def draw(
        self, weights: Floats, generators: Sequence[np.random.Generator]
    ) -> tuple[Indices, Tokens]:
        """Each beam draws its samples from weights [beams, bins]. Equal draws become one beam.

        A beam's samples are evenly spaced along its distribution, from a random offset. So they
        repeat as little as they can, and n of them take every bin whose probability is over 1 / n.
        """
        sizes = np.diff(self._bounds())
        offsets = np.concatenate(
            [each.random(n) for each, n in zip(generators, sizes, strict=True)]
        )
        below = weights.cumsum(1, dtype=float)
        below /= below[:, -1:]
        taken = (below * self._draws[:, None] + offsets[:, None] * _BELOW_ONE).astype(np.int64)
        taken[:, 1:] -= taken[:, :-1].copy()
        parents, tokens = np.nonzero(taken)
        self.select(parents)
        self._draws = taken[parents, tokens]
        return parents, tokens

    def _bounds(self) -> Indices:
        return self.envs.searchsorted(np.arange(self._n_envs + 1))


def _probabilities(logits: Floats) -> Floats:
    weights = np.exp(logits - logits.max(1, keepdims=True))
    weights /= weights.sum(1, keepdims=True)
    return weights


def _likeliest(logits: Floats, discard: float) -> Floats:
    """The probabilities, without the least likely bins that together hold at most `discard`."""
    probabilities = _probabilities(logits)
    if discard == 0:
        return probabilities
    rising = np.sort(probabilities, 1)
    n_dropped = (rising[:, :-1].cumsum(1) <= discard).sum(1)
    least = rising[np.arange(len(rising)), n_dropped]
    return probabilities * (probabilities >= least[:, None])
