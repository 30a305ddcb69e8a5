"""An endpoint's audit on the terminal and as JSON."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from foredraft.tools.audit import formats
from foredraft.tools.audit.causes import Effect, describe
from foredraft.tools.audit.evidence import MISS_RATE
from foredraft.tools.audit.judge import Finding
from foredraft.tools.audit.samples import Failure, FormatSample, Header, Record, Sample
from foredraft.tools.files import save_report
from foredraft.tools.terminal import label


def report(finding: Finding, header: Header, records: Sequence[Record], target: str, json_path: Path | None) -> None:
    samples = [record for record in records if isinstance(record, Sample)]
    checks = [record for record in records if isinstance(record, FormatSample)]
    tallies = {kind: formats.tally(check for check in checks if check.kind == kind) for kind in ("json", "tool")}
    failures = [record.cause for record in records if isinstance(record, Failure)]
    tokens = sum(sample.completion_tokens or 0 for sample in samples)
    omitted = sorted({name for sample in samples for name in sample.omitted})

    print(label(f"{finding.verdict.name.lower()}: {header.url} against {target}"))
    rows = [
        *_verdict_rows(finding, omitted),
        ("replies", f"{finding.replies}, of {tokens} tokens; {finding.unsure_replies} not surely re-tokenised"),
        *((f"temperature {effect.temperature:g}", _effect(effect)) for effect in finding.effects),
        *_power_rows(finding),
        ("JSON replies", _tally(tallies["json"])),
        ("tool calls", _tally(tallies["tool"])),
        ("failures", f"{len(failures)}; the first: {failures[0]}" if failures else ""),
    ]
    for name, text in rows:
        if text:
            print(f"  {name:<16} {label(text)}")

    if json_path:
        cause = finding.cause and asdict(finding.cause) | {"description": describe(finding.cause)}
        result = asdict(replace(finding, ruled_out={})) | {
            "verdict": finding.verdict.name.lower(),
            "cause": cause,
            "reasons": [finding.doubt] if finding.doubt else [cause["description"]] if cause else [],
            "cheats": [asdict(cheat) | {"ruled_out": out} for cheat, out in finding.ruled_out.items()],
            "tokens": tokens,
            "omitted_settings": omitted,
            "json_replies": asdict(tallies["json"]),
            "tool_calls": asdict(tallies["tool"]),
            "failures": failures,
        }
        del result["doubt"], result["ruled_out"]
        about = {"url": header.url, "model": header.model, "target": target}
        save_report(json_path, "endpoint-audit", about | result, indent=2)


def _verdict_rows(finding: Finding, omitted: Sequence[str]) -> Iterator[tuple[str, str]]:
    yield "p-value", f"{finding.p_value:.2g}, against a level of {finding.level:g}"
    if cause := finding.cause:
        unsent = f"; the requests left {cause.kind} to the endpoint's default" if cause.kind in omitted else ""
        yield "looks like" if finding.doubt else "likely cause", describe(cause) + unsent
    if finding.doubt:
        yield "but", finding.doubt


def _power_rows(finding: Finding) -> Iterator[tuple[str, str]]:
    if finding.cause:
        return
    for name, wanted in ((f"ruled out ({1 - MISS_RATE:.0%})", True), ("not ruled out", False)):
        for greedy, arm in ((True, "greedy"), (False, "sampled")):
            if cheats := [str(c) for c, out in finding.ruled_out.items() if (out, c.greedy) == (wanted, greedy)]:
                yield name, f"{arm}: {', '.join(cheats)}"
                name = ""


def _effect(effect: Effect) -> str:
    error = "" if effect.excess_error is None else f" ± {1.96 * effect.excess_error:.3f}"
    return (
        f"{effect.words} words, {effect.excess:+.3f}{error} nats of surprise each; "
        f"{effect.off_top:.1%} not the best ({effect.expected_off_top:.1%} expected); worst rank {effect.worst_rank}"
    )


def _tally(tally: formats.Tally) -> str:
    parts = [] if tally.share is None else [f"{tally.valid} of {tally.valid + tally.invalid} valid ({tally.share:.0%})"]
    rest = {"cut short": tally.cut_short, "with no call": tally.no_call, f"refused: {tally.refusal}": tally.refused}
    return ", ".join(parts + [f"{count} {what}" for what, count in rest.items() if count])
