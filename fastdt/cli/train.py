"""`fastdt train` and `fastdt finetune`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import fastdt
from fastdt.cli import options, runs
from fastdt.training.parts.config import Model
from fastdt.training.run.settings import Preset

if TYPE_CHECKING:
    from fastdt.training.run.loop import Result

_DATASET = "A file, a folder or a Minari id."


@runs.command("decision_transformer", "trajectory_transformer")
def run(
    dataset: Annotated[str, typer.Argument(help=_DATASET)],
    out: runs.Out,
    model: Annotated[
        Model | None, typer.Option(help="Which Transformer; decision by default.")
    ] = None,
    preset: Annotated[Preset | None, typer.Option(help="One of the paper's recipes.")] = None,
    init: Annotated[str | None, typer.Option(help="A checkpoint to start from.")] = None,
    fact: options.Fact = None,
    facts_file: options.FactsFile = None,
    rename: options.Rename = None,
    **settings: Any,
) -> "Result":
    """Train a Decision or Trajectory Transformer on a dataset."""
    settings["rename"] = options.parse_pairs(rename) or None
    facts = options.gather_facts(facts_file, fact)
    return fastdt.train(
        dataset, out, init=init, facts=facts, model=model, preset=preset, **settings
    )


@runs.command("online_dt")
def finetune(
    checkpoint: options.Source,
    data: Annotated[str, typer.Option(metavar="DATASET", help=_DATASET)],
    out: runs.Out = Path("runs/finetune"),
    fact: options.Fact = None,
    facts_file: options.FactsFile = None,
    rename: options.Rename = None,
    **settings: Any,
) -> "Result":
    """Improve a Decision Transformer in its environment (Online DT)."""
    start = options.open_checkpoint(checkpoint, facts_file, fact)
    settings["rename"] = options.parse_pairs(rename) or None
    return fastdt.finetune(start, data, out, **settings)
