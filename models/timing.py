"""What a model's passes cost on this machine, as the controller's first estimate."""

import time
from itertools import repeat

from foredraft.decoding.batch import pages_for, whole_text
from foredraft.models.runner import Batch, RowSampling, Runner
from foredraft.models.selfcheck import probe_tokens

_TIMED_ROWS = (1, 2, 3, 4, 5, 6, 8, 12, 24, 64, 256)
_SLOW_SECONDS = 0.2
_SAMPLING = RowSampling(key=0, temperature=1, top_k=0, top_p=1, min_p=0)


def time_passes(runner: Runner) -> dict[int, float]:
    """Seconds by the number of rows, up to where a pass gets slow. Empties the KV cache."""
    sizes = [rows for rows in _TIMED_ROWS if rows <= runner.shape.context_length]
    runner.reserve(pages_for(sizes[-1]))
    timings: dict[int, float] = {}
    for rows in sizes:
        segment = whole_text(probe_tokens(runner.shape.vocab_size, rows), min(rows, 24))
        samples = []
        for _ in range(2):
            start = time.perf_counter()
            runner.run(Batch([segment], repeat(_SAMPLING)))
            samples.append(time.perf_counter() - start)
        timings[rows] = min(samples)
        # Rows are nearly free up to the height of a tile. A table that ended there would take all others for free too.
        if timings[rows] > (_SLOW_SECONDS if rows >= 12 else 5 * _SLOW_SECONDS) and len(timings) > 3:
            break
    return timings
