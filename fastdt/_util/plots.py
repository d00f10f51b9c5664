"""The figures that commands draw. Matplotlib is slow to import, so it is imported on use."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fastdt._util.extras import require
from fastdt._util.files import atomic_write

FORMATS = (".png", ".svg", ".pdf")


def plot_learning_curve(lines: Sequence[Mapping[str, float]], file: Path) -> None:
    """`lines` are the lines of a run's metrics file."""
    names = [name for name in ("loss", "mean_return") if any(name in line for line in lines)]
    with _panels(len(names), file) as panels:
        for name, panel in zip(names, panels, strict=True):
            points = [line for line in lines if name in line]
            steps, values = ([point[key] for point in points] for key in ("step", name))
            errors = [point.get("standard_error", 0) for point in points]
            panel.errorbar(steps, values, errors if any(errors) else None, marker=".")
            panel.set(xlabel="updates", ylabel=name.replace("_", " "))


def plot_returns(
    targets: Sequence[float],
    returns: Sequence[float],
    errors: Sequence[float | None],
    best_in_data: float | None,
    file: Path,
) -> None:
    with _panels(1, file) as (panel,):
        points = sorted(zip(targets, returns, (error or 0 for error in errors), strict=True))
        panel.errorbar(*zip(*points, strict=True), marker="o", label="achieved")
        panel.axline((targets[0], targets[0]), slope=1, color="grey", ls="--", label="as requested")
        if best_in_data is not None:
            panel.axvline(best_in_data, color="darkorange", ls=":", label="the dataset's best")
        panel.set(xlabel="requested return", ylabel="achieved return")
        panel.legend()


def plot_lines(
    panels: Mapping[str, Mapping[str, Mapping[int, float]]], x_label: str, file: Path
) -> None:
    """`panels` maps each quantity to its named lines, and each line maps x to y."""
    with _panels(len(panels), file) as axes:
        for panel, (y_label, lines) in zip(axes, panels.items(), strict=True):
            for name, points in lines.items():
                label = name.replace("_", " ")
                panel.plot(list(points), list(points.values()), marker="o", label=label)
            panel.set(xlabel=x_label, ylabel=y_label, ylim=0)
            panel.legend()


def plot_plan(
    curves: Mapping[str, tuple[Any, Any]], timestep: int, file: str | os.PathLike[str]
) -> None:
    """`curves` maps each quantity to its planned and its real values, from `timestep` on."""
    if (path := Path(file).expanduser()).suffix.lower() not in FORMATS:
        raise ValueError(f"the plot's name must end in one of {', '.join(FORMATS)}")
    with _panels(len(curves), path) as panels:
        for (name, (planned, real)), panel in zip(curves.items(), panels, strict=True):
            for label, values in (("planned", planned), ("happened", real[: len(planned)])):
                panel.plot(range(timestep, timestep + len(values)), values, marker=".", label=label)
            panel.set(xlabel="timestep", ylabel=name)
            panel.locator_params("x", integer=True)
        panels[0].legend()


@contextmanager
def _panels(count: int, file: Path) -> Iterator[Any]:
    require("matplotlib", extra="plot")
    from matplotlib.figure import Figure

    columns = max(min(count, 4), math.isqrt(count), 1)
    rows = max(math.ceil(count / columns), 1)
    figure = Figure((4.8 * columns, 3.6 * rows), dpi=120, layout="constrained")
    yield [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    with atomic_write(file) as stream:
        figure.savefig(stream, format=file.suffix[1:])
