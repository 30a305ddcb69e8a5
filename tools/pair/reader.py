"""One model's logits for many texts that grow in step. Texts share their work for as long as they are equal."""

from collections.abc import Sequence
from itertools import count

import numpy as np

from foredraft.decoding.batch import PAGE_SIZE, Segment, pages_for
from foredraft.models.runner import Runner, forward

Text = tuple[int, ...]
PREFILL_ROWS = 256


def pages_for_reply(max_tokens: int) -> int:
    """The most that a text holds beside its prompt's. One is the copy of the page in which it branched off."""
    return pages_for(max_tokens) + 1


class Reader:
    def __init__(self, runner: Runner, pages: int) -> None:
        runner.reserve(pages)
        self._runner = runner
        self._fresh_pages = count()
        self._pages: dict[Text, list[int]] = {}  # Of the texts of the last call.

    def start(self, texts: Sequence[Text]) -> dict[Text, np.ndarray]:
        logits = {}
        for prompt in dict.fromkeys(texts):
            pages = self._pages[prompt] = [next(self._fresh_pages) for _ in range(pages_for(len(prompt)))]
            for start in range(0, len(prompt), PREFILL_ROWS):
                chunk = self._known(prompt[start : start + PREFILL_ROWS])
                logits[prompt] = np.array(forward(self._runner, [Segment(chunk, start, pages, 1)])[0])
        return logits

    def advance(self, texts: Sequence[Text]) -> dict[Text, np.ndarray]:
        """Each text is one of the last call's and one more token. A text's first heir takes over its pages."""
        parents, self._pages = self._pages, {}
        segments, inherited = [], set()
        for text in dict.fromkeys(texts):
            parent = text[:-1]
            pages, fork = parents[parent], None
            if not len(parent) % PAGE_SIZE:
                pages = [*pages, next(self._fresh_pages)]
            elif parent in inherited:
                pages, fork = [*pages[:-1], next(self._fresh_pages)], pages[-1]
            inherited.add(parent)
            self._pages[text] = pages
            segments.append(Segment(self._known(text[-1:]), len(parent), pages, 1, fork))
        return dict(zip(self._pages, np.asarray(forward(self._runner, segments)), strict=True))

    def _known(self, tokens: Text) -> list[int]:
        """A drafter may pad the tokenizer to a smaller width than its target."""
        return [token if token < self._runner.shape.vocab_size else 0 for token in tokens]
