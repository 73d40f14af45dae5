"""Pictures of a plan: the frontier, and memory through one step.

The inputs are plain numbers, so closed forms and traced plans are drawn alike. matplotlib loads
only when something is drawn, and pyplot never does: no display is needed and no global state moves.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, pairwise
from pathlib import Path
from typing import TYPE_CHECKING

from recomp_plugin.errors import ConfigError
from recomp_plugin.sizes import format_bytes

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

FORMATS = (".png", ".svg", ".pdf")

# Okabe and Ito's palette, which stays distinct to colour-blind readers.
_TIER_COLOURS = {"elementwise": "#009E73", "attention": "#0072B2", "matmul": "#E69F00"}
_SPARE_COLOURS = ("#CC79A7", "#56B4E9", "#F0E442", "#000000")
_CHOSEN, _BEFORE, _BUDGET, _STATIC = "#D55E00", "#777777", "#222222", "#56B4E9"
_MARKERS = "sD^vPX"
# A budget further above the data than this would squash the curves into a corner.
_FURTHEST_BUDGET = 2.0


@dataclass(frozen=True)
class Point:
    """A plan's peak and overhead, with a tier's or a policy's name."""

    peak_bytes: float
    overhead_pct: float
    label: str = ""


@dataclass(frozen=True)
class Frontier:
    """Overhead against peak memory.

    Attributes:
        points: From plain training to the leanest plan. A point's label is the tier that was
            dropped to reach it from the one before.
        policies: The other policies.
        chosen: The plan in use.
        budget_bytes: Measured like the peaks: with static state, or without.
    """

    points: Sequence[Point]
    policies: Sequence[Point] = ()
    chosen: Point | None = None
    budget_bytes: float | None = None
    memory_label: str = "Peak memory"
    overhead_label: str = "Extra FLOPs (% of a plain step)"


@dataclass(frozen=True)
class Curve:
    """Memory through one step, as (position, bytes) pairs."""

    label: str
    points: Sequence[tuple[float, float]]


@dataclass(frozen=True)
class MemoryCurves:
    """One step before and after planning. The curves include ``static_bytes``."""

    before: Curve
    after: Curve
    budget_bytes: float | None = None
    static_bytes: float = 0
    position_label: str = "Progress through the step"


def draw(
    frontier: Frontier | None = None, timeline: MemoryCurves | None = None, title: str = ""
) -> Figure:
    """Return a figure with the given panels side by side."""
    count = (frontier is not None) + (timeline is not None)
    if not count:
        raise ValueError("Nothing to draw: give a frontier, a timeline or both.")
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ConfigError("Plots need matplotlib. Install it: pip install matplotlib") from error
    figure = Figure(figsize=(6.2 * count, 5.2), layout="constrained")
    panels = list(figure.subplots(1, count, squeeze=False)[0])
    if frontier is not None:
        _draw_frontier(panels[0], frontier)
    if timeline is not None:
        _draw_timeline(panels[-1], timeline)
    for axes in panels:
        axes.grid(alpha=0.25)
        axes.set_axisbelow(True)
        axes.spines[["top", "right"]].set_visible(False)
        # Below the axes, a legend hides no data whatever the curves' shape.
        axes.legend(
            loc="upper center",
            bbox_to_anchor=(0.5, -0.14),
            ncols=3 if frontier is not None and axes is panels[0] else 2,
            frameon=False,
            fontsize=9,
        )
    if title:
        figure.suptitle(title, wrap=True, fontsize=10)
    return figure


def save(
    path: str | Path,
    frontier: Frontier | None = None,
    timeline: MemoryCurves | None = None,
    title: str = "",
) -> None:
    """Draw the panels into ``path``, in the format that its suffix names."""
    if Path(path).suffix.lower() not in FORMATS:
        raise ConfigError(
            f"Cannot tell a plot format from {str(path)!r}. "
            f"End the name in one of: {', '.join(FORMATS)}."
        )
    figure = draw(frontier, timeline, title)
    try:
        figure.savefig(path, dpi=130)
    except OSError as error:
        raise ConfigError(
            f"Cannot write the plot to {str(path)!r}: {error.strerror or error}. "
            "Name a file in a folder that exists and is writable."
        ) from error


def _draw_frontier(axes: Axes, frontier: Frontier) -> None:
    chosen = [] if frontier.chosen is None else [frontier.chosen]
    largest = max(point.peak_bytes for point in (*frontier.points, *frontier.policies, *chosen))
    unit, unit_name = _unit(largest)
    tiers = dict.fromkeys(point.label for point in frontier.points[1:])
    spare = cycle(_SPARE_COLOURS)
    colours = {tier: _TIER_COLOURS.get(tier) or next(spare) for tier in tiers}
    named = set()
    for start, end in pairwise(frontier.points):
        axes.plot(
            [start.peak_bytes / unit, end.peak_bytes / unit],
            [start.overhead_pct, end.overhead_pct],
            color=colours[end.label],
            linewidth=2.5,
            marker="o",
            markersize=4,
            label=None if end.label in named or not end.label else f"{end.label} tier",
        )
        named.add(end.label)
    for point, marker in zip(frontier.policies, cycle(_MARKERS)):
        # Hollow, so that policies which coincide stay visible.
        axes.plot(
            point.peak_bytes / unit,
            point.overhead_pct,
            marker,
            color=_BUDGET,
            markerfacecolor="none",
            markersize=9,
            zorder=3,
            label=point.label,
        )
    for point in chosen:
        axes.plot(
            point.peak_bytes / unit,
            point.overhead_pct,
            "*",
            color=_CHOSEN,
            markersize=15,
            label=point.label,
        )
    _draw_budget(axes, frontier.budget_bytes, largest, vertical=True)
    axes.set_title("What each byte saved costs")
    axes.set_xlabel(f"{frontier.memory_label} ({unit_name})")
    axes.set_ylabel(frontier.overhead_label)


def _draw_timeline(axes: Axes, timeline: MemoryCurves) -> None:
    largest = max(size for _, size in (*timeline.before.points, *timeline.after.points))
    unit, unit_name = _unit(largest)
    floor = timeline.static_bytes / unit
    for curve, colour in ((timeline.before, _BEFORE), (timeline.after, _CHOSEN)):
        positions = [position for position, _ in curve.points]
        sizes = [size / unit for _, size in curve.points]
        label = f"{curve.label}, peak {format_bytes(max(sizes) * unit)}"
        axes.plot(positions, sizes, color=colour, linewidth=1.6, label=label)
        axes.fill_between(positions, floor, sizes, color=colour, alpha=0.12, linewidth=0)
    if floor:
        label = f"static state, {format_bytes(timeline.static_bytes)}"
        axes.axhspan(0, floor, color=_STATIC, alpha=0.2, linewidth=0, label=label)
    _draw_budget(axes, timeline.budget_bytes, largest, vertical=False)
    axes.set_ylim(bottom=0)
    axes.margins(x=0)
    axes.set_title("Memory through one step")
    axes.set_xlabel(timeline.position_label)
    axes.set_ylabel(f"Memory ({unit_name})")


def _draw_budget(axes: Axes, budget: float | None, largest: float, vertical: bool) -> None:
    if budget is None:
        return
    label = f"budget, {format_bytes(budget)}"
    if budget > _FURTHEST_BUDGET * largest:
        axes.plot([], [], " ", label=f"{label} (off scale)")
        return
    line = axes.axvline if vertical else axes.axhline
    line(budget / _unit(largest)[0], color=_BUDGET, linestyle="--", linewidth=1.2, label=label)
    axes.autoscale_view()


def _unit(largest: float) -> tuple[int, str]:
    for power, name in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if largest >= 1024**power:
            return 1024**power, name
    return 1, "bytes"
