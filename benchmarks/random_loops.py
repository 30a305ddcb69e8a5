"""The real loops of the target and the drafter, over random weights and without Ray."""

import gc
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from unittest.mock import patch

import torch
from gpu_shapes import program_of, random_model
from gpu_steps import bytes_read
from imposed_guesses import ImposedGuesses

from foredraft.actors.drafter import Drafter
from foredraft.actors.reports import ModelChoice
from foredraft.actors.target import Target
from foredraft.models import loading
from foredraft.models.backends.choice import drafter_backends, target_backends
from foredraft.models.drafters.small_model import SmallModel


class RandomTarget:
    """A loaded `Target`, in this process. Its kernels have not taken the check at load."""

    def __init__(self, shape, layers, device, step):
        program = _random_program(shape, layers, device)
        self.bytes_read = bytes_read(program, step)
        self.runner = target_backends(device, "invariant", program.dtype, threads=1)[0].build(program, None)
        del program
        _release_memory()
        self.loop = Target(incarnation=0)
        model = loading.Target(self.runner, "bfloat16", True, "random weights", None)
        with patch("foredraft.actors.target.load_target", return_value=model):
            self.loop.load(ModelChoice(shape, device, "bfloat16", 1, "invariant", None, False), None, None)


class DrafterProcess:
    """Calls the methods of a `_TaughtDrafter` in another process. A call gives a future, which fails if that dies."""

    def __init__(self):
        self._pool = ProcessPoolExecutor(1, get_context("spawn"))  # CUDA does not survive a fork.

    def call(self, method, *arguments):
        return self._pool.submit(_call, method, *arguments)

    def close(self):
        self._pool.shutdown(cancel_futures=True)


class _TaughtDrafter:
    def load(self, shape, device, card, chances):
        if device == "cuda":
            torch.cuda.set_device(card)
        program = _random_program(shape, None, device)
        self._runner = ImposedGuesses(drafter_backends(device, threads=1)[0].build(program, None), chances)
        del program
        _release_memory()
        self._drafter = Drafter(incarnation=0)
        with patch("foredraft.actors.drafter.open_drafter", return_value=SmallModel(self._runner, device)):
            return self._drafter.load(shape, device, threads=1, target="")

    def start(self, target, shares_device):
        return self._drafter.start("", target.vocab_size, target.pages, shares_device, host="127.0.0.1")

    def teach(self, request, output):
        self._runner.teach(request, output)

    def warning(self):
        return self._runner.inner.warning


_DRAFTER = _TaughtDrafter()  # Only the one in the drafter's process is ever loaded.


def _call(method, *arguments):
    return getattr(_DRAFTER, method)(*arguments)


def _random_program(shape, layers, device):
    torch.set_num_threads(1)
    changes = {"num_hidden_layers": layers} if layers else {}
    return program_of(random_model(shape, device, **changes))


def _release_memory():
    """Give the card back what transformers' copy of the weights took, since another process may need it."""
    gc.collect()
    torch.cuda.empty_cache()
