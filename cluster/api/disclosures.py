"""What an audit cannot check, and so shows: all that the receipt's server chose or claims by itself."""

from collections.abc import Iterator
from dataclasses import asdict

from foredraft.cluster.api.receipts import Identity, Receipt
from foredraft.cluster.api.verdicts import Comparison
from foredraft.decoding.request import Sampling
from foredraft.text.repositories.names import at_revision

_NEUTRAL = asdict(Sampling())


def disclosures(receipt: Receipt, comparison: Comparison, own: Identity) -> Iterator[str]:
    """A line for each such choice or claim. A receipt's words are quoted and cut short."""
    issued, named = receipt.issued, receipt.issued.identity
    if own.target not in (named.target, at_revision(named.target, named.revision)):
        yield f"the receipt names the model {named.target!r:.200}; its tokens were held to {own.target!r}"
    if named.revision and named.revision != own.revision:
        yield f"the receipt names the revision {named.revision!r:.70}; this server has {own.revision or 'no hub model'}"
    if named.adapter or own.adapter:
        yield f"the receipt names the adapter {named.adapter or None!r:.200}; this server has {own.adapter or None!r}"
    if named.served_model_name:
        yield f"its server offered that model under the name {named.served_model_name!r:.200}"
    if not comparison.same_fingerprint:
        yield f"the receipt names another fingerprint, {issued.fingerprint!r:.70}"

    # A default such as a top-k fits any request that leaves it unset.
    chosen = [
        f"{name} {value}" for name, value in receipt.defaults.items() if name == "seed" or value != _NEUTRAL.get(name)
    ]
    if issued.max_tokens != receipt.query.max_tokens:
        chosen.append(f"max_tokens {issued.max_tokens}")
    yield f"left to the server that wrote it: {', '.join(chosen) or 'nothing'}"

    if receipt.resumed_tokens or receipt.query.resume:
        yield (
            f"the reply was resumed after {receipt.resumed_tokens} tokens; "
            "its first server may have chosen the seed and the date"
        )
    if receipt.http_route:
        yield (
            f"it came from {receipt.http_route!r:.40}, where the server writes all of a receipt: "
            "compare its request and its text with your own"
        )
