"""A pass of the target: run the jobs, and judge their proposals."""

import numpy as np

from foredraft.decoding.output import Origin, Token
from foredraft.decoding.scheduler import Job, Verdict
from foredraft.models.rules import decide
from foredraft.models.runner import Runner, split_outputs
from foredraft.models.sampling import DeadEndError, logprobs


def verify(runner: Runner, jobs: list[Job]) -> list[Verdict]:
    return [_judge(job, rows) for job, rows in zip(jobs, split_outputs(runner, [j.segment for j in jobs]), strict=True)]


def _judge(job: Job, rows: np.ndarray) -> Verdict:
    sequence, request = job.sequence, job.sequence.request
    tokens: list[Token] = []
    for position, raw in enumerate(rows):
        try:
            field = sequence.sampler.field(raw, sequence.tokens, [token.id for token in tokens])
        except DeadEndError as error:
            return tokens or str(error)  # What came before is delivered first; the next pass fails at once.
        token = pick = field.pick()
        origin = Origin.ALONE
        if position < len(job.proposals):
            proposal = job.proposals[position]
            token = decide(request.speculation.rule, field, proposal, pick)
            origin = (
                Origin.CORRECTED if token != proposal.token else Origin.ACCEPTED if token == pick else Origin.RELAXED
            )
        tokens.append(
            Token(token, origin, None if request.logprobs is None else logprobs(raw, token, request.logprobs))
        )
        if origin == Origin.CORRECTED:
            break
    return tokens
