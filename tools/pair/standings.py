"""A ranking of drafters, on the terminal and as a report."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from rich.text import Text

from foredraft.tools.files import save_report
from foredraft.tools.pair.ranking import Contest, Standing
from foredraft.tools.tables import empty_table, wide_console
from foredraft.tools.terminal import label


def report(contest: Contest, standings: Sequence[Standing], shares_device: bool, json_path: Path | None) -> None:
    """Print and save the standings. The fastest comes first, by the geometric mean of its speed-ups."""
    ranked = sorted(standings, key=lambda standing: standing.speedup, reverse=True)
    try:
        if json_path:
            fields = {"plan": asdict(contest), "shares_device": shares_device, "standings": list(map(asdict, ranked))}
            save_report(json_path, "ranking", fields)
    finally:
        _print(contest, ranked, shares_device)


def _print(contest: Contest, ranked: Sequence[Standing], shares_device: bool) -> None:
    console = wide_console()
    place = "the target's device" if shares_device else "a GPU of its own"
    console.print(Text(label(f"Drafters for {contest.target}, each on {place}")))
    console.print(
        Text(f"Prompts: {len(contest.prompts)}, one at a time, for at most {contest.max_tokens} tokens each.\n")
    )
    table = empty_table(["drafter"], ("T", "speed-up", "tokens/s", "tokens/pass"))
    for standing in ranked:
        for position, each in enumerate(standing.figures):
            cells = f"{each.temperature:g}", f"{each.speedup:.2f}", f"{each.tokens_per_second:.1f}"
            table.add_row(Text("" if position else label(standing.drafter)), *cells, f"{each.tokens_per_pass:.2f}")
    console.print(table)
    for standing in ranked:
        if standing.error:
            console.print(Text(label(f"{standing.drafter} cannot draft for it: {standing.error}")))
