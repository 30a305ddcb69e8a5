"""A step of a head: read the features that have come, and go one guess deeper where none are missing."""

from collections.abc import Callable

import numpy as np

from foredraft.decoding.drafter.head_planner import HeadOutput
from foredraft.decoding.drafter.planner import Step
from foredraft.models.drafters.features import without_exponents
from foredraft.models.drafters.heads.model import HeadModel
from foredraft.models.sampling.propose import guess_among


def propose_with_head(
    model: HeadModel,
    step: Step,
    vocab_size: int,
    background: bool = False,
    meanwhile: Callable[[], None] = lambda: None,
) -> list[HeadOutput | Exception | None]:
    """As `propose`. An expansion that only reads has None."""
    features = np.concatenate([e.features if e.path else without_exponents(e.features) for e in step.expansions])
    rows = model.run([expansion.segment for expansion in step.expansions], features, background, meanwhile)
    outputs = zip(*rows, strict=True)
    results: list[HeadOutput | Exception | None] = []
    for expansion in step.expansions:
        if not expansion.segment.outputs:
            results.append(None)
            continue
        tokens, logits, feature = next(outputs)
        try:
            results.append(HeadOutput(guess_among(expansion, tokens, logits, vocab_size), feature[None]))
        except Exception as error:
            results.append(error)
    return results
