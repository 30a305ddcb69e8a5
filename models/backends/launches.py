"""A program as a list of Python calls on tensors, which is how the torch and GPU back ends run one."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from foredraft.models.program.operations import Operation


class Launch(NamedTuple):
    """One call. It takes the pass and its inputs' values, and returns its result, or a tuple if it has several."""

    function: Callable[..., Any]
    inputs: Sequence[Operation]
    results: Sequence[Operation]


class Launches:
    """Runs launches in order, and lets go of each value after its last use."""

    def __init__(self, launches: Sequence[Launch], outputs: Sequence[Operation | None] = ()) -> None:
        # Values go by number, since an operation would keep the checkpoint's files mapped.
        numbers = {result: number for number, result in enumerate(r for launch in launches for r in launch.results)}
        self._outputs = [None if output is None else numbers[output] for output in outputs]
        self._steps: list[tuple[Callable[..., Any], list[int], list[int], set[int]]] = []
        needed_later = set(self._outputs)
        for function, inputs, results in reversed(launches):
            reads, writes = [numbers[value] for value in inputs], [numbers[value] for value in results]
            self._steps.insert(0, (function, reads, writes, {*reads, *writes} - needed_later))
            needed_later.update(reads)

    def run(self, this_pass: Any) -> list[Any]:
        """Returns the values of the outputs, with None for an output that is None."""
        values: dict[int, Any] = {}
        for function, reads, writes, spent in self._steps:
            result = function(this_pass, *(values[number] for number in reads))
            values.update(zip(writes, result if len(writes) > 1 else [result], strict=True))
            for number in spent:
                del values[number]
        return [None if number is None else values[number] for number in self._outputs]
