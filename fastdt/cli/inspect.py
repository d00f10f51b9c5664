"""`fastdt inspect`"""

from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import typer

from fastdt.checkpoint import Checkpoint
from fastdt.cli import options
from fastdt.cli.output import print_json
from fastdt.compiler import compile_policy, compile_tokens
from fastdt.compiler.costs import stage_costs
from fastdt.interop import is_checkpoint
from fastdt.spec import ModelSpec, TrajectorySpec

if TYPE_CHECKING:
    from fastdt.data import TrajectoryBuffer

HISTOGRAM_BINS = 10
BAR_WIDTH = 40

Dataset = Annotated[
    str, typer.Argument(metavar="DATASET", help="A file, a folder or a Minari dataset's id.")
]
DataOption = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=VALUE", help="For TrajectoryBuffer.load, such as max_steps=500000."),
]


def run(
    source: Annotated[
        str,
        typer.Argument(metavar="SOURCE", help="A dataset or a checkpoint: a file, folder or id."),
    ],
    data_option: DataOption = None,
    fact: options.Fact = None,
    facts: options.FactsFile = None,
    as_json: options.AsJson = False,
) -> None:
    """Show a dataset's size, shapes and returns, or the program that a checkpoint compiles to."""
    if fact or facts or is_checkpoint(source):
        report, show = describe_program(options.open_checkpoint(source, facts, fact)), print_program
    else:
        report, show = describe(open_dataset(source, data_option)), print_report
    if as_json:
        print_json(report)
    else:
        show(report)


def describe_program(checkpoint: Checkpoint) -> dict[str, Any]:
    spec, weights = checkpoint.model, checkpoint.weights
    if isinstance(spec, TrajectorySpec):
        program = compile_tokens(spec, weights).blocks
    else:
        program = compile_policy(checkpoint.spec(ModelSpec), weights)
    stages = {
        name: {
            "bytes": cost.n_bytes,
            "rows": cost.rows,
            "multiply_adds": cost.multiply_adds,
            "ops": [str(op) for op in program.stages[name].ops],
        }
        for name, cost in stage_costs(program).items()
    }
    return {"parameters": sum(x.size for x in weights.values()), "stages": stages}


def print_program(report: dict[str, Any]) -> None:
    print(f"{report['parameters']:,} parameters")
    for name, stage in report["stages"].items():
        totals = "{bytes:,} bytes; {rows:,} rows and {multiply_adds:,} multiply-adds a step"
        print(f"\n{name}: {totals.format_map(stage)}", *stage["ops"], sep="\n  ")


def open_dataset(source: str, assignments: list[str] | None) -> "TrajectoryBuffer":
    from fastdt.data import TrajectoryBuffer

    try:
        buffer = TrajectoryBuffer.load(source, **options.parse_assignments(assignments))
    except TypeError as error:  # an option of that name does not exist
        raise ValueError(error) from error
    if buffer.n_episodes == 0:
        raise ValueError(f"{source} holds no episodes")
    return buffer


def describe(buffer: "TrajectoryBuffer") -> dict[str, Any]:
    lengths, returns, terminated = buffer.episodes
    layout, (action_low, action_high) = buffer.layout, buffer.action_range
    edges = np.unique(np.linspace(returns.min(), returns.max(), HISTOGRAM_BINS + 1))
    counts, edges = np.histogram(returns, edges if len(edges) > 1 else edges.repeat(2))
    return {
        "episodes": len(lengths),
        "steps": int(lengths.sum()),
        "terminated": int(terminated.sum()),
        "truncated": int((~terminated).sum()),
        "mean_length": lengths.mean(),
        "min_length": int(lengths.min()),
        "max_length": int(lengths.max()),
        "mean_return": returns.mean(),
        "std_return": returns.std(),
        "min_return": returns.min(),
        "max_return": returns.max(),
        "histogram": {"edges": edges.tolist(), "counts": counts.tolist()},
        "observation_shape": layout.observation_shape,
        "observation_dtype": layout.frame_dtype.name,
        "observation_keys": {key.name: key.shape for key in layout.observation_keys},
        "frame_stack": layout.frame_stack,
        "action_shape": layout.action_shape,
        "discrete": layout.discrete,
        "action_low": action_low.tolist(),
        "action_high": action_high.tolist(),
    }


def print_report(report: dict[str, Any]) -> None:
    observations = "{observation_shape} {observation_dtype}".format_map(report)
    if keys := report["observation_keys"]:
        observations += ": " + ", ".join(f"{name} {shape}" for name, shape in keys.items())
    if report["frame_stack"] > 1:
        observations += f", stacks of {report['frame_stack']} frames"
    kind = "discrete" if report["discrete"] else f"{report['action_shape']} float32"
    lines = {
        "episodes": "{episodes:,} ({terminated:,} terminated, {truncated:,} truncated)",
        "steps": "{steps:,} ({min_length:,} to {max_length:,} an episode, mean {mean_length:,.1f})",
        "return": "mean {mean_return:,.6g}, std {std_return:,.6g}",
    }
    for name, text in {
        **{name: line.format_map(report) for name, line in lines.items()},
        "observations": observations,
        "actions": f"{kind}, from {min(report['action_low']):g} to {max(report['action_high']):g}",
    }.items():
        print(f"{name:<13}{text}")

    edges, counts = report["histogram"]["edges"], report["histogram"]["counts"]
    print(f"\n{'return from':>12}{'to':>12}{'episodes':>11}")
    for low, high, count in zip(edges, edges[1:], counts, strict=False):
        bar = "#" * -(-BAR_WIDTH * count // max(counts))  # rounded up, so one episode shows
        print(f"{low:>12,.6g}{high:>12,.6g}{count:>11,} {bar}".rstrip())
