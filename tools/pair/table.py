"""The results on the terminal."""

from collections.abc import Callable, Sequence
from itertools import groupby

from rich.table import Table
from rich.text import Text

from foredraft.tools.pair.figures import Row
from foredraft.tools.pair.intervals import Estimate
from foredraft.tools.pair.plan import BASELINE
from foredraft.tools.pair.records import Costs, Results
from foredraft.tools.tables import ABSENT, empty_table, filled_headers, wide_console
from foredraft.tools.terminal import label


def print_tables(results: Results, rows: Sequence[Row]) -> None:
    console, plan = wide_console(), results.plan
    prompts = len({reply.prompt for reply in results.replies})
    console.print(Text(label(f"{plan.drafter} drafting for {plan.target}")))
    console.print(
        Text(f"Each row: {rows[0].replies} replies to {prompts} prompts, of at most {plan.max_tokens} tokens.")
    )
    console.print(Text(f"Brackets hold 95% intervals.\n{label(_costs(results.costs))}"))
    for title, cells in (("Acceptance, and expected speed in the serial mode", _gains), ("The text", _losses)):
        console.print(Text(f"\n{title}", style="bold"))
        console.print(_table(rows, cells))


def _costs(costs: Costs) -> str:
    timed = ", ".join(f"{rows}: {seconds * 1000:.1f}" for rows, seconds in costs.target.items() if rows <= 12)
    step = f"; a draft step {min(costs.drafter.values()) * 1000:.1f}" if costs.drafter else ""
    return f"Milliseconds on {costs.hardware}. A pass by its rows, {timed}{step}."


def _table(rows: Sequence[Row], cells: Callable[[Row], dict[str, str]]) -> Table:
    headers = filled_headers([cells(row) for row in rows])
    table = empty_table(("T", "top-k", "rule"), headers)
    for (temperature, top_k), group in groupby(rows, lambda row: (row.setting.temperature, row.setting.top_k)):
        for position, row in enumerate(group):
            sampling = ("", "") if position else (f"{temperature:g}", str(top_k or "off"))
            line = cells(row)
            table.add_row(*map(Text, (*sampling, label(row.setting.rule), *(line[header] for header in headers))))
    return table


def _gains(row: Row) -> dict[str, str]:
    proposed = 100 * row.proposals_judged / row.tokens
    return {
        "tokens": str(row.tokens),
        "proposed %": ABSENT if proposed == 100 else f"{proposed:.0f}",
        "accepted %": _estimate(row.kept_share, 100, ".0f"),
        "theory %": ABSENT if row.theory is None else f"{100 * row.theory:.0f}",
        "overlap %": ABSENT if row.overlap is None else f"{100 * row.overlap:.0f}",
        "best\nwindow": str(row.best_window or "none"),
        "tokens\n/pass": f"{row.tokens_per_pass:.2f}",
        "speed-up": f"{row.speedup:.2f}x",
    }


def _losses(row: Row) -> dict[str, str]:
    python = row.python
    against_baseline = {
        "changed\ntokens %": _estimate(row.changed, 100, ".0f"),
        "identical\nreplies": f"{row.identical_replies}/{row.replies}",
        "log-likelihood\nagainst exact": _estimate(row.logprob_change, 1, "+.2f"),
    }
    return (dict.fromkeys(against_baseline, ABSENT) if row.setting.rule == BASELINE else against_baseline) | {
        "log-likelihood\nper token": f"{row.logprob.value:.2f}",
        "valid\nPython %": _estimate(python.share if python else None, 100, ".0f"),
        "cut\nshort": f"{python.cut_short}/{python.replies}" if python else ABSENT,
    }


def _estimate(estimate: Estimate | None, scale: float, spec: str) -> str:
    if estimate is None:
        return ABSENT
    value = format(estimate.value * scale, spec)
    if estimate.low is None or estimate.high is None:
        return value
    return f"{value} [{estimate.low * scale:{spec}}, {estimate.high * scale:{spec}}]"
