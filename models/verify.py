"""A pass of the target: run the jobs, and judge their proposals."""

import numpy as np

from foredraft.decoding.job import Job, Verdict
from foredraft.decoding.output import Origin, Token
from foredraft.models.rules import decide
from foredraft.models.runner import Runner, split_outputs
from foredraft.models.sampling import DeadEndError, logprobs


def verify(runner: Runner, jobs: list[Job]) -> list[Verdict]:
    outputs = iter(split_outputs(runner, [segment for job in jobs for segment in job.segments]))
    return [_judge(job, next(outputs), {key: next(outputs) for key in job.forks}) for job in jobs]


def _judge(job: Job, rows: np.ndarray, forks: dict[tuple[int, int], np.ndarray]) -> Verdict:
    sequence, request = job.sequence, job.sequence.request
    tokens: list[Token] = []
    remaining, proposals = list(rows), job.window.line.copy()
    while remaining:
        raw = remaining.pop(0)
        try:
            field = sequence.sampler.field(raw, sequence.tokens, [token.id for token in tokens])
        except DeadEndError as error:
            return tokens or str(error)  # What came before is delivered first; the next pass fails at once.
        token = pick = field.pick()
        origin = Origin.ALONE
        if proposals:
            proposal = proposals.pop(0)
            token = decide(request.speculation.rule, field, proposal, pick)
            origin = Origin.ACCEPTED if token == pick else Origin.RELAXED
            if token != proposal.token:  # The line ends here, but a runner-up's row may give one more token.
                remaining, proposals = list(forks.get((len(tokens), token), ())), []
                origin = Origin.ACCEPTED if remaining else Origin.CORRECTED
        wanted = request.logprobs
        tokens.append(Token(token, origin, None if wanted is None else logprobs(raw, token, wanted)))
    return tokens
