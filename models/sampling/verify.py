"""A pass of the target: run the jobs, and judge their proposals."""

from collections.abc import Callable, Sequence
from itertools import chain

from foredraft.decoding.errors import first_line
from foredraft.decoding.output import Logprobs, Origin, Token
from foredraft.decoding.protocol import Guess
from foredraft.decoding.target.job import Job, Verdict
from foredraft.models.runner import (
    MAX_DEVICE_LOGPROBS,
    Batch,
    Output,
    RowSampling,
    Runner,
    Summarized,
    TopTokens,
    run_by_segment,
)
from foredraft.models.sampling.replay import replay
from foredraft.models.sampling.rules import decide
from foredraft.models.sampling.sampler import DeadEndError, logprobs


def verify(runner: Runner, jobs: list[Job], meanwhile: Callable[[], None] = lambda: None) -> list[Verdict]:
    """Run one pass over all the jobs, and return each one's new tokens, or why its request failed."""
    segments = [segment for job in jobs for segment in job.segments]
    failures: dict[str, Exception] = {}  # By the request's id.
    samplings = chain.from_iterable(_row_samplings(job, failures) for job in jobs)
    outputs = iter(run_by_segment(runner, Batch(segments, samplings, meanwhile=meanwhile)))
    verdicts: list[Verdict] = []
    for job in jobs:  # Its outputs come in the order of `job.segments`: the proposals', then each runner-up's.
        rows = next(outputs)
        fork_rows = {fork: next(outputs)[0] for fork in job.forks}
        try:
            if failure := failures.get(job.sequence.request.id):
                raise failure
            verdicts.append(replay(job, rows) if job.sequence.request.claim else _judge(job, rows, fork_rows))
        except Exception as error:  # Only this request's sampler is in doubt, so the others go on.
            verdicts.append(f"sampling failed: {first_line(error)}")
    return verdicts


def _row_samplings(job: Job, failures: dict[str, Exception]) -> list[RowSampling | None]:
    """How a device is to sample each of the job's outputs, or None where the host needs the logits.

    A row is judged only if the proposals before it were kept, so its text, and with that its noise, is known now.
    The runner asks in mid-pass, so what a sampler raises is put in `failures`, and the pass goes on.
    """
    sequence, request = job.sequence, job.sequence.request
    on_host: list[RowSampling | None] = [None] * (job.segment.outputs + len(job.forks))
    if request.speculation.needs_proposals or request.claim or (request.logprobs or 0) > MAX_DEVICE_LOGPROBS:
        return on_host
    proposed = [guess.token for guess in job.window.proposals]
    paths = [proposed[:index] for index in range(job.segment.outputs)]
    paths += [[*proposed[:index], runner_up] for index, runner_up in job.forks]
    try:
        rows = [sequence.sampler.row_sampling(sequence.tokens, path) for path in paths]
    except Exception as error:
        failures[request.id] = error
        return on_host
    if request.logprobs is None:
        return rows
    return [row._replace(logprobs=request.logprobs) if row else None for row in rows]


def _judge(job: Job, rows: Sequence[Output], fork_rows: dict[tuple[int, int], Output]) -> Verdict:
    """Take a token from each row, up to the first proposal that is not kept.

    If what replaces that proposal is one of its runners-up, the runner-up's own row gives one token more.
    """
    proposals = job.window.proposals
    tokens: list[Token] = []
    try:
        for index, row in enumerate(rows):
            token = _next_token(job, row, tokens, proposals[index] if index < len(proposals) else None)
            if token.origin is not Origin.CORRECTED:
                tokens.append(token)
                continue
            fork_row = fork_rows.get((index, token.id))
            if fork_row is None:
                tokens.append(token)
            else:
                tokens.append(Token(token.id, Origin.ACCEPTED, token.logprobs))
                tokens.append(_next_token(job, fork_row, tokens, proposal=None))
            break
    except DeadEndError as error:
        return tokens or error.reason  # What came before is delivered first; the next pass fails at once.
    return tokens


def _next_token(job: Job, row: Output, earlier: list[Token], proposal: Guess | None) -> Token:
    """The token that `row` gives, after the `earlier` tokens of this pass."""
    sequence, request = job.sequence, job.sequence.request
    output = row.output if isinstance(row, Summarized) else row
    if isinstance(output, TopTokens):  # The device has sampled it, which it does only where the pick decides.
        token = pick = output.tokens[0]
    else:
        processed = sequence.sampler.process(output, sequence.tokens, [each.id for each in earlier])
        pick = processed.pick()
        token = decide(request.speculation.rule, processed, proposal, pick) if proposal else pick
    token_logprobs = None if request.logprobs is None else _logprobs(row, token, request.logprobs)

    if proposal is None:
        origin = Origin.ALONE
    elif token != proposal.token:
        origin = Origin.CORRECTED
    else:
        origin = Origin.ACCEPTED if token == pick else Origin.RELAXED
    return Token(token, origin, token_logprobs)


def _logprobs(row: Output, token: int, alternatives: int) -> Logprobs:
    if isinstance(row, TopTokens):
        raise TypeError("the device sampled a row without the logprobs that were asked of it")
    return row.logprobs(token) if isinstance(row, Summarized) else logprobs(row, token, alternatives)
