"""Tells a block drafter's checkpoint from a language model's, without importing the models."""

from foredraft.text.hub import fetch, read_json


def is_block_drafter(name: str) -> bool:
    """Such a checkpoint has no tokenizer: it writes the ids of the target that it was trained for."""
    settings = read_json(fetch(name, weights=False) / "config.json")
    named = any(str(architecture).startswith("DFlash") for architecture in settings.get("architectures") or ())
    return named or "dflash_config" in settings or "speculators_model_type" in settings
