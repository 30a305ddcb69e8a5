"""The tree of a block drafter that reads only tokens, and so can hang a block from any guess.

The node that a block hangs from is its *anchor*. The block gives the anchor its children, and then in turn those of
the nodes below, one slot for each depth. So only an anchor costs the model's time.

Nodes cost the host's time, and most blocks are for verdicts that never come. So an anchor gets its nodes only once the
text has reached it. Until then the target is sent the block's *sketch*: its guesses without hints or calibration.

No node has a page. A step reads the path to each anchor anew, and only the keys and values of the text are kept.
"""

from typing import Any, Protocol

from foredraft.decoding.drafter.lookup import Source
from foredraft.decoding.drafter.tree import MIN_SENT_CONFIDENCE, DraftTree, Node, Path, Tip
from foredraft.decoding.pages import PagePool
from foredraft.decoding.protocol import DraftParams, Guess, PackedGuess
from foredraft.decoding.request import Request

MAX_UNREAD = 64  # Tokens of the text that a step reads along with its blocks. More than that count as a prompt.


class FilledBlock(Protocol):
    """What one step has drafted below an anchor."""

    anchor: int  # Its position in the text.
    slots: int
    sketch: tuple[PackedGuess, ...]  # Empty for a request whose every guess must pass through its sampler.

    def guess(self, path: Path, chance: float) -> list[Guess]:
        """The guesses after `path`, which ends in the block. `chance` is that of the text's coming there."""


class AheadTree(DraftTree):
    """A tree that also keeps the blocks which hang from its nodes."""

    def __init__(self, request: Request, sampler: Any, pool: PagePool, sources: list[Source]) -> None:
        super().__init__(request, sampler, pool, sources)
        # By the path to the anchor. That of the empty path may hang from an earlier token of the text.
        self.blocks: dict[Path, FilledBlock] = {}
        self.has_had_its_step = False  # Since the target's last message.

    def follow(self, params: DraftParams) -> None:
        super().follow(params)
        self.has_had_its_step = False

    def commit(self, token: int) -> None:
        """Append a token to the text. The root's block stays if the target may go on with what it was sent of it."""
        child, blocks = self.root.child(token), self.blocks
        self.blocks = {path[1:]: block for path, block in blocks.items() if path and path[0] is child}
        if () in blocks and ((child and child.children) or token == self._sketched_proposal(blocks[()])):
            self.blocks.setdefault((), blocks[()])
        super().commit(token)

    def drop_guesses_if_behind(self) -> None:
        if self.table.pending > MAX_UNREAD:
            super().drop_guesses_if_behind()
            self.blocks.clear()

    def model_can_expand(self, path: Path) -> bool:
        return not path or self.table.pending <= MAX_UNREAD

    def frontier(self) -> list[Tip]:
        """All tips, in no order. `max_branches` limits only the new blocks."""
        return list(self._all_tips().values())

    def tip_at(self, node: Node) -> Tip | None:
        """The node's tip, if the target wants it expanded."""
        return self._all_tips().get(node)

    def position_of(self, path: Path) -> int:
        return len(self.tokens) - 1 + len(path)

    def block_above(self, path: Path) -> FilledBlock | None:
        """The block whose anchor is nearest to the end of `path`, on the way there."""
        nearest = max((key for key in self.blocks if key == path[: len(key)]), key=len, default=None)
        return None if nearest is None else self.blocks[nearest]

    def pack(self) -> tuple[PackedGuess, ...]:
        """The guesses as they are sent to the target, with a sketch below each anchor that has no nodes yet."""
        sketches = {
            self.end_of(path): block.sketch
            for path, block in self.blocks.items()
            if block.anchor == self.position_of(path)
        }

        def below(node: Node) -> tuple[PackedGuess, ...]:
            if node.children is None:
                return sketches.get(node, ())
            return tuple(
                (child.token, child.confidence, below(child), child.distribution)
                for rank, child in enumerate(node.children)
                if rank == 0 or child.children or child.confidence > MIN_SENT_CONFIDENCE or child in sketches
            )

        return below(self.root)

    def _sketched_proposal(self, block: FilledBlock) -> int | None:
        """What the block's sketch has after the root, if that is its anchor."""
        return block.sketch[0][0] if block.sketch and block.anchor == self.position_of(()) else None
