"""The pages of the KV cache: who holds which, and the prefix cache, which finds full ones again by their text."""

import hashlib
import sys
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from foredraft.decoding.batch import PAGE_SIZE, Segment, pages_for
from foredraft.decoding.sharing import Shared


class PagePool:
    """Counts references to the pages of one model. The keys and values themselves are the runner's.

    Every page is *held* (it has references), *idle* (it has none, but is in the prefix cache) or *free*.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        # The pool of what else a text needs in order to run: slots for its state, or pages for sliding layers.
        self.companion: PagePool | None = None
        self._references: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # Longest unused first.
        self._free = list(reversed(range(size)))
        self._page_by_digest: dict[bytes, int] = {}
        self._digest_by_page: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        """How many pages are held."""
        return len(self._references)

    @property
    def load(self) -> int:
        """How full it is, in pages: `used`, or as large a share as is held of its companion, if that is more."""
        if (companion := self.companion) is None:
            return self.used
        return max(self.used, companion.used * self.size // companion.size)

    @property
    def available(self) -> int:
        """How many pages `take` can give."""
        return len(self._free) + len(self._idle)

    def table(self, tokens: Sequence[int], salt: str, prompt: Sequence[int] = ()) -> "PageTable":
        """A table for a text that has no pages yet."""
        return PageTable(self, tokens, salt, prompt)

    def take(self) -> int:
        """A page to write to, with one reference. If none is free, the one that has been idle longest is evicted."""
        if self._free:
            page = self._free.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_by_digest[self._digest_by_page.pop(page)]
        self._references[page] = 1
        return page

    def hold(self, page: int) -> int:
        """Add a reference to a page that is held or idle, and return the page."""
        if page not in self._references:
            del self._idle[page]
        self._references[page] = self._references.get(page, 0) + 1
        return page

    def release(self, page: int) -> None:
        """Drop a reference."""
        self._references[page] -= 1
        if not self._references[page]:
            del self._references[page]
            if page in self._digest_by_page:
                self._idle[page] = None
            else:
                self._free.append(page)

    def publish(self, page: int, digest: bytes) -> None:
        """Enter a page into the prefix cache. It must be full of committed text, and never be written again."""
        if digest not in self._page_by_digest:
            self._page_by_digest[digest] = page
            self._digest_by_page[page] = digest

    def find(self, digest: bytes) -> int | None:
        """The page that was published under this digest, if it has not been evicted."""
        return self._page_by_digest.get(digest)

    def withdraw(self, digest: bytes) -> None:
        """Free the page that was published under this digest, if it is idle."""
        if (page := self.find(digest)) is not None and page in self._idle:
            del self._idle[page], self._page_by_digest[digest], self._digest_by_page[page]
            self._free.append(page)


class _Text(NamedTuple):
    """All that decides a text's digests."""

    salt: str
    tokens: tuple[int, ...]


class _PromptDigests:
    """The digests of a prompt's first 0, 1, ... full pages. The tables that share them add each as it is needed."""

    def __init__(self, prompt: _Text) -> None:
        self.full_pages = len(prompt.tokens) // PAGE_SIZE
        self.digests = [hashlib.blake2b(prompt.salt.encode(), person=b"salt").digest()]


_PROMPT_DIGESTS = Shared(_PromptDigests)


class PageTable:
    """The pages of one growing text: its block table.

    `HybridTable` adds the state of recurrent layers, and `SlidingTable` the pages of sliding ones.
    """

    def __init__(self, pool: PagePool, tokens: Sequence[int], salt: str, prompt: Sequence[int] = ()) -> None:
        """`tokens` start with `prompt`, which is hashed once for all the tables that have it."""
        self.pages: list[int] = []  # It holds a reference to each.
        self.computed = 0  # How many tokens, from the first on, have their keys and values in the pages.
        self._pool = pool
        self._tokens = tokens  # The owner's list, which only grows.
        self._prompt = _PROMPT_DIGESTS.get(salt, _Text(salt, tuple(prompt)))
        self._later_digests: list[bytes] = []  # They go on from the prompt's last.

    @property
    def pending(self) -> int:
        """How many tokens of the text are not computed yet."""
        return len(self._tokens) - self.computed

    def fits(self, length: int, spare: int = 0) -> bool:
        """Whether `reserve` would succeed, and leave `spare` pages."""
        return pages_for(length) - len(self.pages) + spare <= self._pool.available

    def reserve(self, length: int) -> bool:
        """Take the pages that `length` tokens need. Returns False, having taken none, if the pool has too few."""
        if not self.fits(length):
            return False
        self.pages += [self._pool.take() for _ in range(pages_for(length) - len(self.pages))]
        return True

    def reuse(self) -> int:
        """Take the next pages of the text from the prefix cache. Returns how many tokens need no computing now."""
        return self._skip(self._cached_pages())

    def chunk(self, most: int) -> int:
        """How many of the next `most` tokens of the text one segment should read."""
        return most

    @property
    def room_for_drafts(self) -> int:
        """How many more drafts could be rolled back, pages aside."""
        return sys.maxsize

    @property
    def room_for_branches(self) -> int:
        """The same for drafts that each need a page of their own."""
        return min(self._pool.available, self.room_for_drafts)

    def segment(self, known: Sequence[int], outputs: int, drafts: Sequence[int] = ()) -> Segment:
        """The segment that reads the next tokens of the text, and then some `drafts`. `advance` follows its pass."""
        return Segment([*known, *drafts], self.computed, self.pages, outputs)

    def branch(self, draft: Segment, path: Iterable[Segment | None] = ()) -> Segment:
        """Completes the segment of one draft off the text, which holds its last page. It ends adopted or dropped.

        It follows the `path` of earlier branches, or else the drafts of this pass's `segment` up to its position.
        """
        return draft

    def adopt_branch(self, branch: Segment) -> None:
        """Take over what a branch holds, whose draft has become the text's token."""
        self._adopt(len(branch.pages) - 1, branch.pages[-1])

    def drop_branch(self, branch: Segment) -> None:
        self._pool.release(branch.pages[-1])

    def advance(self, computed: int) -> None:
        """Note that the first `computed` tokens are computed, and publish the pages that this fills."""
        for index in range(self.computed // PAGE_SIZE, computed // PAGE_SIZE):
            self._pool.publish(self.pages[index], self._digest(index))
        self.computed = computed

    def shrink(self, length: int) -> None:
        """Release the pages that `length` tokens do not need."""
        # From the end, so that the pool forgets the end of a text before its beginning.
        while len(self.pages) > pages_for(length):
            self._pool.release(self.pages.pop())
        self.computed = min(self.computed, length)

    def _cached_pages(self) -> list[int]:
        """The prefix cache's pages of the text, from the first that is not fully computed.

        The last token is never among them, because its logits are needed.
        """
        found = []
        for index in range(self.computed // PAGE_SIZE, (len(self._tokens) - 1) // PAGE_SIZE):
            if (page := self._pool.find(self._digest(index))) is None:
                break
            found.append(page)
        return found

    def _skip(self, cached_pages: Sequence[int]) -> int:
        """Take these pages in place of computing them. Returns how many tokens that saves."""
        before = self.computed
        for index, page in enumerate(cached_pages, before // PAGE_SIZE):
            self._adopt(index, self._pool.hold(page))
            self.computed = (index + 1) * PAGE_SIZE
        return self.computed - before

    def _adopt(self, index: int, page: int) -> None:
        """Take over a reference to `page`, as the page at `index` or as the next one."""
        if index < len(self.pages):
            self._pool.release(self.pages[index])
        self.pages[index : index + 1] = [page]

    def _digest(self, index: int) -> bytes:
        """A hash of the salt and all the text up to the end of page `index`."""
        shared, later = self._prompt.digests, self._later_digests
        while (hashed := len(shared) - 1 + len(later)) <= index:
            text = array("q", self._tokens[hashed * PAGE_SIZE : (hashed + 1) * PAGE_SIZE]).tobytes()
            digest = hashlib.blake2b((later or shared)[-1] + text).digest()
            (shared if hashed < self._prompt.full_pages else later).append(digest)
        return shared[index + 1] if index < self._prompt.full_pages else later[index - self._prompt.full_pages]
