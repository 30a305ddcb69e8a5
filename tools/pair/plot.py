"""The results as a picture: a panel for each figure and each top-k, with a line for each rule."""

from collections.abc import Callable, Sequence
from itertools import cycle
from pathlib import Path, PurePath

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from foredraft.tools.pair.figures import Row
from foredraft.tools.pair.intervals import Estimate
from foredraft.tools.pair.plan import BASELINE, Plan
from foredraft.tools.plot_style import COLORS, STYLE
from foredraft.tools.terminal import label

_ACCEPTANCE = "share of proposals accepted"
_MEASURES: dict[str, Callable[[Row], Estimate | None]] = {
    _ACCEPTANCE: lambda row: row.kept_share,
    "expected speed-up, best serial window": lambda row: Estimate(row.speedup, None, None),
    "log-likelihood per token, against exact": lambda row: row.logprob_change,
    "share of Python replies that are valid": lambda row: row.python.share if row.python else None,
}


def save_plot(plan: Plan, rows: Sequence[Row], path: Path) -> None:
    titles = [title for title, measure in _MEASURES.items() if any(map(measure, rows))]
    colors = dict(zip(plan.rules, cycle(COLORS)))
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(3.7 * len(titles), 1 + 2.9 * len(plan.top_ks)), dpi=130, layout="constrained")
        grid = figure.subplots(len(plan.top_ks), len(titles), sharey="col", squeeze=False)
        for top_k, line in zip(plan.top_ks, grid, strict=True):
            shown = [row for row in rows if row.setting.top_k == top_k or not row.setting.temperature]
            line[0].set_ylabel(f"top-k {top_k}" if top_k else "no top-k", weight="bold")
            for title, axes in zip(titles, line, strict=True):
                _draw_panel(axes, title, shown, plan, colors)
        handles = [Line2D([], [], color=color, marker="o", label=label(rule)) for rule, color in colors.items()]
        handles.append(Line2D([], [], color="black", marker="_", markersize=9, linestyle="", label="theory"))
        handles.append(Line2D([], [], color="black", linestyle=":", label=f"overlap, on {BASELINE}'s text"))
        figure.legend(handles=handles, loc="outside lower center", ncols=min(len(handles), 8), frameon=False)
        names = (PurePath(name).name or name for name in (plan.drafter, plan.target))
        figure.suptitle(label("{} drafting for {}, with 95% intervals".format(*names)))
        figure.savefig(path)


def _draw_panel(axes: Axes, title: str, rows: Sequence[Row], plan: Plan, colors: dict[str, str]) -> None:
    """Temperatures are evenly spaced, and the rules stand a little apart so that their intervals can be seen."""
    for index, (rule, color) in enumerate(colors.items()):
        shift = 0.4 * ((index + 0.5) / len(colors) - 0.5)
        placed = [(plan.temperatures.index(r.setting.temperature) + shift, r) for r in rows if r.setting.rule == rule]
        points = [(x, estimate) for x, row in placed if (estimate := _MEASURES[title](row))]
        axes.plot([x for x, _ in points], [e.value for _, e in points], "o-", color=color, markersize=4, linewidth=1.3)
        for x, estimate in points:
            if estimate.low is not None and estimate.high is not None:
                axes.vlines(x, estimate.low, estimate.high, color=color, linewidth=1, alpha=0.6)
        if title == _ACCEPTANCE:
            theory = {x: row.theory for x, row in placed if row.theory is not None}
            axes.plot(list(theory), list(theory.values()), "_", color="black", markersize=9)
            overlap = {x: row.overlap for x, row in placed if row.overlap is not None and rule == BASELINE}
            axes.plot(list(overlap), list(overlap.values()), ":", color="black", linewidth=1.2)
    if title.startswith("share"):
        axes.set_ylim(-0.03, 1.03)
    axes.set_xticks(range(len(plan.temperatures)), [f"{temperature:g}" for temperature in plan.temperatures])
    axes.set_xlabel("temperature")
    axes.set_title(title, fontsize=10)
    axes.grid(axis="y")
