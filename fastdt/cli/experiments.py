"""`fastdt eval` on logged episodes, and on several runs."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fastdt.cli.output import print_json


def validate(source: str, data: str, plot: Path | None, as_json: bool, **options: Any) -> None:
    from fastdt.experiments import validation

    result = validation.validate(source, data, **options)
    names = "metric", "channels", "policy", "mean_action", "previous_action", "trained_on"
    report = {name: np.asarray(getattr(result, name)).tolist() for name in (*names, "held_out")}
    report |= {"episodes": len(result.lengths), "steps": len(result.logged)}
    _show(result, report if as_json else None, plot)


def compare(sources: list[str], plot: Path | None, as_json: bool, **options: Any) -> None:
    from fastdt.experiments import runs

    result = runs.compare(sources, **options)
    report = {"groups": [group._asdict() for group in result.groups], "episodes": result.episodes}
    _show(result, report if as_json else None, plot)


def _show(result: Any, report: Mapping[str, Any] | None, plot: Path | None) -> None:
    if plot:
        result.plot(plot)
    if report:
        print_json({**report, "plot": plot and str(plot)})
        return
    print(result)
    hint = "For a plot, install Matplotlib: pip install 'fastdt[plot]'"
    print(f"wrote {plot}" if plot else hint, file=sys.stdout if plot else sys.stderr)
