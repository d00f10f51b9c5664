"""`fastdt inspect`"""

from typing import Annotated, Any

import typer

from fastdt.cli import options
from fastdt.cli.output import print_json
from fastdt.compiler.summary import summarize_program
from fastdt.interop import is_checkpoint

BAR_WIDTH = 40

_DATASET_TOTALS = """\
episodes     {episodes:,} ({terminated:,} terminated, {truncated:,} truncated)
steps        {steps:,} ({min_length:,} to {max_length:,} an episode, mean {mean_length:,.1f})
return       mean {mean_return:,.6g}, std {std_return:,.6g}"""


def run(
    source: Annotated[
        str,
        typer.Argument(metavar="SOURCE", help="A dataset or a checkpoint: a file, folder or id."),
    ],
    data_option: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=VALUE", help="For TrajectoryBuffer.load, such as max_steps=500000."
        ),
    ] = None,
    fact: options.Fact = None,
    facts: options.FactsFile = None,
    as_json: options.AsJson = False,
) -> None:
    """Show a dataset's size, shapes and returns, or the program that a checkpoint compiles to."""
    if fact or facts or is_checkpoint(source):
        checkpoint = options.open_checkpoint(source, facts, fact)
        report, show = summarize_program(checkpoint), print_program
    else:
        report, show = _summarize_dataset(source, data_option), print_dataset
    if as_json:
        print_json(report)
    else:
        show(report)


def print_program(report: dict[str, Any]) -> None:
    print(f"{report['parameters']:,} parameters")
    for name, stage in report["stages"].items():
        totals = "{bytes:,} bytes; {rows:,} rows and {multiply_adds:,} multiply-adds a step"
        print(f"\n{name}: {totals.format_map(stage)}", *stage["ops"], sep="\n  ")


def _summarize_dataset(source: str, assignments: list[str] | None) -> dict[str, Any]:
    from fastdt.data import TrajectoryBuffer
    from fastdt.data.summary import summarize_dataset

    try:
        buffer = TrajectoryBuffer.load(source, **options.parse_assignments(assignments))
    except TypeError as error:  # an option of that name does not exist
        raise ValueError(error) from error
    if buffer.n_episodes == 0:
        raise ValueError(f"{source} holds no episodes")
    return summarize_dataset(buffer)


def print_dataset(report: dict[str, Any]) -> None:
    observations = "{observation_shape} {observation_dtype}".format_map(report)
    if keys := report["observation_keys"]:
        observations += ": " + ", ".join(f"{name} {shape}" for name, shape in keys.items())
    if report["frame_stack"] > 1:
        observations += f", stacks of {report['frame_stack']} frames"
    kind = "discrete" if report["discrete"] else f"{report['action_shape']} float32"
    low, high = min(report["action_low"]), max(report["action_high"])
    print(_DATASET_TOTALS.format_map(report))
    print(f"observations {observations}")
    print(f"actions      {kind}, from {low:g} to {high:g}")

    edges, counts = report["histogram"]["edges"], report["histogram"]["counts"]
    print(f"\n{'return from':>12}{'to':>12}{'episodes':>11}")
    for low, high, count in zip(edges, edges[1:], counts, strict=False):
        bar = "#" * -(-BAR_WIDTH * count // max(counts))  # rounded up, so one episode shows
        print(f"{low:>12,.6g}{high:>12,.6g}{count:>11,} {bar}".rstrip())
