"""What transformers makes of a checkpoint: the independent reference of the check at load.

A family's function that is wrong agrees with itself on every back end, so only another implementation can catch it.
"""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from transformers import PreTrainedModel
from transformers.initialization import no_init_weights

from foredraft.models.families.blocks import Config
from foredraft.models.families.rope import takes_long_factors
from foredraft.models.stand_ins import StandIn, Substitution
from foredraft.models.weights.tensors import Tensors
from foredraft.text.supported import MULTIMODAL

TOLERANCE = 0.01  # Of the logits' standard deviation. Rounding in float32 stays a hundred times below it.


class Reference(NamedTuple):
    logits: np.ndarray  # From transformers in float32.
    rounding: np.ndarray | None  # If the kernels round activations: each row's error when transformers does that.

    @classmethod
    def of(
        cls,
        model: PreTrainedModel,
        tokens: Sequence[int],
        dtype: torch.dtype,
        device: str,
        rounds: bool,
        int8_inputs: bool = False,
        float16_cache: bool = False,
    ) -> "Reference":
        """For matrices that are served in `dtype`, by kernels that round their activations to it if `rounds`.

        The last two arguments are the roundings of `Substitution`.
        """

        def run(arithmetic: torch.dtype, copies: int = 1, **roundings: bool) -> np.ndarray:
            batch = torch.tensor([tokens] * copies, device=device)
            with (
                torch.no_grad(),
                _computing_in(model, dtype, arithmetic, device),
                Substitution(arithmetic, **roundings),
            ):
                return model(batch, use_cache=False).logits.float().cpu().numpy()

        if rounds and dtype != torch.float32:  # That is coarser than a cache in float16.
            (logits,), (rounded,) = run(torch.float32), run(dtype)
        elif int8_inputs or float16_cache:
            logits, rounded = run(torch.float32, 2, int8_inputs=int8_inputs, float16_cache=float16_cache)
        else:
            return cls(run(torch.float32)[0], None)
        return cls(logits, _row_errors(rounded, logits))

    def agrees_with(self, logits: np.ndarray) -> bool:
        if np.abs(logits - self.logits).max() <= TOLERANCE * self.logits.std():
            return True
        if self.rounding is None:
            return False
        # The worst row is a noisy figure, but one wrong row hardly moves the mean.
        errors = _row_errors(logits, self.logits)
        return bool(errors.mean() <= 2 * self.rounding.mean() and errors.max() <= 4 * self.rounding.max())


def load_transformers_model(
    folder: Path | None, config: Config, tensors: Tensors, context_length: int, narrowing: int
) -> PreTrainedModel:
    """The model that `tensors` were read from, with `narrowing` positions fewer in its sliding window.

    transformers reads `folder` itself, and if the matrices are stored in one type they stay in the mapped files.
    With no `folder` it takes the weights from `tensors`.
    """
    config = copy.deepcopy(config)
    if narrowing:
        config.get_text_config().sliding_window -= narrowing
    if takes_long_factors(config.get_text_config(), context_length):  # transformers would go by the probe's length.
        rope = config.get_text_config().rope_parameters
        rope["short_factor"] = rope["long_factor"]
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    multimodal = config.model_type in MULTIMODAL
    loader = transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM
    attention = "eager"  # Its other kinds leave out soft caps.
    if folder:
        dtype = tensors.stored_dtype or tensors.dtype
        model = loader.from_pretrained(folder, config=config, dtype=dtype, attn_implementation=attention)
    else:
        with no_init_weights():  # The parameters' memory is never touched.
            model = loader.from_config(config, dtype=torch.float32, attn_implementation=attention)
        _set_stand_ins(model, tensors)
    _set_vectors(model, tensors)
    return model.eval()


def _set_stand_ins(model: PreTrainedModel, tensors: Tensors) -> None:
    """Replaces every parameter that the family has read. Those of a model's other parts never run."""
    for name, _ in list(model.named_parameters(remove_duplicate=False)):
        module, _, attribute = name.rpartition(".")
        if matrix := tensors.peek_matrix(name):
            setattr(model.get_submodule(module), attribute, StandIn.of(matrix))
        elif isinstance(stored := tensors.peek(name), torch.Tensor):
            model.get_parameter(name).data = stored
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if not isinstance(head.weight, StandIn):  # Tied tables are stored under either name.
        head.weight = embedding.weight
    if not isinstance(embedding.weight, StandIn):
        embedding.weight = head.weight


def _set_vectors(model: PreTrainedModel, tensors: Tensors) -> None:
    """Gives norms and biases the precision that they are served in. transformers has put them in the matrices' type."""
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 and not isinstance(parameter, StandIn):
            stored = tensors.peek(name)
            if isinstance(stored, torch.Tensor) and stored.dtype != parameter.dtype:
                parameter.data = stored
            parameter.data = parameter.data.to(tensors.precision)


def _row_errors(logits: np.ndarray, expected: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(logits - expected).mean(1))


@contextmanager
def _computing_in(model: Any, served: torch.dtype, arithmetic: torch.dtype, device: str) -> Iterator[None]:
    """Rounds, converts and moves a module's weights only while it runs, so that the model is never in memory twice."""
    originals: dict[Any, list[tuple[torch.Tensor, torch.Tensor]]] = {}
    # Fresh memory for each matrix would cost more in page faults than the pass itself. No module has two of a shape.
    room = cache(lambda shape: torch.empty(shape, dtype=arithmetic, device=device))

    def convert(module: Any, _inputs: Any) -> None:
        originals[module] = [(t, t.data) for t in chain(module.parameters(False), module.buffers(False))]
        for tensor, data in originals[module]:
            if not isinstance(tensor, torch.nn.Parameter):
                tensor.data = data.to(device)
            elif data.ndim == 2 and served != arithmetic:
                tensor.data = room(data.shape).copy_(data.to(device, served))
            else:
                tensor.data = data.to(device, arithmetic)

    def restore(module: Any, *_: Any) -> None:
        for tensor, data in originals.pop(module):
            tensor.data = data

    embedding = model.get_input_embeddings()
    if hasattr(embedding, "scalar_embed_scale"):  # Gemma keeps it rounded to the weights' type.
        embedding.embed_scale = torch.tensor(embedding.scalar_embed_scale, dtype=torch.float32)
    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(convert))
            hooks.enter_context(module.register_forward_hook(restore))
        yield
