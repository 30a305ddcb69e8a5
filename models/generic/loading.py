"""From a checkpoint with no family to a runner that has passed its check."""

import logging
from typing import Any

import numpy as np
import torch
import transformers
from transformers import PreTrainedModel

from foredraft.decoding.errors import StartupError, first_line
from foredraft.models import selfcheck
from foredraft.models.families.registry import served_context
from foredraft.models.families.rope import takes_long_factors
from foredraft.models.generic.adapting import merge_adapter
from foredraft.models.generic.attention import UnpageableError
from foredraft.models.generic.check import check
from foredraft.models.generic.runner import GenericRunner
from foredraft.models.weights.checkpoint import Checkpoint
from foredraft.text.configs.generic import auto_class, refusal

logger = logging.getLogger(__name__)


def read_generic_config(checkpoint: Checkpoint) -> Any:
    """transformers' config, without the kernels that config.json may name: those can be code on the hub."""
    return transformers.AutoConfig.from_pretrained(
        checkpoint.folder, trust_remote_code=False, attn_implementation="eager", experts_implementation=None
    )


def load_generic(
    checkpoint: Checkpoint, config: Any, dtype: torch.dtype, device: str, context_length: int | None = None
) -> GenericRunner:
    name, text = checkpoint.name, config.get_text_config()
    context_length = served_context(name, text, context_length)
    rope_anchor = context_length - 1 if takes_long_factors(text, context_length) else None
    model = _read_model(checkpoint, config, dtype)
    if checkpoint.adapter:
        merge_adapter(name, model, checkpoint.adapter)
    model = model.to(device)
    try:
        check(model, context_length, rope_anchor)
        runner = GenericRunner(model, context_length, rope_anchor)
        logits = selfcheck.probe_logits(runner, selfcheck.probe_length(runner.shape, "cpu"))
    except UnpageableError as error:
        raise refusal(name, str(error)) from error
    except Exception as error:  # The layers were not written for this, and may fail in any way.
        raise refusal(name, f"its check failed with {type(error).__name__} ({first_line(error)})") from error
    if np.isnan(logits).any() or np.isposinf(logits).any():  # The check ran in float32.
        raise StartupError(f"the logits of {name} are not finite in {dtype}: a target may run with dtype float32")
    return runner


def _read_model(checkpoint: Checkpoint, config: Any, dtype: torch.dtype) -> PreTrainedModel:
    """Reads the weights. Refuses a checkpoint that lacks a weight, which transformers would fill with noise."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model, report = auto_class(config).from_pretrained(
        checkpoint.folder,
        config=config,
        dtype=dtype,
        use_safetensors=True,
        trust_remote_code=False,
        attn_implementation="eager",
        ignore_mismatched_sizes=True,  # They are named below.
        output_loading_info=True,
    )
    name = checkpoint.name
    if missing := sorted(report["missing_keys"]):
        raise StartupError(f"{name} lacks the weight {missing[0]}, which its config needs")
    if mismatched := sorted(report["mismatched_keys"]):
        weight, found, needed = mismatched[0]
        raise StartupError(f"{weight} of {name} is {list(found)}, but its config needs {list(needed)}")
    is_text_alone = config is config.get_text_config()  # Else the parts for images may well be left out.
    if is_text_alone and (unread := sorted(report["unexpected_keys"])):
        logger.warning("%s has %d weights that are not used, such as %s", name, len(unread), unread[0])
    return model.eval()
