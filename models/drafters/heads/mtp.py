"""The MTP head in a target's own files."""

from collections.abc import Sequence

from foredraft.models.backends.choice import Backend, drafter_backends
from foredraft.models.drafters.checkpoints import loading_drafter
from foredraft.models.drafters.heads.drafter import Head
from foredraft.models.drafters.heads.model import HeadModel
from foredraft.models.drafters.source import DraftSource
from foredraft.models.families.registry import build_mtp_program, read_config
from foredraft.models.loading import choose_unchecked
from foredraft.models.program.taps import Taps
from foredraft.models.weights.checkpoint import Checkpoint
from foredraft.text.configs.mtp import require_head


def open_drafter(name: str, target: str, device: str, threads: int) -> DraftSource:
    return Head(load_mtp(target, drafter_backends(device, threads)), device)


def taps(name: str, target: str) -> Taps:
    """What the target's own `lm_head` reads: the last layer's output, after the final norm."""
    return Taps(layers=(-1,))


def load_mtp(target: str, backends: Sequence[Backend]) -> HeadModel:
    name = f"the MTP head of {target}"
    with loading_drafter(name):
        checkpoint = Checkpoint(target)
        require_head(target, checkpoint.settings, checkpoint.tensor_names())
        config = read_config(checkpoint)
        program = build_mtp_program(config, checkpoint.mtp_tensors())
        model = HeadModel(choose_unchecked(name, program, backends), config.get_text_config().hidden_size)
        del checkpoint, program  # They keep the files mapped.
    return model
