"""Going on with a reply that another replica began. What the caller brings is as untrusted as the rest of a query."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

from foredraft.actors.reports import TargetInfo
from foredraft.cluster.api.checks import check_token_ids
from foredraft.cluster.api.query import Progress, Query, Resume
from foredraft.decoding.errors import ForedraftError, InvalidRequestError
from foredraft.decoding.request import Request, Sampling


class ChangedModelError(ForedraftError):
    """A call is for another model than this server's: one that it expects, or that began its reply or its receipt."""


def request_digest(request: Request) -> str:
    """Hash what decides the text besides the model: the prompt's ids, the settings and the grammar.

    That covers what a fingerprint does not: the work of the tokenizer, the chat template and the generation config.
    """
    # Neutral settings are left out, so that a version with one more setting resumes the replies of this one.
    settings = sorted(vars(request.sampling).items() - vars(Sampling()).items())
    parts = (request.prompt, settings, sorted(request.end_tokens), request.min_tokens, request.grammar)
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def is_own_fingerprint(fingerprint: str, info: TargetInfo) -> bool:
    """Whether it names this server's bits, as this release does or as an earlier one did."""
    return fingerprint == info.fingerprint or fingerprint in info.former_fingerprints


def check_expected(fingerprint: str, info: TargetInfo) -> None:
    if fingerprint and not is_own_fingerprint(fingerprint, info):
        raise ChangedModelError(
            f"the fingerprint {fingerprint[:64]!r} is expected, and this server has {info.fingerprint!r}"
        )


def check_resumable(query: Query, resume: Resume, info: TargetInfo) -> None:
    """Refuse, before any tokenising, a reply that this server could not go on with."""
    if "seed" not in query.sampling or not resume.fingerprint or not resume.request_digest:
        raise InvalidRequestError("resume needs the seed, the fingerprint and the request_digest of the first message")
    if not is_own_fingerprint(resume.fingerprint, info):
        raise ChangedModelError(
            f"the reply cannot be resumed: it began under the fingerprint {resume.fingerprint[:64]!r}, "
            f"and this server has {info.fingerprint!r}"
        )


def resumed(requests: Sequence[Request], resume: Resume, vocab_size: int) -> list[Request]:
    """The requests of the choices that are not finished, each with its output so far."""
    if resume.request_digest != request_digest(requests[0]):
        raise ChangedModelError("the reply cannot be resumed: here the request comes to other prompt ids or settings")
    if stray := resume.choices.keys() - range(len(requests)):
        raise InvalidRequestError(f"resume has choice {min(stray)}, but n is {len(requests)}")
    unfinished = []
    for request in requests:
        progress = resume.choices.get(request.choice, Progress())
        if not progress.finished:
            unfinished.append(_continued(request, progress, vocab_size))
    if not unfinished:
        raise InvalidRequestError("resume has no choice that is not finished")
    return unfinished


def _continued(request: Request, progress: Progress, vocab_size: int) -> Request:
    name, tokens = f"choice {request.choice} of resume", progress.token_ids
    check_token_ids(name, tokens, vocab_size)
    if len(progress.origins) != len(tokens):
        raise InvalidRequestError(f"{name} has {len(tokens)} tokens but {len(progress.origins)} origins")
    if len(tokens) >= request.max_tokens:
        raise InvalidRequestError(f"{name} has {len(tokens)} tokens, and here the reply ends at {request.max_tokens}")
    if not request.end_tokens.isdisjoint(tokens):
        raise InvalidRequestError(f"{name} has a token that would have ended it")
    return replace(request, output=tokens)
