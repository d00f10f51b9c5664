"""Valid programs that no model gives: random ops on random columns, in every stage."""

import random
from typing import get_args

import numpy as np

from fastdt import Policy
from fastdt.compiler import ops
from fastdt.compiler.evaluator import Evaluator
from fastdt.compiler.ops import Columns
from fastdt.compiler.program import CacheShape, Program, Stage
from fastdt.models.untrained import untrained
from fastdt.spec import ActingSpec, Activation, ModelSpec
from tests.episodes import assert_close

WIDTH, TOKEN_WIDTH, N_ACTIONS, STATE_SIZE = 72, 12, 8, 5
N_INPUTS = N_ACTIONS + 1 + STATE_SIZE
SIZES = 4, 6, 12


class Generator:
    def __init__(self, seed):
        self.rng, self.normal = random.Random(seed), np.random.default_rng(seed).normal
        choice = self.rng.choice
        self.n_action_tokens, self.context = choice([0, 1, 1, 2]), choice([1, 2, 3])
        self.per_step = self.n_action_tokens + choice([1, 2, 3])
        self.sliding, self.padded = choice([(True, False), (False, False), (False, True)])
        self.window_steps = self.context + self.padded * choice([0, 1])
        self.caches, self.by_distance = [], []

    def floats(self, *shape, scale=1.0):
        return (scale * self.normal(size=shape)).astype(np.float32)

    def columns(self, width=None, avoid=()):
        width = width or self.rng.choice(SIZES)
        while True:  # mostly on a grid, so that operands often coincide, and sometimes off it
            offset = self.rng.randrange(0, WIDTH - width + 1, self.rng.choice([1, 12, 12]))
            if not any(map(Columns(offset, width).overlaps, avoid)):
                return Columns(offset, width)

    def same_or_apart(self, columns):
        return self.rng.choice([columns, self.columns(columns.width, [columns])])

    def linear(self, source, target, groups=1, plain=False, accumulate=False):
        n_inputs, n_outputs = source.width // groups, target.width // groups
        weight = self.floats(groups, n_outputs, n_inputs, scale=0.7 * n_inputs**-0.5)
        activation = "identity" if plain or accumulate else self.rng.choice(get_args(Activation))
        bias, sparse = self.floats(groups, n_outputs, scale=0.3), self.rng.random() < 0.3
        return ops.Linear(source, target, weight, bias, activation, accumulate, sparse)

    def steps(self, target):
        """One function, after those that bring its argument into a range where it is tame."""
        function, width = (
            self.rng.choice(get_args(ops.Function)),
            self.rng.choice([1, target.width]),
        )
        before = []
        if function in ("exp", "log", "log1p", "sqrt", "reciprocal", "power"):
            before = [ops.Step("sigmoid"), ops.Step("add", constant=np.float32([0.5]))]
        if function in get_args(ops.Unary):
            return [*before, ops.Step(function)]
        if function in ("divide", "power") or self.rng.random() < 0.5:
            return [*before, ops.Step(function, constant=0.5 + abs(self.floats(width)))]
        return [ops.Step(function, self.columns(width, [target]))]

    def history(self):
        x, y = self.columns(6), self.columns(6)
        target = self.columns(6, [x, y])
        return [
            self.rng.choice([ops.Delay(x, target, self.rng.randint(1, 4)), ops.Scan(x, y, target)])
        ]

    def rowwise(self):
        """One op that any stage may have, or a few that a runtime may fuse."""
        rng, x = self.rng, self.columns()
        other, coin = self.columns(avoid=[x]), rng.random() < 0.5
        norm = ops.Norm(x, self.same_or_apart(x), 0.1)
        match rng.randrange(12):
            case 0:
                return [self.linear(x, other, rng.choice([1, 2]), accumulate=coin)]
            case 1:
                scaling = [self.floats(x.width, scale=0.5) for _ in range(2 * coin)]
                return [ops.Norm(x, norm.target, 0.1, *scaling)]
            case 2:
                return [ops.Activate(x, rng.choice(get_args(Activation)))]
            case 3:
                return [ops.Copy(x, self.columns(x.width, [x]), coin)]
            case 4:
                gate, source = self.same_or_apart(x), self.same_or_apart(x)
                options = (rng.choice(get_args(x)) for x in (ops.GateActivation, ops.Keep))
                return [ops.Gate(gate, source, x, *options)]
            case 5:
                origins, runs = np.int32([0, 1]), np.int32([0, x.width - 2])
                weight, bias = (self.floats(other.width // 2, *n, scale=0.5) for n in ([2], []))
                return [ops.Conv(x, other, weight, bias, "relu", origins, runs, 1)]
            case 6:
                return [norm, self.linear(norm.target, self.columns(avoid=[norm.target]))]
            case 7 | 8:
                target = self.same_or_apart(x)
                steps = (step for _ in range(rng.randint(1, 3)) for step in self.steps(target))
                return [ops.Elementwise(x, target, tuple(steps))]
            case 9:
                target = self.columns(rng.choice([1, 2]), [x])
                return [ops.Reduce(x, target, rng.choice(["sum", "max"]))]
            case 10:
                indices = np.int32([rng.randrange(-1, x.width) for _ in range(other.width)])
                return [ops.Gather(x, other, indices, self.floats(other.width))]
        hidden = self.columns(avoid=[x, norm.target])
        return [norm, self.linear(norm.target, hidden), self.linear(hidden, x, accumulate=True)]

    def positions(self, kinds, may_add=True):
        x, kind = self.columns(), self.rng.choice(kinds)
        table, index = self.floats(4, x.width, scale=0.5), self.columns(1, [x])
        if may_add and self.rng.random() < 0.5:
            return [ops.AddPosition(x, table, kind)]
        clamp = ops.Elementwise(index, index, (ops.Step("min", constant=np.float32([3])),))
        return [ops.Position(index, kind), clamp, ops.Lookup(index, x, table)]

    def slot_tables(self, n_heads):
        """They hide some keys, and show some later ones that arrive in the same step."""
        slots = np.arange(self.window_steps * self.per_step)
        arrival = (slots + self.n_action_tokens) // self.per_step
        shape = self.rng.choice([1, n_heads]), len(slots), len(slots)
        seen = (arrival[:, None] >= arrival) & (self.floats(*shape) < 0.5) | (
            slots[:, None] == slots
        )
        bias = np.where(seen, self.floats(*shape), -np.inf)
        return bias, self.rng.choice([None, self.floats(*shape)])

    def append(self):
        rng, n_heads, size = self.rng, self.rng.choice([1, 2]), self.rng.choice([3, 6])
        reach, by_distance = self.window_steps * self.per_step, rng.random() < 0.4
        reaches = tuple(rng.randint(1, reach) for _ in range(n_heads))
        limited = by_distance and self.sliding and rng.random() < 0.5
        self.caches.append(CacheShape(n_heads, size, reaches if limited else None))
        self.by_distance.append(by_distance)
        width, index = n_heads * size, len(self.caches) - 1
        if rng.random() < 0.4:
            return [ops.Append(self.columns(width), self.columns(width), index)]
        projected = self.columns(3 * width)
        source = self.columns(width, [projected])
        keys = rng.choice([source, projected.part(1, 3)])
        return [self.linear(source, projected), ops.Append(keys, projected.part(2, 3), index)]

    def attend(self):
        if not self.caches:
            return []
        index = self.rng.randrange(len(self.caches))
        (n_heads, size, reaches), distances = self.caches[index], []
        if self.by_distance[index]:
            shape = n_heads, max(reaches or [self.window_steps * self.per_step])
            distances = [self.rng.choice([None, self.floats(*shape, size)]), self.floats(*shape)]
        elif n_heads == 1:
            n_heads = self.rng.choice([1, 2])
        if not (distances or self.sliding) and self.rng.random() < 0.4:
            distances = [None, None, *self.slot_tables(n_heads)]
        queries = self.columns(n_heads * size)
        target, accumulate = self.columns(queries.width, [queries]), self.rng.random() < 0.4
        attend = ops.Attend(queries, target, index, n_heads, accumulate, *distances)
        return [attend, self.linear(target, self.columns(avoid=[target]))][: self.rng.randint(1, 2)]

    def stage(self, n_given, *makers):
        """It first fills the columns that it was not given, so that any may be read."""
        filling = self.linear(Columns(0, n_given), Columns(n_given, WIDTH - n_given))
        chosen = self.rng.choices([self.rowwise, *makers], k=self.rng.randint(1, 5))
        return Stage([filling, *(op for make in chosen for op in make())], WIDTH)

    def program(self):
        rng, n_kept, n_carried = self.rng, *self.rng.choices([TOKEN_WIDTH, 30, 60], k=2)
        encode = self.stage(N_INPUTS, lambda: self.positions(["timestep"], may_add=False))
        makers = [lambda: self.positions(["timestep"])]
        makers += [self.append] * (not self.padded) + [self.attend] * self.sliding
        token, window = self.stage(TOKEN_WIDTH, *makers), Stage([], WIDTH)
        if self.padded or not (self.sliding or rng.random() < 0.2):
            kinds = get_args(ops.PositionIndex)[self.padded :]  # padding has no timestep
            makers = lambda: self.positions(kinds), self.append, self.attend, self.history
            window = self.stage(n_kept, *makers)
        final = self.stage(n_carried, self.attend)
        if rng.random() < 0.5:
            load, store = (ops.Carry(self.columns(6), way) for way in ("load", "store"))
            final.ops[1:] = [load, *final.ops[1:], store]
        outputs = self.columns(N_ACTIONS)
        if rng.random() < 0.7:  # so that the outputs depend on nearly every op
            outputs = Columns(WIDTH, N_ACTIONS)
            final.ops.append(self.linear(Columns(0, WIDTH), outputs, plain=True))
        return Program(
            encode=encode,
            token=token,
            window=window,
            final=Stage(final.ops, WIDTH + N_ACTIONS),
            n_inputs=N_INPUTS,
            tokens=[self.columns(TOKEN_WIDTH) for _ in range(self.per_step)],
            n_kept=n_kept * bool(window.ops),
            n_carried=n_carried,
            outputs=outputs,
            caches=self.caches,
            context=self.context,
            window_steps=self.window_steps,
            sliding=self.sliding,
            padding=self.floats(self.per_step, n_kept) if self.padded else None,
            n_action_tokens=self.n_action_tokens,
            prefix=self.padded and rng.random() < 0.5,
        )


def check_random_program(seed, monkeypatch, module, **options):
    """Plays past a move of the window, with a policy whose `module` compiles to that program."""
    program = Generator(seed).program()
    print(program)  # pytest shows it if the test fails
    monkeypatch.setattr(module, "compile_policy", lambda *_, **__: program)
    spec = ModelSpec((STATE_SIZE,), N_ACTIONS, width=4, n_layers=1, head="linear")
    policy = Policy(untrained(spec, ActingSpec(target_return=1)), **options)
    evaluator, action = Evaluator(program), np.zeros(N_ACTIONS)
    for state in np.random.default_rng(seed).normal(size=(program.context + 2, STATE_SIZE)):
        expected = evaluator.step(np.concatenate([action, [1], state]))
        action = policy.act(state, 0.0)
        assert_close(action, expected)
