"""The results as a picture: for each concurrency and temperature, a panel of bars."""

import math
import textwrap
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from foredraft.tools.bench import labels
from foredraft.tools.bench.comparison import Ratio, Row
from foredraft.tools.plot_style import COLORS, STYLE
from foredraft.tools.terminal import label

_BASELINE_COLOR = "#a9b0b8"


def save_plot(rows: Sequence[Row], sides: Sequence[str], path: Path) -> None:
    colors = {side: COLORS[index % len(COLORS)] for index, side in enumerate(sides[1:])}
    colors = {sides[0]: _BASELINE_COLOR} | colors
    # The wall time of a busy server belongs to no one category.
    shown = [row for row in rows if row.concurrency == 1 or row.category is None]
    shown.sort(key=lambda row: (row.concurrency, row.temperature))
    panels = [list(panel) for _, panel in groupby(shown, labels.setting)]
    columns = min(3, len({row.temperature for row in rows}))
    lines = [panels[start : start + columns] for start in range(0, len(panels), columns)]
    heights = [max(len({row.category for row in panel}) for panel in line) * (len(sides) + 0.6) for line in lines]

    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        size = (2.5 + 4.5 * columns, 0.6 + 1.05 * len(lines) + 0.2 * sum(heights))
        figure = Figure(figsize=size, dpi=160, layout="constrained")
        grid = figure.add_gridspec(len(lines), columns, height_ratios=heights)
        for y, line in enumerate(lines):
            top = max(_measure(row)[0] for panel in line for row in panel)
            for x, panel in enumerate(line):
                _draw_panel(figure.add_subplot(grid[y, x]), panel, colors, top)
        handles = [Patch(color=color) for color in colors.values()]
        names = [label(side) for side in colors]
        figure.legend(handles, names, loc="outside upper center", ncols=min(len(sides), 2 + columns), frameon=False)
        figure.savefig(path)


def _draw_panel(axes: Axes, rows: Sequence[Row], colors: dict[str, str], top: float) -> None:
    groups = [list(group) for _, group in groupby(rows, lambda row: row.category)]
    pitch = len(colors) + 0.6
    for position, group in enumerate(groups):
        for row in group:
            rate, ratio = _measure(row)
            y = position * pitch + list(colors).index(row.side)
            bar = axes.barh(y, rate, height=0.9, color=colors[row.side])
            text = (f"{rate:.1f}" if rate else "no figure") + (f"  ({ratio.value:.2f}×)" if ratio else "")
            axes.bar_label(bar, [text], padding=3, fontsize=8.5, weight="bold" if row.category is None else "normal")
    names = [textwrap.fill(labels.category(group[0]), 24, max_lines=2, placeholder="…") for group in groups]
    axes.set_yticks([position * pitch + (len(colors) - 1) / 2 for position in range(len(groups))], names)
    axes.set_ylim(len(groups) * pitch - 0.8, -0.8)
    axes.set_xlim(0, math.ceil(top * 1.35) or 1)  # Room for the longest bar's label.
    axes.grid(axis="x")
    axes.set_title(labels.setting(rows[0]))
    axes.set_xlabel(f"{'decoding' if rows[0].concurrency == 1 else 'overall'} tokens per second")


def _measure(row: Row) -> tuple[float, Ratio | None]:
    """One request is judged by its own pace, several by what they get done together."""
    comparison = row.against_baseline
    if row.concurrency == 1:
        return row.figures.decoding_tokens_per_second or 0, comparison.decoding if comparison else None
    return row.figures.overall_tokens_per_second or 0, comparison.overall if comparison else None
