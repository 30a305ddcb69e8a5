"""Where the results go."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from foredraft.tools.bench.comparison import summarize
from foredraft.tools.bench.plan import Plan
from foredraft.tools.bench.records import Batch
from foredraft.tools.bench.table import print_tables
from foredraft.tools.files import save_report, writing
from foredraft.tools.terminal import note


def report(plan: Plan, batches: Sequence[Batch], json_path: Path | None, plot_path: Path | None) -> None:
    sides = [side.name for side in plan.sides]
    rows = summarize(batches, sides)
    complete = len(batches) == len(plan.turns())
    try:
        if json_path:
            results = {
                "complete": complete,
                "plan": asdict(plan),
                "rows": [asdict(row) for row in rows],
                "batches": [asdict(batch) for batch in batches],
            }
            save_report(json_path, "bench", results)
        if plot_path:
            from foredraft.tools.bench.plot import save_plot

            with writing(plot_path):
                save_plot(rows, sides, plot_path)
    finally:  # A full disk does not cost the table, nor a closed pipe the files.
        print_tables(rows)
    if not complete:
        note(f"cut short: these figures cover {len(batches)} of {len(plan.turns())} turns")
    flattered = {row.side for row in rows if row.figures.cached_share and not plan.cached_prompts}
    for side in sorted(flattered):
        note(f"warning: side {side} found prompts in its cache; give it cache_prompt=false or cache_salt=fresh")
