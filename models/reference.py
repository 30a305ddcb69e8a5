"""What transformers makes of a checkpoint: the independent reference of the check at load.

A family's function that is wrong agrees with itself on every back end, so only another implementation can catch it.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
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
from foredraft.models.near_ties import FLOAT32_REACH, ROUNDED_REACH, NearTies
from foredraft.models.stand_ins import StandIn, Substitution, holds_experts, replace_experts
from foredraft.models.weights.matrix import Matrix
from foredraft.models.weights.names import is_large
from foredraft.models.weights.tensors import Tensors
from foredraft.text.configs.supported import MULTIMODAL

TOLERANCE = 0.01  # Of the logits' standard deviation. Rounding in float32 stays a hundred times below it.
_GEMMA4_WRAPPERS = ("gemma4", "gemma4_unified")


class Reference(NamedTuple):
    logits: np.ndarray  # From transformers in float32.
    # Each row's error when transformers rounds as the kernels do, and overturns its routers' near ties. None: if
    # there is neither such rounding nor a router.
    rounding: np.ndarray | None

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
        """Runs transformers' `model` on the probe `tokens`.

        Its matrices are served in `dtype`, by kernels that round their activations to it if `rounds`. The last two
        arguments are the roundings of `Substitution`.
        """
        has_routers = any(map(holds_experts, model.modules()))
        is_narrow = rounds and dtype != torch.float32  # That is coarser than a cache in float16.
        ties = NearTies(len(tokens), ROUNDED_REACH if is_narrow or int8_inputs or float16_cache else FLOAT32_REACH)

        def run(arithmetic: torch.dtype, exact: bool = False, rounded: bool = False, **roundings: bool) -> np.ndarray:
            """The logits of an `exact` copy of the text, of a `rounded` one, or of both in one batch."""
            batch = torch.tensor([tokens] * (exact + rounded), device=device)
            with (
                torch.no_grad(),
                _computing_in(model, dtype, arithmetic, device),
                Substitution(arithmetic, **roundings),
                ties.for_pass(exact, rounded) if has_routers else nullcontext(),
            ):
                return model(batch, use_cache=False).logits.float().cpu().numpy()

        if is_narrow:
            (logits,), (rounded,) = run(torch.float32, exact=True), run(dtype, rounded=True)
        elif int8_inputs or float16_cache or has_routers:
            roundings = {"int8_inputs": int8_inputs, "float16_cache": float16_cache}
            logits, rounded = run(torch.float32, exact=True, rounded=True, **roundings)
        else:
            return cls(run(torch.float32, exact=True)[0], None)
        return cls(logits, _row_errors(rounded, logits))

    def agrees_with(self, logits: np.ndarray) -> bool:
        """Whether `logits` are within the tolerance, or not much further off than `rounding` takes transformers."""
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
    With no `folder`, or where that would take too much memory, it is the text part alone, with weights from `tensors`.
    """
    config = copy.deepcopy(config)
    if narrowing:
        config.get_text_config().sliding_window -= narrowing
    if takes_long_factors(config.get_text_config(), context_length):  # transformers would go by the probe's length.
        rope = config.get_text_config().rope_parameters
        rope["short_factor"] = rope["long_factor"]
    if config.model_type in _GEMMA4_WRAPPERS:  # They would read these ids as padding, and the probe may hold one.
        config.image_token_id = config.audio_token_id = config.video_token_id = -1
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    attention = "eager"  # Its other kinds leave out soft caps.
    if folder and not _outgrows_memory(tensors):
        multimodal = config.model_type in MULTIMODAL
        loader = transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM
        dtype = tensors.stored_dtype or tensors.dtype
        model = loader.from_pretrained(folder, config=config, dtype=dtype, attn_implementation=attention)
    else:
        with no_init_weights():  # The parameters' memory is never touched.
            model = transformers.AutoModelForCausalLM.from_config(
                config.get_text_config(), dtype=torch.float32, attn_implementation=attention
            )
        _set_stand_ins(model, tensors)
    _set_small_weights(model, tensors)
    return model.eval()


def _outgrows_memory(tensors: Tensors) -> bool:
    """Whether transformers would hold too much if it read the files itself.

    It joins experts into stacks in new memory, and such a stack or Gemma 4's second table takes gigabytes in float32.
    """
    return tensors.has_experts or "embed_tokens_per_layer.weight" in tensors


def _set_stand_ins(model: PreTrainedModel, tensors: Tensors) -> None:
    """Replaces every matrix that the family has read."""
    for path, module in model.named_modules():
        if holds_experts(module):
            replace_experts(module, path, tensors)
    for name, _ in list(model.named_parameters(remove_duplicate=False)):
        path, _, attribute = name.rpartition(".")
        if pieces := tensors.peek_matrix(name):
            setattr(model.get_submodule(path), attribute, StandIn.of(pieces))
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if not isinstance(head.weight, StandIn):  # Tied tables are stored under either name.
        head.weight = embedding.weight
    if not isinstance(embedding.weight, StandIn):
        embedding.weight = head.weight


def _set_small_weights(model: PreTrainedModel, tensors: Tensors) -> None:
    """Gives norms, biases, routers and the like their stored values, at the precision that they are served in.

    transformers has put them in the matrices' type, or has not read them at all.
    """
    for name, weight in model.state_dict(keep_vars=True).items():
        if isinstance(weight, StandIn) or is_large(name, weight.ndim):
            continue
        if (stored := tensors.peek(name)) is not None:
            weight.data = stored.dense() if isinstance(stored, Matrix) else stored
        weight.data = weight.data.to(tensors.precision_of(name))


def _row_errors(logits: np.ndarray, expected: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(logits - expected).mean(1))


@contextmanager
def _computing_in(model: Any, served: torch.dtype, arithmetic: torch.dtype, device: str) -> Iterator[None]:
    """Rounds, converts and moves a matrix only while its module runs, so that the model is never in memory twice.

    Small weights are converted for the whole pass, since some are read from outside their modules.
    """
    # Fresh memory for each matrix would cost more in page faults than the pass itself.
    room = cache(lambda _attribute, shape: torch.empty(shape, dtype=arithmetic, device=device))

    def convert_matrix(attribute: str, data: torch.Tensor) -> torch.Tensor:
        if served == arithmetic:
            return data.to(device, arithmetic)
        return room(attribute, data.shape).copy_(data.to(device, served))

    def assign(tensor: torch.Tensor, values: Callable[[], torch.Tensor], *_hook_arguments: Any) -> None:
        tensor.data = values()

    for module in model.modules():
        if hasattr(module, "scalar_embed_scale"):  # Gemma keeps it rounded to the weights' type.
            module.embed_scale = torch.tensor(module.scalar_embed_scale, dtype=torch.float32)
    originals = {tensor: tensor.data for tensor in chain(model.parameters(), model.buffers())}
    with ExitStack() as undo:
        for tensor, data in originals.items():
            undo.callback(setattr, tensor, "data", data)
        for buffer in model.buffers():
            buffer.data = buffer.data.to(device)
        for name, weight in model.named_parameters(remove_duplicate=False):
            path, _, attribute = name.rpartition(".")
            module, data = model.get_submodule(path), originals[weight]
            if is_large(name, data.ndim):
                convert = partial(assign, weight, partial(convert_matrix, attribute, data))
                undo.enter_context(module.register_forward_pre_hook(convert))
                undo.enter_context(module.register_forward_hook(partial(assign, weight, data.detach)))
            else:
                weight.data = data.to(device, arithmetic)
        yield
