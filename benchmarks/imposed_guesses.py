"""A drafter's runner that does all of its work, and then answers with guesses that are right at a stated rate.

A drafter with random weights guesses nothing. This one is taught the target's text beforehand. It knows a position of
that text by the key of its noise, which is a hash of the seed and of all the tokens before it.
"""

from bisect import bisect_right
from itertools import accumulate, islice, tee
from math import log

from foredraft.models.runner import Result, TopTokens, Wrapper
from foredraft.models.sampling.sampler import Sampler


class ImposedGuesses(Wrapper):
    def __init__(self, inner, chances):
        """`chances` are those of the target's token being the first guess, the second, and so on."""
        super().__init__(inner)
        self._bounds = list(accumulate(chances))
        self._scores = [log(chance) for chance in chances]  # At temperature 1, confidences are a softmax of these.
        self._first_guesses = {}  # By the key. The other guesses are the ids that follow.

    def teach(self, request, output):
        """Learn the target's `output` for a request. Its temperature must not be 0, since there all keys are equal."""
        sampler, text = Sampler(request), list(request.prompt)
        for token in output:
            key = sampler.row_sampling(text, ()).key
            rank = bisect_right(self._bounds, key / 2**64)  # One past the last guess, if none is to be right.
            self._first_guesses[key] = token - rank
            text.append(token)

    def run(self, batch):
        for_the_device, samplings = tee(batch.sampling)  # The keys are still computed while the device works.
        outputs = self.inner.run(batch._replace(sampling=for_the_device)).outputs
        return Result([self._guesses(sampling.key) for sampling in islice(samplings, len(outputs))])

    def _guesses(self, key):
        first = self._first_guesses.get(key, key)  # Off the text no guess can be kept, so any will do.
        return TopTokens([(first + rank) % self.shape.vocab_size for rank in range(len(self._scores))], self._scores)
