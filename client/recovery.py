"""Outliving a replica: when to call again, and with what. There is no I/O here, so both clients share it."""

import copy
import logging
import random
import time
from collections import defaultdict
from dataclasses import dataclass

import grpc

from foredraft.client.errors import ClientError, OverloadedError, UnavailableError, is_from_no_server, typed_error
from foredraft.client.receipts import complete
from foredraft.protos import decoder_pb2 as pb

logger = logging.getLogger(__name__)

FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.1, 5.0


@dataclass
class Peer:
    """What the calls of one client share."""

    address: str
    timeout: float | None
    retry_seconds: float
    reached: bool = False  # Until a server has answered, a failure to connect is more likely a wrong address.
    closed: bool = False


class Attempts:
    """The attempts of one call."""

    def __init__(self, peer: Peer) -> None:
        self._peer = peer
        self._deadline = None if peer.timeout is None else time.monotonic() + peer.timeout
        self._give_up_at: float | None = None  # Set during an outage.
        self._pause = FIRST_PAUSE_SECONDS

    @property
    def timeout(self) -> float | None:
        """The seconds that are left for the next attempt."""
        return None if self._deadline is None else max(self._deadline - time.monotonic(), 0)

    def answered(self) -> None:
        self._peer.reached, self._give_up_at, self._pause = True, None, FIRST_PAUSE_SECONDS

    def pause_after(self, failure: grpc.RpcError) -> float:
        """Seconds to wait before the next attempt. If there is to be none, raises the typed error."""
        peer, now = self._peer, time.monotonic()
        error = typed_error(failure, peer.address)
        peer.reached = peer.reached or not is_from_no_server(failure)
        pause = self._pause * random.uniform(0.5, 1)  # Or all the streams of a lost replica would come back at once.
        give_up_at = now + peer.retry_seconds if self._give_up_at is None else self._give_up_at
        if not self._may_pass(error) or now + pause >= min(give_up_at, self._deadline or give_up_at):
            raise error from None
        if self._give_up_at is None:
            logger.warning("%s; trying again for up to %g s", error, peer.retry_seconds)
        self._give_up_at, self._pause = give_up_at, min(2 * self._pause, LONGEST_PAUSE_SECONDS)
        return pause

    def _may_pass(self, error: ClientError) -> bool:
        if isinstance(error, OverloadedError):  # A new call is told at once. One that lost its replica waits for room.
            return self._give_up_at is not None
        return isinstance(error, UnavailableError) and self._peer.reached and not self._peer.closed


class Bookmark:
    """How far a stream has come."""

    def __init__(self, request: pb.GenerateRequest) -> None:
        self._request = copy.deepcopy(request)
        self._asked = self._last_sent = request
        self._choices: dict[int, pb.Progress] = {}
        self._pieces: defaultdict[int, list[pb.GenerateResponse]] = defaultdict(list)  # Kept only for a receipt.

    def next_request(self) -> pb.GenerateRequest:
        """The request for just the rest."""
        self._last_sent = copy.deepcopy(self._request)
        return self._last_sent

    @property
    def finished(self) -> bool:
        choices = (self._request.n or 1) * (1 + len(self._request.more_prompts))
        return sum(choice.finished for choice in self._choices.values()) == choices

    def advance(self, message: pb.GenerateResponse) -> None:
        """Records a message, and completes its receipt if it has one."""
        resume = self._request.resume
        if not self._choices:
            self._pin_servers_choices(message)
            resume.fingerprint, resume.request_digest = message.fingerprint, message.request_digest
        if message.index not in self._choices:
            self._choices[message.index] = resume.choices.add(index=message.index)
        choice = self._choices[message.index]
        choice.token_ids.extend(message.token_ids)
        choice.origins.extend(message.origins)
        choice.finished = message.finish_reason != pb.FINISH_REASON_UNSPECIFIED
        if self._asked.receipt:
            self._pieces[message.index].append(message)
        if self._asked.receipt and message.HasField("receipt"):
            # A signature covers the request that its signer got, in which a resumed call has named the seed.
            request = self._last_sent if message.receipt.signature else self._asked
            complete(request, self._pieces[message.index], choice)

    def _pin_servers_choices(self, first: pb.GenerateResponse) -> None:
        """Puts the server's seed and date into the request, but never over the caller's, which a receipt must hold."""
        request = self._request
        if not request.sampling.HasField("seed"):
            request.sampling.seed = first.seed
        if first.date and request.HasField("chat") and not request.chat.date:
            request.chat.date = first.date
