"""The drafter's copy of one request: the committed text, and a tree of guesses that hangs from its end.

*Expanding* a node runs its token through the draft model, which gives it keys and values, and children. Those keys
and values go into the parent's page if no sibling is there yet, and else into a copy of it. So a branch costs one
page, and when the target commits a node's token, the text simply takes over the node's page.

A node can also get its child from a hint, without the model. It then has no page, and so neither can any below it.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from heapq import nlargest
from operator import itemgetter
from typing import Any

from foredraft.decoding.batch import PAGE_SIZE, Segment
from foredraft.decoding.decay import DecayingMean
from foredraft.decoding.drafter.lookup import sources_for
from foredraft.decoding.pages import PagePool, PageTable
from foredraft.decoding.protocol import Distribution, DraftParams, Packed, Verifying
from foredraft.decoding.request import Request

UNLIKELY = 0.05


@dataclass(eq=False, slots=True)
class Node:
    token: int
    confidence: float = 1.0
    kind: Hashable = None  # Guesses of one kind share a track record.
    distribution: Distribution | None = None
    hinted: bool = False  # No model had a say in it.
    children: list["Node"] | None = None  # None until it is expanded. The first is the proposal.
    page: int | None = None  # A reference that it holds, if the model expanded it. The root's has gone to the text.
    packed: tuple[Packed, ...] | None = None  # What `pack` gave, until something below changes.

    def child(self, token: int) -> "Node | None":
        return next((child for child in self.children or () if child.token == token), None)

    def pack(self) -> tuple[Packed, ...]:
        """The children, without the runners-up that are neither likely nor have anything below them."""
        if self.packed is None:
            self.packed = tuple(
                (child.token, child.confidence, child.pack() if child.children else (), child.distribution)
                for rank, child in enumerate(self.children or ())
                if not rank or child.children or child.confidence > UNLIKELY
            )
        return self.packed


Path = tuple[Node, ...]  # From a child of the root down.


class DraftTree:
    def __init__(self, request: Request, sampler: Any, pool: PagePool) -> None:
        self.request = request
        self.sampler = sampler  # The model's state for this request. The core only keeps it alive.
        self.tokens = list(request.prompt)
        self.table = PageTable(pool, self.tokens, request.cache_salt)
        self.root = Node(self.tokens[-1])  # The last committed token.
        self.sources = sources_for(request)
        self.records: defaultdict[Hashable, DecayingMean] = defaultdict(
            DecayingMean
        )  # How its guesses have fared, by kind.
        self.order = DraftParams()
        self._pool = pool

    def commit(self, token: int) -> None:
        heir = self.root.child(token) or Node(token)
        for child in self.root.children or ():
            if child is not heir:
                self._drop(child)
        self.tokens.append(token)
        self.root = heir
        if heir.page is not None:
            self.table.place((len(self.tokens) - 1) // PAGE_SIZE, heir.page)
            self.table.advance(len(self.tokens))
            heir.page = None

    def reopen(self) -> None:
        """After the last `commit` of a verdict: what was guessed without reading the new text is guessed afresh."""
        if self.table.pending:
            self.root.children = self.root.packed = None

    def expand(self, path: Path, children: list[Node]) -> None:
        for node in (self.root, *path):
            node.packed = None
        node.children = children

    def reachable(self, path: Path) -> bool:
        """Whether the model can expand the end of `path`: it has read everything before it, or it is the root."""
        return not path or (not self.table.pending and (len(path) == 1 or path[-2].page is not None))

    def release(self) -> None:
        self._drop(self.root)
        self.table.shrink(0)

    def frontier(self) -> list[tuple[float, Path]]:
        """The nodes that the order wants expanded, each with the chance that the text will pass through it.

        The likeliest come first. What the target is waiting for counts as certain.
        """
        if self.order.verifying is None:
            return [(1.0, tip[1])] if (tip := self._window_tip((), 1.0)) else []
        return nlargest(self.order.branches, self._verdict_tips(self.order.verifying, (), 1.0), key=itemgetter(0))

    def main_tip(self) -> Node:
        node = self.root
        while node.children:
            node = node.children[0]
        return node

    def place(self, path: Path) -> Segment | None:
        """Find a page for the last node of `path`. Returns its segment, or None if the pool is empty."""
        *ancestors, node = path
        position = len(self.tokens) + len(ancestors)
        pages = self.table.pages.copy()
        for at, ancestor in enumerate(ancestors, len(self.tokens)):
            assert ancestor.page is not None
            pages[at // PAGE_SIZE :] = [ancestor.page]
        siblings = (ancestors[-1] if ancestors else self.root).children or ()
        if position % PAGE_SIZE and all(sibling.page is None for sibling in siblings):
            node.page, fork = self._pool.hold(pages[-1]), None
        elif self._pool.available:
            node.page = self._pool.take()
            fork = pages[-1] if position % PAGE_SIZE else None
        else:
            return None
        pages[position // PAGE_SIZE :] = [node.page]
        return Segment([node.token], position, pages, 1, fork)

    def _verdict_tips(self, verifying: Verifying, path: Path, chance: float) -> Iterator[tuple[float, Path]]:
        """A verdict is a path through the drafts under verification, and then one more token. Each needs a window."""
        node = path[-1] if path else self.root
        if node.children is None:
            yield chance, path
        for child in node.children or ():
            if (reached := chance * child.confidence) < self.order.least_chance:
                continue
            if child.token in verifying:
                yield from self._verdict_tips(verifying[child.token], (*path, child), reached)
            elif (tip := self._window_tip((*path, child), reached)) and tip[0] >= self.order.least_chance:
                yield tip

    def _window_tip(self, path: Path, chance: float) -> tuple[float, Path] | None:
        """Follow the proposals below the end of `path` to where that window must grow, if it must."""
        node, length, reach = path[-1] if path else self.root, 0, 1.0
        room = self.request.max_length - len(self.tokens) - len(path)
        while length < room and self.order.wants_more(length, reach):
            if path and node.token in self.request.end_tokens:
                break
            if not node.children:
                return (chance * reach, path) if node.children is None else None
            node = node.children[0]
            path, length, reach = (*path, node), length + 1, reach * node.confidence
        return None

    def _drop(self, node: Node) -> None:
        if node.page is not None:
            self._pool.release(node.page)
        for child in node.children or ():
            self._drop(child)
