"""The compiler's last step: writes a graph out as a program, with an op or two for each node."""

from collections.abc import Iterator

import numpy as np

from fastdt.compiler import graph as g
from fastdt.compiler import ops
from fastdt.compiler.passes.layout import VIEWS, Layout, updated_input
from fastdt.compiler.passes.stages import Kept, StageIndex, find_stages
from fastdt.compiler.program import CacheShape, Program, Stage


def emit(graph: g.Graph, kept: Kept) -> Program:
    stages = find_stages(graph, kept)
    layout = Layout(stages)
    caches = [node for node in layout.order if isinstance(node, g.Cache)]
    encode, token, window, final = listed = [Stage([], layout.width(stage)) for stage in StageIndex]
    for node in layout.order:
        listed[stages[node]].ops.extend(_ops_of(node, layout, caches))

    by_kind = {type(node): node for node in layout.order}
    tokens, pad = by_kind[g.Tokens], by_kind.get(g.Pad)
    n_kept = layout.n_handed_to(StageIndex.WINDOW) if window.ops else 0
    padding = pad.padding if isinstance(pad, g.Pad) else None
    if graph.prefix:  # the graph gives its tokens their values, by their slots
        padding = np.zeros((len(tokens.inputs), n_kept), np.float32)
    return Program(
        encode=encode,
        token=token,
        window=window,
        final=final,
        n_inputs=by_kind[g.Input].width,
        tokens=[layout[part] for part in tokens.inputs],
        n_kept=n_kept,
        n_carried=layout.n_handed_to(StageIndex.FINAL),
        outputs=layout[graph.outputs],
        caches=[CacheShape(x.n_heads, x.width // x.n_heads, x.reaches) for x in caches],
        context=graph.context,
        window_steps=graph.window_steps,
        sliding=graph.sliding,
        padding=padding,
        n_action_tokens=graph.n_action_tokens,
        prefix=graph.prefix,
    )


def _linear_op(node: g.Linear, source: ops.Columns, target: ops.Columns) -> ops.Linear:
    weight = _floats(node.weight).reshape(-1, *node.weight.shape[-2:])
    return ops.Linear(
        source,
        target,
        weight,
        _floats(node.bias).reshape(weight.shape[:2]),
        node.activation,
        accumulate=node.residual is not None,
        sparse_source=isinstance(node.source, g.Linear) and node.source.activation == "relu",
        full_precision=node.full_precision,
    )


def _floats(array: g.Array) -> ops.Floats:
    return np.ascontiguousarray(array, np.float32)


def _step(
    function: ops.Function, right: g.Array | int | None, node: g.Elementwise, at: Layout
) -> ops.Step:
    if isinstance(right, int):
        return ops.Step(function, operand=at[node.operands[right]])
    return ops.Step(function, constant=None if right is None else _floats(right))


def _ops_of(node: g.Node, at: Layout, caches: list[g.Cache]) -> Iterator[ops.Op]:
    if (updated := updated_input(node)) and at[updated] != at[node]:
        yield ops.Copy(at[updated], at[node])
    match node:
        case g.Linear():
            yield _linear_op(node, at[node.source], at[node])
        case g.Conv(source, weight, bias, patches, activation):
            yield ops.Conv(
                at[source], at[node], _floats(weight), _floats(bias), activation, *patches
            )
        case g.Norm(source, eps, gain, bias):
            scaling = (_floats(x) for x in (gain, bias) if x is not None)
            yield ops.Norm(at[source], at[node], eps, *scaling)
        case g.Activate():
            yield ops.Activate(at[node], node.activation)
        case g.Add():
            yield ops.Copy(at[node.source], at[node], accumulate=True)
        case g.AddPosition():
            yield ops.AddPosition(at[node], node.table, node.index)
        case g.Gate():
            yield ops.Gate(at[node.gate], at[node.source], at[node], node.activation, node.keep)
        case g.Cache():
            yield ops.Append(at[node.keys], at[node.values], caches.index(node))
        case g.Attention(queries, cache, n_heads, keys, bias, residual, slot_bias, slot_scale):
            index, accumulate = caches.index(cache), residual is not None
            tables = keys, bias, slot_bias, slot_scale
            yield ops.Attend(at[queries], at[node], index, n_heads, accumulate, *tables)
        case g.Elementwise():
            steps = (_step(function, right, node, at) for function, right in node.steps)
            yield ops.Elementwise(at[node.source], at[node], tuple(steps))
        case g.Reduce():
            yield ops.Reduce(at[node.source], at[node], node.function)
        case g.Gather():
            yield ops.Gather(at[node.source], at[node], node.indices, node.fill)
        case g.Lookup():
            yield ops.Lookup(at[node.source], at[node], node.table)
        case g.Position():
            yield ops.Position(at[node], node.index)
        case g.Delay():
            yield ops.Delay(at[node.source], at[node], node.distance)
        case g.Scan():
            yield ops.Scan(at[node.decay], at[node.source], at[node])
        case g.Concat():
            offset = at[node].offset
            for part in node.parts:
                yield ops.Copy(at[part], ops.Columns(offset, part.width))
                offset += part.width
        case g.State():
            yield ops.Carry(at[node], "load")
        case g.StoreState():
            yield ops.Carry(at[node.source], "store")
        case _:
            assert isinstance(node, (*VIEWS, g.Input, g.Tokens, g.Graph)), f"no op for {type(node)}"
