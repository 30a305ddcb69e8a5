"""Where the results go."""

from dataclasses import asdict
from pathlib import Path

from foredraft.tools.files import save_report, writing
from foredraft.tools.pair.figures import summarize
from foredraft.tools.pair.records import Results
from foredraft.tools.pair.table import print_tables
from foredraft.tools.terminal import note


def report(results: Results, json_path: Path | None, plot_path: Path | None) -> None:
    rows = summarize(results)
    try:
        if json_path:
            derived = {"complete": results.complete, "rows": list(map(asdict, rows))}
            save_report(json_path, "pair", derived | asdict(results))
        if plot_path:
            from foredraft.tools.pair.plot import save_plot

            with writing(plot_path):
                save_plot(results.plan, rows, plot_path)
    finally:  # A full disk does not cost the tables, nor a closed pipe the files.
        print_tables(results, rows)
    if not results.complete:
        planned = len(results.plan.prompts) * results.plan.repeats
        note(f"cut short: each row has {rows[0].replies} of its {planned} replies")
