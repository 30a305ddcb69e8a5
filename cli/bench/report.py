"""Where the results go."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from foredraft.cli.bench.comparison import summarize
from foredraft.cli.bench.errors import BenchError
from foredraft.cli.bench.plan import Plan
from foredraft.cli.bench.records import Batch
from foredraft.cli.bench.table import print_tables
from foredraft.cli.files import writing
from foredraft.cli.terminal import note


def check_outputs(json_path: Path | None, plot_path: Path | None, prompts_path: Path | None) -> None:
    """Better to fail now than after the run. It leaves every file as it was."""
    if plot_path and plot_path.suffix.lower() not in (".png", ".svg"):
        raise BenchError(f"--plot must end in .png or .svg, not {plot_path}")
    if plot_path and find_spec("matplotlib") is None:
        raise BenchError("--plot needs matplotlib: pip install 'foredraft[plot]'")
    files = [os.path.realpath(path) for path in (json_path, plot_path, prompts_path) if path]
    if len(set(files)) < len(files):
        raise BenchError("--json, --plot and --prompts must be different files")
    for path in filter(None, (json_path, plot_path)):
        with writing(path):
            existed = os.path.lexists(path)
            path.open("a").close()
            if not existed:
                path.unlink()


def report(plan: Plan, batches: Sequence[Batch], json_path: Path | None, plot_path: Path | None) -> None:
    sides = [side.name for side in plan.sides]
    rows = summarize(batches, sides)
    complete = len(batches) == len(plan.turns())
    try:
        if json_path:
            results = {
                "version": version("foredraft"),
                "complete": complete,
                "settings": asdict(plan),
                "rows": [asdict(row) for row in rows],
                "batches": [asdict(batch) for batch in batches],
            }
            with writing(json_path):
                json_path.write_text(json.dumps(results) + "\n")
        if plot_path:
            from foredraft.cli.bench.plot import save_plot

            with writing(plot_path):
                save_plot(rows, sides, plot_path)
    finally:  # A full disk does not cost the table, nor a closed pipe the files.
        print_tables(rows)
    if not complete:
        note(f"cut short: these figures cover {len(batches)} of {len(plan.turns())} turns")
    flattered = {row.side for row in rows if row.figures.cached_share and not plan.cached_prompts}
    for side in sorted(flattered):
        note(f"warning: side {side} found prompts in its cache; give it cache_prompt=false or cache_salt=fresh")
