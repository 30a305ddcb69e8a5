"""A pass of the target: run the jobs, and judge their proposals."""

from collections.abc import Iterator, Sequence
from itertools import chain, repeat

from foredraft.decoding.output import Origin, Token
from foredraft.decoding.target.job import Job, Verdict
from foredraft.models.runner import Draw, Leaders, Output, Runner, run_pass
from foredraft.models.sampling.replay import replay
from foredraft.models.sampling.rules import decide
from foredraft.models.sampling.sampler import DeadEndError, logprobs


def verify(runner: Runner, jobs: list[Job]) -> list[Verdict]:
    segments = [segment for job in jobs for segment in job.segments]
    outputs = iter(run_pass(runner, segments, chain.from_iterable(map(_draws, jobs))))
    return [_judge(job, next(outputs), {key: next(outputs) for key in job.forks}) for job in jobs]


def _draws(job: Job) -> Iterator[Draw | None]:
    """One for each output. A row is judged only if the proposals before it were kept, so its text is known now."""
    sequence, request = job.sequence, job.sequence.request
    if request.logprobs is not None or request.speculation.needs_proposals or request.claim:  # More than a row's pick.
        return repeat(None, job.segment.outputs + len(job.forks))
    line = [guess.token for guess in job.window.proposals]
    paths = [line[:index] for index in range(job.segment.outputs)] + [[*line[:i], token] for i, token in job.forks]
    return (sequence.sampler.draw(sequence.tokens, path) for path in paths)


def _judge(job: Job, rows: Sequence[Output], forks: dict[tuple[int, int], Sequence[Output]]) -> Verdict:
    sequence, request = job.sequence, job.sequence.request
    if request.claim:
        return replay(job, rows)
    tokens: list[Token] = []
    remaining, proposals = list(rows), job.window.proposals.copy()
    while remaining:
        row, proposal = remaining.pop(0), proposals.pop(0) if proposals else None
        if isinstance(row, Leaders):
            token = pick = row.tokens[0]
            likelihoods = None
        else:
            try:
                field = sequence.sampler.field(row, sequence.tokens, [token.id for token in tokens])
            except DeadEndError as error:
                return tokens or str(error)  # What came before is delivered first; the next pass fails at once.
            pick = field.pick()
            token = decide(request.speculation.rule, field, proposal, pick) if proposal else pick
            likelihoods = None if request.logprobs is None else logprobs(row, token, request.logprobs)
        origin = Origin.ALONE
        if proposal:
            origin = Origin.ACCEPTED if token == pick else Origin.RELAXED
            if token != proposal.token:  # The line ends here, but a runner-up's row may give one more token.
                remaining, proposals = list(forks.get((len(tokens), token), ())), []
                origin = Origin.ACCEPTED if remaining else Origin.CORRECTED
        tokens.append(Token(token, origin, likelihoods))
    return tokens
