"""The figures that commands draw. Matplotlib is slow to import, so it is imported on use."""

import math
import os
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fastdt._util.extras import require
from fastdt._util.files import atomic_write

FORMATS = (".png", ".svg", ".pdf")
_MOST_TICKS = 8

FilePath = str | os.PathLike[str]


def plot_learning_curve(lines: Sequence[Mapping[str, float]], file: Path) -> None:
    """`lines` are the lines of a run's metrics file."""
    quantities = {"loss": ("loss", "validation_loss"), "mean return": ("mean_return",)}
    shown = {label: x for label, x in quantities.items() if any(x[0] in line for line in lines)}
    with _panels(len(shown), file) as panels:
        for (label, names), panel in zip(shown.items(), panels, strict=True):
            for name, legend in zip(names, ("training", "held-out episodes"), strict=False):
                points = [line for line in lines if name in line]
                steps, values = ([point[key] for point in points] for key in ("step", name))
                errors = [point.get("standard_error", 0) for point in points]
                if points:
                    panel.errorbar(
                        steps, values, errors if any(errors) else None, marker=".", label=legend
                    )
            panel.set(xlabel="updates", ylabel=label)
            if len(panel.containers) > 1:
                panel.legend()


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


def plot_plan(curves: Mapping[str, tuple[Any, Any]], timestep: int, file: FilePath) -> None:
    """`curves` maps each quantity to its planned and its real values, from `timestep` on."""
    with _panels(len(curves), file) as panels:
        for (name, (planned, real)), panel in zip(curves.items(), panels, strict=True):
            for label, values in (("planned", planned), ("happened", real[: len(planned)])):
                panel.plot(range(timestep, timestep + len(values)), values, marker=".", label=label)
            panel.set(xlabel="timestep", ylabel=name)
            panel.locator_params("x", integer=True)
        panels[0].legend()


def plot_actions(
    curves: Mapping[str, tuple[Any, Any]], episode_ends: Sequence[int], file: FilePath
) -> None:
    """`curves` maps each channel to its predicted and its logged values."""
    with _panels(len(curves), file) as panels:
        for (name, (predicted, logged)), panel in zip(curves.items(), panels, strict=True):
            panel.plot(logged, label="logged", color="grey", linewidth=1.5)
            panel.plot(predicted, label="predicted", linewidth=0.8)
            for end in episode_ends:
                panel.axvline(end - 0.5, color="lightgrey", linewidth=0.5, zorder=0)
            panel.set(xlabel="steps, with a line between episodes", ylabel=name)
        panels[0].legend()


def plot_intervals(
    rows: Sequence[tuple[str, Sequence[float], float, float, float]], file: FilePath
) -> None:
    """Each row has a name, the runs' returns, their centre, and the ends of its interval."""
    with _panels(1, file) as (panel,):
        names, returns, centres, lows, highs = zip(*rows, strict=True)
        places = range(len(rows))
        widths = [high - low for low, high in zip(lows, highs, strict=True)]
        panel.use_sticky_edges = False
        panel.barh(places, widths, 0.5, lows, alpha=0.4, label="95% interval")
        panel.plot(centres, places, "k|", markersize=24, label="interquartile mean")
        points = [(x, place) for place in places for x in returns[place]]
        panel.plot(*zip(*points, strict=True), "k.", label="runs")
        panel.set_yticks(places, [textwrap.fill(name, 24) for name in names])
        panel.set(xlabel="return", ylim=(len(rows) - 0.5, -0.5))
        panel.figure.legend(loc="outside upper center", ncols=3, fontsize="small", markerscale=0.6)


def plot_attention(weights: Any, tokens: Sequence[str], file: FilePath) -> None:
    """`weights` are [layers, heads, queries, keys]."""
    n_layers, n_heads = weights.shape[:2]
    ticks = range(len(tokens) - 1, -1, -math.ceil(len(tokens) / _MOST_TICKS))
    with _panels(n_layers * n_heads, file) as panels:
        for index, panel in enumerate(panels):
            layer, head = divmod(index, n_heads)
            panel.figure.colorbar(panel.imshow(weights[layer, head], vmin=0))
            panel.set_xticks(ticks, [tokens[tick] for tick in ticks], rotation=90)
            panel.set_yticks(ticks, [tokens[tick] for tick in ticks])
            panel.set(title=f"layer {layer}, head {head}", xlabel="key", ylabel="query")


@contextmanager
def _panels(count: int, file: FilePath) -> Iterator[Any]:
    if (path := Path(file).expanduser()).suffix.lower() not in FORMATS:
        raise ValueError(f"the plot's name must end in one of {', '.join(FORMATS)}")
    require("matplotlib", extra="plot")
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    columns = max(min(count, 4), math.isqrt(count), 1)
    rows = max(math.ceil(count / columns), 1)
    with rc_context({"text.parse_math": False}):  # Users' names may hold dollar signs.
        figure = Figure((4.8 * columns, 3.6 * rows), dpi=120, layout="constrained")
        yield [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
        with atomic_write(path) as stream:
            figure.savefig(stream, format=path.suffix[1:])
