"""`fastdt inspect`"""

from pathlib import Path
from typing import Annotated, Any

import typer

from fastdt.cli import options
from fastdt.cli.output import print_json
from fastdt.compiler.summary import summarize_program
from fastdt.interop import is_checkpoint

BAR_WIDTH = 40
MOST_CHANNELS = 24  # with a line each

_DATASET_TOTALS = """\
episodes     {episodes:,} ({terminated:,} terminated, {truncated:,} truncated)
steps        {steps:,} ({min_length:,} to {max_length:,} an episode, mean {mean_length:,.1f})"""


def run(
    source: Annotated[
        str,
        typer.Argument(metavar="SOURCE", help="A dataset or a checkpoint: a file, folder or id."),
    ],
    data_option: options.DataOption = None,
    observations: options.Observations = None,
    actions: options.Actions = None,
    rewards: options.Rewards = None,
    success: options.Success = None,
    episode: options.Episode = None,
    rate: options.Rate = None,
    image_size: options.ImageSize = None,
    rename: options.Rename = None,
    fact: options.Fact = None,
    facts: options.FactsFile = None,
    as_json: options.AsJson = False,
) -> None:
    """Show a dataset's size, spaces and returns, or the program that a checkpoint compiles to."""
    if fact or facts or (is_checkpoint(source) and not _is_dataset(source)):
        checkpoint = options.open_checkpoint(source, facts, fact)
        report, show = summarize_program(checkpoint), print_program
    else:
        reading = options.reading_options(
            data_option,
            observations=observations,
            actions=actions,
            rewards=rewards,
            success=success,
            episode=episode,
            rate=rate,
            image_size=image_size,
            rename=options.parse_pairs(rename) or None,
        )
        report = _summarize_dataset(source, reading)
        show = print_dataset
    if as_json:
        print_json(report)
    else:
        show(report)


def print_program(report: dict[str, Any]) -> None:
    print(f"{report['parameters']:,} parameters")
    for name, stage in report["stages"].items():
        totals = "{bytes:,} bytes; {rows:,} rows and {multiply_adds:,} multiply-adds a step"
        print(f"\n{name}: {totals.format_map(stage)}", *stage["ops"], sep="\n  ")


def _is_dataset(source: str) -> bool:
    """`torch.save` writes datasets too, under a checkpoint's suffixes."""
    from fastdt.data.readers.tensors import holds_actions

    return holds_actions(Path(source).expanduser())


def _summarize_dataset(source: str, keywords: dict[str, Any]) -> dict[str, Any]:
    from fastdt.data import TrajectoryBuffer
    from fastdt.data.summary import summarize_dataset

    try:
        buffer = TrajectoryBuffer.load(source, **keywords)
    except TypeError as error:  # an option has the wrong type
        raise ValueError(error) from error
    if buffer.n_episodes == 0:
        raise ValueError(f"{source} holds no episodes")
    return summarize_dataset(buffer)


def print_dataset(report: dict[str, Any]) -> None:
    print(_DATASET_TOTALS.format_map(report))
    if report["split_by"]:
        print(f"split by     {report['split_by']}")
    if report["has_rewards"]:
        print("return       mean {mean_return:,.6g}, std {std_return:,.6g}".format_map(report))
    else:
        print("rewards      none: enough for behaviour cloning. For more, see --success")
    stacks = f", stacks of {report['frame_stack']} frames" * (report["frame_stack"] > 1)
    print(f"observations {report['observation_space']}{stacks}")
    are_choices = report["action_names"] and not report["action_shape"]
    choices = f": {', '.join(report['action_names'])}" if are_choices else ""
    print(f"actions      {report['action_space']}{choices}")
    _print_channels([report["observation_channels"], report["action_channels"]])
    if report["has_rewards"]:
        _print_histogram(report)


def _print_channels(groups: list[list[dict[str, Any]]]) -> None:
    rows = []
    for channels in groups:
        shown = channels if len(channels) <= MOST_CHANNELS else channels[: MOST_CHANNELS // 2]
        for each in shown:
            note = "constant" * (each["low"] == each["high"])
            rows.append((each["name"], each["low"], each["high"], note))
        if rest := channels[len(shown) :]:
            low, high = min(x["low"] for x in rest), max(x["high"] for x in rest)
            constant = sum(x["low"] == x["high"] for x in rest)
            note = f"{constant:,} constant; " * bool(constant) + "--json lists each"
            rows.append((f"{len(rest):,} more, to {rest[-1]['name']}", low, high, note))
    width = max(len("channel"), *(len(row[0]) for row in rows))
    print(f"\n{'channel':<{width}}{'from':>12}{'to':>12}")
    for name, low, high, note in rows:
        print(f"{name:<{width}}{low:>12.5g}{high:>12.5g}  {note}".rstrip())


def _print_histogram(report: dict[str, Any]) -> None:
    edges, counts = report["histogram"]["edges"], report["histogram"]["counts"]
    print(f"\n{'return from':>12}{'to':>12}{'episodes':>11}")
    for low, high, count in zip(edges, edges[1:], counts, strict=False):
        bar = "#" * -(-BAR_WIDTH * count // max(counts))  # rounded up, so one episode shows
        print(f"{low:>12,.6g}{high:>12,.6g}{count:>11,} {bar}".rstrip())
