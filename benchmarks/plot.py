"""Step time against peak memory, one panel for each case."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.results import Result

# Okabe and Ito's palette, which stays distinct to colour-blind readers.
_PLUGIN = "#D55E00"
_STYLES = {
    "plain": ("o", "#000000"),
    "full": ("s", "#0072B2"),
    "every-2": ("D", "#56B4E9"),
    "sac-matmul": ("^", "#009E73"),
    "sac-half": ("v", "#009E73"),
    "sac-attention": ("<", "#009E73"),
    "compile-0.5": ("P", "#CC79A7"),
    "compile-0.2": ("h", "#CC79A7"),
    "compile-0.1": ("X", "#CC79A7"),
    "compile-0": ("p", "#CC79A7"),
}


def draw(results: Sequence[Result], path: Path) -> None:
    """Write the picture to `path`."""
    columns = len(results) if len(results) <= 3 else 2
    rows = -(-len(results) // columns)
    figure = Figure(figsize=(max(7, 4.4 * columns), 3.2 * rows + 1), layout="constrained")
    legend: dict[str, Any] = {}
    for index, result in enumerate(results, start=1):
        axes = figure.add_subplot(rows, columns, index)
        _panel(axes, result)
        handles, labels = axes.get_legend_handles_labels()
        legend.update(zip(labels, handles, strict=True))
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle("\n".join(dict.fromkeys(result.machine for result in results)), fontsize=9)
    figure.savefig(path, dpi=130)


def _panel(axes: Axes, result: Result) -> None:
    curve = []
    for row in result.rows:
        if row.error:
            continue
        point = (result.memory(row), result.time(row))
        if row.kind != "plugin":
            marker, colour = _STYLES[row.name]
            axes.plot(*point, marker, color=colour, markersize=7, label=row.name)
        elif row.budget_bytes is not None:
            curve.append(point)
        else:
            label = "plugin, defaults" if row.name == "plugin" else row.name
            fill = _PLUGIN if row.name == "plugin" else "white" if "rho" in label else "#F0E442"
            axes.plot(*point, "*", color=_PLUGIN, mfc=fill, markersize=14, label=label, zorder=3)
    if curve:
        memory, time = zip(*sorted(curve), strict=True)
        axes.plot(memory, time, "o-", color=_PLUGIN, markersize=4, label="plugin, under a budget")
    axes.axhline(1, color="#999999", linewidth=0.8, zorder=0)
    axes.set(title=result.name, xlabel="peak memory ÷ plain", ylabel="step time ÷ plain")
    axes.set_xlim(left=0)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
