"""KV pages: who holds which, and which can be found again by their text."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence

from foredraft.decoding.batch import PAGE_SIZE, pages_for


class PagePool:
    """Every page is held (it has references), idle (unheld, but findable until it is needed) or free."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._references: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # Longest unused first.
        self._free = list(reversed(range(size)))
        self._page_by_digest: dict[bytes, int] = {}
        self._digest_by_page: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        return len(self._references)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def take(self) -> int:
        if self._free:
            page = self._free.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_by_digest[self._digest_by_page.pop(page)]
        self._references[page] = 1
        return page

    def hold(self, page: int) -> int:
        if page not in self._references:
            del self._idle[page]
        self._references[page] = self._references.get(page, 0) + 1
        return page

    def release(self, page: int) -> None:
        self._references[page] -= 1
        if not self._references[page]:
            del self._references[page]
            if page in self._digest_by_page:
                self._idle[page] = None
            else:
                self._free.append(page)

    def publish(self, page: int, digest: bytes) -> None:
        """The page is full of committed text, and will not be written again."""
        if digest not in self._page_by_digest:
            self._page_by_digest[digest] = page
            self._digest_by_page[page] = digest

    def find(self, digest: bytes) -> int | None:
        return self._page_by_digest.get(digest)


class PageTable:
    """The pages of one growing text. `computed` of its tokens have their keys and values in them."""

    def __init__(self, pool: PagePool, tokens: Sequence[int], salt: str) -> None:
        self.pages: list[int] = []
        self.computed = 0
        self._pool = pool
        self._tokens = tokens  # The owner's list, which only grows.
        self._digests = [hashlib.blake2b(salt.encode(), person=b"salt").digest()]  # Of the first 0, 1, ... pages.

    @property
    def pending(self) -> int:
        return len(self._tokens) - self.computed

    def missing(self, length: int) -> int:
        """How many more pages `length` tokens need."""
        return pages_for(length) - len(self.pages)

    def reserve(self, length: int) -> bool:
        """Make room for `length` tokens, or change nothing if the pool cannot."""
        missing = self.missing(length)
        if missing > self._pool.available:
            return False
        self.pages += [self._pool.take() for _ in range(missing)]
        return True

    def reuse(self) -> int:
        """Skip the pages that have been computed before; returns how many tokens that saves.

        The last token is never skipped, because its logits are needed.
        """
        before = self.computed
        for index in range(self.computed // PAGE_SIZE, (len(self._tokens) - 1) // PAGE_SIZE):
            if (page := self._pool.find(self._digest(index))) is None:
                break
            self.place(index, self._pool.hold(page))
            self.computed = (index + 1) * PAGE_SIZE
        return self.computed - before

    def place(self, index: int, page: int) -> None:
        """Take over a reference to `page`, as the page at `index` or as the next one."""
        if index < len(self.pages):
            self._pool.release(self.pages[index])
        self.pages[index : index + 1] = [page]

    def advance(self, computed: int) -> None:
        for index in range(self.computed // PAGE_SIZE, computed // PAGE_SIZE):
            self._pool.publish(self.pages[index], self._digest(index))
        self.computed = computed

    def shrink(self, length: int) -> None:
        # From the end, so that the pool forgets the end of a text before its beginning.
        while len(self.pages) > pages_for(length):
            self._pool.release(self.pages.pop())
        self.computed = min(self.computed, length)

    def _digest(self, index: int) -> bytes:
        """Stands for the salt and all the text up to the end of page `index`."""
        while len(self._digests) <= index + 1:
            start = (len(self._digests) - 1) * PAGE_SIZE
            text = array("q", self._tokens[start : start + PAGE_SIZE]).tobytes()
            self._digests.append(hashlib.blake2b(self._digests[-1] + text).digest())
        return self._digests[index + 1]
