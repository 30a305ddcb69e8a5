"""Holds EAGLE-3 to its makers' own code, which needs other versions of transformers than ours.

In tests/, `python -m support.eagle3_makers PYTHON [CLONE]`. That Python has the `speculators` package, and the clone is
of SafeAILab/EAGLE. Their code makes tiny heads, writes their files and drafts, and ours then reads those files.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

TEXT = [(11 + 7 * i * i) % 300 + 2 for i in range(26)]
DEPTH, LAYERS, VOCAB_SIZE, REDUCED = 6, 8, 320, 200
SIZES = {"hidden_size": 64, "intermediate_size": 72, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"num_hidden_layers": 1, "head_dim": 16, "vocab_size": VOCAB_SIZE, "rope_theta": 500.0}
SPECULATORS = {
    "plain": ({"model_type": "llama"}, {}),
    "norm_before_fc": ({"model_type": "llama"}, {"norm_before_fc": True, "norm_before_residual": True}),
    "fc_norm": ({"model_type": "qwen3"}, {"fc_norm": True, "norm_output": True}),
    "two layers": ({"model_type": "qwen3", "num_hidden_layers": 2}, {"eagle_aux_hidden_state_layer_ids": [1, 6]}),
}


def _randomize(head, target):
    """Returns the target's token for each of the head's."""
    torch.manual_seed(0)
    for weight in head.parameters():
        weight.copy_(1 + 0.1 * torch.randn_like(weight) if weight.ndim == 1 else 0.15 * torch.randn_like(weight))
    head.embed_tokens.weight.copy_(target.get_input_embeddings().weight)
    ids = torch.randperm(VOCAB_SIZE)[:REDUCED].sort().values
    head.d2t.copy_(ids - torch.arange(REDUCED))
    head.t2d[ids] = True
    return ids


def _keep(folder, logits, ids):
    wide = np.full((DEPTH, VOCAB_SIZE), -np.inf, np.float32)
    wide[:, ids] = torch.stack(logits)
    np.save(folder / "logits.npy", wide)


def _speculators(folder, target, states, layer, options):
    """Its forward pass is that of training, in which each depth is fed the text's next token."""
    from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
    from speculators.models.utils import resolve_target_layer_ids

    layer = AutoConfig.for_model(**SIZES | layer, attn_implementation="eager")
    head = Eagle3DraftModel(Eagle3SpeculatorConfig(transformer_layer_config=layer, draft_vocab_size=REDUCED, **options))
    ids, logits = _randomize(head.eval(), target), []
    head.save_pretrained(folder)
    taps = resolve_target_layer_ids(head.target_layer_ids, target.name_or_path)
    head.lm_head.register_forward_hook(lambda _, __, output: logits.append(output[0, -DEPTH]))
    tokens = torch.tensor([TEXT[1:]])
    head(torch.cat([states[tap] for tap in taps], -1), tokens, torch.zeros_like(tokens), ttt_steps=DEPTH)
    _keep(folder, logits, ids)


def _original(folder, target, states, clone):
    sys.path.insert(0, clone)
    from types import SimpleNamespace

    from eagle.model.cnets import Model

    settings = SIZES | {"draft_vocab_size": REDUCED, "rms_norm_eps": 1e-5, "hidden_act": "silu", "rope_scaling": None}
    settings |= {"max_position_embeddings": 16, "pad_token_id": 0, "pretraining_tp": 1, "model_type": "llama"}
    head = Model(SimpleNamespace(**settings)).eval()
    ids, logits, length = _randomize(head, target), [], len(TEXT) - DEPTH
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(settings | {"architectures": ["LlamaForCausalLM"]}))
    torch.save({k: v for k, v in head.state_dict().items() if "embed_tokens" not in k}, folder / "pytorch_model.bin")
    hidden = torch.cat([states[tap] for tap in (2, LAYERS // 2, LAYERS - 3)], -1)[
        :, :length
    ]  # As its Llama gives them.
    cache = None
    for tokens in [TEXT[1 : length + 1], *([token] for token in TEXT[length + 1 :])]:
        hidden, cache = head(hidden, torch.tensor([tokens]), past_key_values=cache, use_cache=True)
        hidden = hidden[:, -1:]
        logits.append(head.lm_head(head.norm(hidden))[0, 0])
    _keep(folder, logits, ids)


@torch.no_grad()
def write(folder, clone=None):
    """Runs in the makers' environment."""
    target = AutoModelForCausalLM.from_pretrained(Path(folder, "target"))
    states = target(torch.tensor([TEXT[:-1]]), output_hidden_states=True).hidden_states
    for case, (layer, options) in SPECULATORS.items():
        _speculators(Path(folder, f"speculators, {case}"), target, states, layer, options)
    if clone:
        _original(Path(folder, "original"), target, states, clone)


def compare(python, *clone):
    from support import heads, tiny

    with tempfile.TemporaryDirectory() as folder:
        target = tiny.save(tiny.model(num_hidden_layers=LAYERS), Path(folder, "target"))
        subprocess.run([python, "-m", "support.eagle3_makers", "write", folder, *clone], check=True)
        for file in sorted(Path(folder).glob("*/logits.npy")):
            error = heads.largest_error(np.load(file), str(file.parent), target, TEXT[: 1 - DEPTH], TEXT[1 - DEPTH :])
            print(f"{file.parent.name}: the logits differ by at most {error:.4f} over {DEPTH} depths")
            assert error < 0.02


if __name__ == "__main__":
    write(*sys.argv[2:]) if sys.argv[1] == "write" else compare(*sys.argv[1:])
