"""Earlier replies, for lookup to guess from. Agents write much the same again and again.

A reply's speed shows how well it was guessed, and so would tell one caller about another's text. So only the
requests of one tenant with the same `cache_salt` share a memory, and those with no salt have none.
"""

from array import array
from collections import OrderedDict
from collections.abc import Sequence

from foredraft.cluster.api.tenants import CALLER
from foredraft.decoding.drafter.lookup import BOUNDARY
from foredraft.decoding.drafter.ngrams import NGRAM_LENGTHS

MAX_TOKENS_PER_SALT = 8192  # Each request takes them to the drafter.
MAX_SALTS = 1024  # So all of it is 32 MB at most.


class ReplyMemory:
    """One replica's earlier replies. It forgets a salt's oldest tokens first, and the salt that is longest unused."""

    def __init__(self) -> None:
        # By the tenant's name and the salt. The longest unused is first.
        self._by_salt: OrderedDict[tuple[str, str], array[int]] = OrderedDict()

    def remember(self, cache_salt: str, prompt: Sequence[int], output: Sequence[int]) -> None:
        """Keep a reply. `cache_salt` is as the caller gave it, here and below."""
        if not cache_salt or not output:
            return
        # With the end of the prompt in front, the first token is found like any other.
        reply, key = array("i", [*prompt[-NGRAM_LENGTHS[0] :], *output, BOUNDARY]), (CALLER.get().name, cache_salt)
        self._by_salt[key] = (reply + self._by_salt.pop(key, array("i")))[:MAX_TOKENS_PER_SALT]
        if len(self._by_salt) > MAX_SALTS:
            self._by_salt.popitem(last=False)

    def recall(self, cache_salt: str) -> tuple[int, ...]:
        """The replies under this salt, newest first, as `Request.memory` takes them."""
        return tuple(self._by_salt.get((CALLER.get().name, cache_salt), ()))
