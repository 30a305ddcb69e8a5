"""From the replies to one row of figures for each setting. docs/pair.md defines them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from foredraft.tools.pair import speed
from foredraft.tools.pair.code import is_python
from foredraft.tools.pair.intervals import Estimate, Ratio, share_of_replies
from foredraft.tools.pair.plan import BASELINE, Setting
from foredraft.tools.pair.prompts import asks_for_python
from foredraft.tools.pair.records import KEPT, Mark, Reply, Results


@dataclass(frozen=True)
class Python:
    replies: int
    valid: int  # They finished, and they parse.
    cut_short: int  # They reached `max_tokens`.
    share: Estimate


@dataclass(frozen=True)
class Row:
    setting: Setting
    replies: int
    tokens: int
    proposals_judged: int
    accepted_tokens: int  # Relaxed ones included, as the server counts.
    relaxed_tokens: int
    kept_share: Estimate | None  # None if a lookup never found anything.
    theory: float | None
    overlap: float | None

    best_window: int  # 0 if the target alone is the fastest.
    tokens_per_pass: float
    speedup: float
    speedup_by_window: dict[int, float]

    changed: Estimate
    identical_replies: int
    logprob: Estimate
    logprob_change: Estimate
    python: Python | None


def summarize(results: Results) -> list[Row]:
    groups = defaultdict(list)
    for reply in sorted(results.replies, key=lambda reply: (reply.prompt, reply.seed)):
        groups[reply.setting].append(reply)
    return [_row(results, groups[each], groups[replace(each, rule=BASELINE)]) for each in results.plan.settings()]


def _row(results: Results, replies: Sequence[Reply], baseline: Sequence[Reply]) -> Row:
    setting, plan = replies[0].setting, results.plan
    tokens, proposals = _marks(replies, "".join(Mark)), _marks(replies, KEPT + Mark.CORRECTED)
    kept, relaxed = _marks(replies, KEPT), _marks(replies, Mark.RELAXED)
    by_chance = setting.temperature > 0 and proposals.any()
    windows = {0: (1.0, 1.0)} | speed.by_window(replies, plan.max_tokens, results.costs)
    best = max(windows, key=lambda window: windows[window][1])
    return Row(
        setting=setting,
        replies=len(replies),
        tokens=int(tokens.sum()),
        proposals_judged=int(proposals.sum()),
        accepted_tokens=int(kept.sum()),
        relaxed_tokens=int(relaxed.sum()),
        kept_share=Ratio.of(kept, proposals).estimate(0, 1) if proposals.any() else None,
        theory=sum(reply.theory for reply in replies) / int(proposals.sum()) if by_chance else None,
        overlap=sum(reply.overlap for reply in replies) / int(proposals.sum()) if by_chance else None,
        best_window=best,
        tokens_per_pass=windows[best][0],
        speedup=windows[best][1],
        speedup_by_window={window: speedup for window, (_, speedup) in windows.items() if window},
        changed=Ratio.of(relaxed, tokens).estimate(0, 1),
        identical_replies=sum(a.token_ids == b.token_ids for a, b in zip(replies, baseline, strict=True)),
        logprob=_logprob(replies).estimate(most=0),
        logprob_change=_logprob(replies).minus(_logprob(baseline)).estimate(),
        python=_python([reply for reply in replies if asks_for_python(plan.prompts[reply.prompt])]),
    )


def _python(replies: Sequence[Reply]) -> Python | None:
    if not replies:
        return None
    valid = _by_prompt(replies, lambda reply: reply.stopped and is_python(reply.text))
    share = share_of_replies(valid, _by_prompt(replies, lambda _: 1))
    return Python(len(replies), int(valid.sum()), sum(not reply.stopped for reply in replies), share)


def _logprob(replies: Sequence[Reply]) -> Ratio:
    return Ratio.of(_by_prompt(replies, lambda reply: reply.logprob), _marks(replies, "".join(Mark)))


def _marks(replies: Sequence[Reply], marks: str) -> np.ndarray:
    return _by_prompt(replies, lambda reply: sum(map(reply.origins.count, marks)))


def _by_prompt(replies: Sequence[Reply], measure: Callable[[Reply], float]) -> np.ndarray:
    totals: defaultdict[int, float] = defaultdict(float)
    for reply in replies:
        totals[reply.prompt] += measure(reply)
    return np.array(list(totals.values()))
