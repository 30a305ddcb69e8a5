"""An engine that plays back given tokens, for testing what stands in front of the real one."""

import asyncio
from contextlib import aclosing, contextmanager
from itertools import cycle, islice
from types import SimpleNamespace

from foredraft.cluster.api.choice import join
from foredraft.cluster.api.query import Query
from foredraft.cluster.api.service import Service
from foredraft.cluster.config import Config
from foredraft.decoding.output import Delta, Finish, Logprobs, Origin, Stats, Token
from foredraft.decoding.request import SAMPLING_OPTIONS


class ScriptedEngine:
    """Like the real one, it ends a request at an end token or at `max_tokens`; it repeats a script that has neither.

    `script` is a list of ids, or a function from a request to one. `sizes` are the deltas' lengths, in a cycle.
    A prompt to be scored is its own script. Each delta is one pass: accepted drafts, then the target's correction.
    """

    def __init__(self, script, sizes=(3,), vocab_size=320, context_length=512):
        self.script = script
        self.sizes = sizes
        self.info = SimpleNamespace(
            vocab_size=vocab_size,
            context_length=context_length,
            fingerprint="fp-scripted",
            former_fingerprints=("fp-former",),
            sampler_version=1,
            invariant=True,
            device="cpu",
            dtype="float32",
            kernels="scripted",
        )
        self.refusal = None  # Raised by `check_room`.
        self.failure = None  # Raised after the first delta.
        self.hangs = False  # Yields nothing after the first delta, until cancelled.
        self.turns = None  # A threading.Semaphore, of which each delta after the first takes one.
        self.requests = []
        self.live = set()
        self.cancelled = []

    def check_room(self, count):
        if self.refusal:
            raise self.refusal

    @contextmanager
    def reserve(self, places):
        self.check_room(places)
        yield

    def complete(self, request_id):
        self.live.remove(request_id)
        self.cancelled.append(request_id)

    async def generate(self, requests, reservation=None):
        self.requests += requests
        streams = {request.id: self._deltas(request) for request in requests}
        self.live |= streams.keys()
        try:
            while live := [request_id for request_id in streams if request_id in self.live]:
                for request_id in live:
                    delta = next(streams[request_id])
                    if delta.last:
                        self.live.remove(request_id)
                    yield delta
                    if self.failure:
                        raise self.failure
                    if self.turns and not delta.last:
                        await asyncio.to_thread(self.turns.acquire, timeout=60)
                    await (asyncio.Event().wait() if self.hangs else asyncio.sleep(0))
        finally:
            for request_id in self.live & streams.keys():
                self.complete(request_id)

    def _deltas(self, request):
        script = request.claim.tokens if request.claim and request.logprobs is not None else self.script
        ids = cycle(script(request) if callable(script) else script)
        length, drafted = len(request.output), 0
        ids = islice(ids, length, None)
        for passes, size in enumerate(cycle(self.sizes), start=1):
            tokens, finish = [], None
            while len(tokens) < size and finish is None:
                token, length = next(ids), length + 1
                origin = Origin.ACCEPTED if len(tokens) < size - 1 else Origin.CORRECTED
                tokens.append(Token(token, origin, self._logprobs(request, token, length)))
                if token in request.end_tokens:
                    finish = Finish.STOP
                elif length == request.max_tokens:
                    finish = Finish.LENGTH
            drafted += size
            yield Delta(request.id, tuple(tokens), Stats(target_passes=passes, drafted_tokens=drafted), finish)

    def _logprobs(self, request, token, length):
        """The n-th token has logprob -n/8, and each id after it one less."""
        if request.logprobs is None:
            return None
        top = (((token + rank) % self.info.vocab_size, -length / 8 - rank) for rank in range(request.logprobs))
        return Logprobs(-length / 8, tuple(top))


def query(input, **options):
    """A `Query` whose sampling options are given beside the others, as a caller gives them."""
    sampling = {name: options.pop(name) for name in SAMPLING_OPTIONS if name in options}
    return Query(input, sampling=sampling, **options)


async def answer_of(service, query):
    """One whole chunk for each choice, in order."""
    async with service.open(query) as reply, aclosing(reply.chunks()) as stream:
        chunks = [chunk async for chunk in stream]
    return [join([chunk for chunk in chunks if chunk.index == index]) for index in reply.indexes]


def scripted_service(tokenizer, script, sizes=(3,), context_length=512, **settings):
    """A string as `script` is said and followed by an EOS."""
    if isinstance(script, str):
        script = [*tokenizer.encode(script), min(tokenizer.eos_ids)]
    engine = ScriptedEngine(script, sizes, tokenizer.size, context_length)
    return Service(Config(**{"target": "tiny", "drafter": "tinier"} | settings), tokenizer, engine)
