"""Groups a program's ops into those that one kernel can do together.

A group leaves out writes that nothing reads. Any op that joins no group is launched by itself.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from fastdt.compiler import ops
from fastdt.compiler.ops import Columns
from fastdt.spec import Activation


@dataclass
class Embedding:
    """Works in place on `target`, in the order of these fields."""

    target: Columns
    activation: Activation = "identity"
    tables: list[ops.AddPosition] = field(default_factory=list)
    norm: ops.Norm | None = None
    tables_after: list[ops.AddPosition] = field(default_factory=list)


@dataclass
class Projection:
    """What the norm gives, and the outputs that go to the cache, are not stored anywhere else."""

    norm: ops.Norm | None
    linear: ops.Linear
    cache: int | None = None
    n_cached: int = 0  # the last outputs: keys and values, or values if the source is the keys
    attend: ops.Attend | None = None  # gives the source, in parts that the product merges
    for_later_stages: bool = False  # only they read the other outputs, so a rebuild needs none


@dataclass
class Mlp:
    norm: ops.Norm | None
    expand: ops.Linear
    contract: ops.Linear


@dataclass
class Gru:
    """A GRU gate, which blends into the source of `from_stream`."""

    from_update: ops.Linear
    from_stream: ops.Linear
    from_reset: ops.Linear
    target: Columns


@dataclass
class Lstm:
    """A step of an LSTM, which loads and stores its own state."""

    from_input: ops.Linear
    from_output: ops.Linear
    target: Columns  # of its output


Fused = Embedding | Projection | Mlp | Gru | Lstm | ops.Op
Match = tuple[Fused, int] | None  # a group, and how many ops it takes


def reading(*results: Columns) -> list[ops.Op]:
    """Placeholder ops for `later`, which mark these columns as read after the stage."""
    return [ops.Copy(columns, columns) for columns in results]


def fuse(stage: Sequence[ops.Op], later: Sequence[ops.Op]) -> list[Fused]:
    """`later` are the ops of the stages that follow, which may read this one's results."""
    fused: list[Fused] = []
    while stage:
        matches = (find(stage, later) for find in (_gru, _lstm, _mlp, _attention, _projection))
        group, count = next(filter(None, matches), None) or _positions(stage) or (stage[0], 1)
        fused.append(group)
        stage = stage[count:]
    return fused


def leading_embedding(stage: Sequence[ops.Op], target: Columns) -> tuple[Embedding, int]:
    """As many of the first ops as the embedding kernel can do on `target`, and their number."""
    fused, count = Embedding(target), 0
    for op in stage:
        if isinstance(op, ops.Activate) and op.target == target and count == 0:
            fused.activation = op.activation
        elif isinstance(op, ops.AddPosition) and op.target == target:
            (fused.tables_after if fused.norm else fused.tables).append(op)
        elif isinstance(op, ops.Norm) and op.source == op.target == target and not fused.norm:
            fused.norm = op
        else:
            break
        count += 1
    return fused, count


def is_read(columns: Columns, following: Sequence[ops.Op]) -> bool:
    """Whether any of these columns is read before it is overwritten."""
    pending = [columns]
    for op in following:
        if any(read.overlaps(part) for read in ops.reads(op) for part in pending):
            return True
        for written in ops.writes(op):
            pending = [rest for part in pending for rest in part.without(written)]
        if not pending:
            break
    return False


def read_by_distance(stage: Sequence[ops.Op]) -> set[int]:
    """The caches whose scores depend on distance."""
    return {x.cache for x in stage if isinstance(x, ops.Attend) and x.distance_bias is not None}


def _only_result(result: Columns, group: Sequence[ops.Op], following: Sequence[ops.Op]) -> bool:
    """Whether the ops that follow read nothing else that the group writes."""
    others = (rest for op in group for x in ops.writes(op) for rest in x.without(result))
    return not any(is_read(columns, following) for columns in others)


def _are_plain(*maps: ops.Linear) -> bool:
    return all(len(op.weight) == 1 and op.activation == "identity" for op in maps)


def _positions(stage: Sequence[ops.Op]) -> Match:
    first = stage[0]
    return leading_embedding(stage, first.target) if isinstance(first, ops.AddPosition) else None


def _leading_norm(stage: Sequence[ops.Op]) -> tuple[ops.Norm | None, Sequence[ops.Op]]:
    match stage:
        case [ops.Norm(gain=None) as norm, ops.Linear() as op, *_] if op.source == norm.target:
            return norm, stage[1:]
    return None, stage


def _gru(stage: Sequence[ops.Op], later: Sequence[ops.Op]) -> Match:
    match stage:
        case [
            ops.Linear(accumulate=False) as from_update,
            ops.Linear(accumulate=True) as from_stream,
            ops.Gate() as first,
            ops.Linear(accumulate=True) as from_reset,
            ops.Gate(target=target) | ops.Copy(target=target),
            *_,
        ]:
            sums, stream, spare = from_update.target, from_stream.source, from_reset.source
            reset, opening, candidate = (sums.part(i, 3) for i in range(3))
            # If the stream is read again later, the gate works on a copy of it.
            ending: list[ops.Op] = [] if target == stream else [ops.Copy(stream, target)]
            ending.append(ops.Gate(opening, candidate, target, "tanh", keep="rest"))
            count = 4 + len(ending)
            if (
                _are_plain(from_update, from_stream, from_reset)
                and (sums.width, from_update.source.width) == (3 * stream.width, stream.width)
                and from_stream.target == Columns(sums.offset, 2 * stream.width)
                and first == ops.Gate(reset, stream, spare)
                and from_reset.target == candidate
                and list(stage[4:count]) == ending
                and not any(map(sums.overlaps, (stream, spare, target)))
                and not spare.overlaps(stream)
                and _only_result(target, stage[:count], [*stage[count:], *later])
            ):
                return Gru(from_update, from_stream, from_reset, target), count
    return None


def _lstm(stage: Sequence[ops.Op], later: Sequence[ops.Op]) -> Match:
    match stage:
        case [
            ops.Carry(state, "load"),
            ops.Linear(accumulate=False) as from_output,
            ops.Linear(accumulate=True) as from_input,
            ops.Gate(target=cell),
            ops.Gate(),
            ops.Gate(target=output),
            ops.Copy(),
            ops.Copy(),
            ops.Carry(stored, "store"),
            *rest,
        ]:
            sums, source = from_output.target, from_input.source
            input_gate, forget_gate, candidate, output_gate = (sums.part(i, 4) for i in range(4))
            gates_and_copies = [
                ops.Gate(forget_gate, state.part(1, 2), cell),
                ops.Gate(input_gate, candidate, cell, "tanh", keep="all"),
                ops.Gate(output_gate, cell, output, "tanh"),
                ops.Copy(output, stored.part(0, 2)),
                ops.Copy(cell, stored.part(1, 2)),
            ]
            if (
                _are_plain(from_input, from_output)
                and (from_output.source, from_input.target) == (state.part(0, 2), sums)
                and (state.width, sums.width) == (2 * source.width, 4 * source.width)
                and list(stage[3:8]) == gates_and_copies
                and not any(map(state.overlaps, (source, sums)))
                and not any(map(cell.overlaps, (sums, output, stored)))
                and not output.overlaps(stored)
                and _only_result(output, stage[:9], [*rest, *later])
            ):
                return Lstm(from_input, from_output, output), 9
    return None


def _attention(stage: Sequence[ops.Op], later: Sequence[ops.Op]) -> Match:
    """Attention by distance, and the product that takes its result."""
    match stage:
        case [ops.Attend(accumulate=False) as attend, ops.Linear() as linear, *rest]:
            if (
                attend.distance_bias is not None
                and linear.source == attend.target
                and not is_read(attend.target, [*rest, *later])
            ):
                return Projection(None, linear, attend=attend), 2
    return None


def _mlp(stage: Sequence[ops.Op], later: Sequence[ops.Op]) -> Match:
    norm, rest = _leading_norm(stage)
    match rest:
        case [ops.Linear(accumulate=False) as expand, ops.Linear(accumulate=True) as contract, *_]:
            x, count = norm.source if norm else expand.source, 3 if norm else 2
            if (
                (contract.source, contract.target) == (expand.target, x)
                and not (norm and norm.target.overlaps(x))
                and _only_result(x, stage[:count], [*stage[count:], *later])
            ):
                return Mlp(norm, expand, contract), count
    return None


def _projection(stage: Sequence[ops.Op], later: Sequence[ops.Op]) -> Match:
    norm, rest = _leading_norm(stage)
    linear, *rest = rest
    if not isinstance(linear, ops.Linear) or _gru([linear, *rest], later):
        return None
    fused = Projection(norm, linear)
    if rest and isinstance(append := rest[0], ops.Append) and not linear.accumulate:
        cached = _appended_outputs(linear, append, [*rest, *later])
        if cached and not is_read(cached, [*rest[1:], *later]):
            fused.cache, fused.n_cached, rest = append.cache, cached.width, rest[1:]
            fused.for_later_stages = not is_read(linear.target, rest)
    if norm and is_read(norm.target, [*rest, *later]):
        return None
    return fused, len(stage) - len(rest)


def _appended_outputs(
    linear: ops.Linear, append: ops.Append, following: Sequence[ops.Op]
) -> Columns | None:
    keys, values = append.keys, append.values
    if values.end != linear.target.end or values.offset < linear.target.offset:
        return None
    if keys == linear.source:  # the kernel copies its source only into a plain cache
        return None if append.cache in read_by_distance(following) else values
    adjacent = keys.end == values.offset and keys.offset >= linear.target.offset
    return Columns(keys.offset, keys.width + values.width) if adjacent else None
