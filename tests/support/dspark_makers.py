"""Holds DSpark to its makers' own code, which is in no package that our environment can hold.

In tests/, `python -m support.dspark_makers CLONE`, with a clone of deepseek-ai/DeepSpec. That Python needs our
packages, and `speculators` too. Their code writes the files of tiny drafters and drafts, and ours reads those files.
"""

import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from transformers import DynamicCache, logging

from foredraft.decoding.request import Mode, Request, Sampling, Speculation
from support import blocks, d3d, dspark, tiny
from support.blocks import BLOCK, MASK
from support.simulator import Simulation

TEXT = [(11 + 7 * i * i) % 300 + 2 for i in range(30)]


def deep_spec(ours, model, folder):
    """Their checkpoint with the weights of `ours`, and their logits for the block after a text."""
    from deepspec.eval.dspark.draft_ops import forward_dspark_draft_block
    from deepspec.modeling.dspark.common import extract_context_feature
    from deepspec.modeling.dspark.qwen3 import Qwen3DSparkModel

    theirs = Qwen3DSparkModel.from_pretrained(ours.save(folder / "ours"), attn_implementation="sdpa").eval()
    theirs.initialize_embeddings_and_head(embed_tokens=model.get_input_embeddings(), lm_head=model.lm_head)
    theirs.save_pretrained(folder / "deep_spec")

    def block_after(text):
        states = model(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
        tokens = torch.tensor([[text[-1], *[MASK] * (BLOCK - 1)]])
        hidden = forward_dspark_draft_block(
            theirs,
            draft_input_ids=tokens,
            position_ids=torch.arange(len(text) + BLOCK)[None],
            past_key_values_draft=DynamicCache(),
            target_hidden_states=extract_context_feature(states, theirs.target_layer_ids),
            start=len(text) - 1,
            block_size=BLOCK,
        )
        base = theirs.compute_logits(hidden)
        return theirs.sample_draft_tokens(base, first_prev_token_ids=tokens[:, 0], hidden_states=hidden)[1][0].numpy()

    return str(folder / "deep_spec"), block_after


def speculators(ours, model, folder, from_anchor=True):
    """The same. Their forward pass is that of training, so it runs once for each slot, on the line so far."""
    from speculators.models.dspark import DSparkDraftModel, DSparkSpeculatorConfig, core

    layer = type(ours.body.config).from_dict(ours.body.config.to_dict(), attn_implementation="eager")
    settings = {"block_size": BLOCK, "mask_token_id": MASK, "markov_rank": dspark.RANK, "markov_head_type": ours.kind}
    settings |= {"aux_hidden_state_layer_ids": [tap + 1 for tap in ours.body.target_layer_ids]}
    settings |= {"draft_vocab_size": tiny.VOCAB_SIZE, "sample_from_anchor": from_anchor}
    theirs = DSparkDraftModel(DSparkSpeculatorConfig(transformer_layer_config=layer, **settings)).eval()
    tensors = {name.removeprefix("body."): tensor for name, tensor in ours.state_dict().items()}
    tensors |= {"embed_tokens.weight": model.get_input_embeddings().weight, "lm_head.weight": model.lm_head.weight}
    assert not theirs.load_state_dict(tensors, strict=False).unexpected_keys
    theirs.save_pretrained(folder / "speculators")

    def block_after(text):
        line, first = [], 0 if from_anchor else 1
        for slot in range(first, BLOCK):
            tokens = torch.tensor([[*text, *line, *[0] * (2 * BLOCK - len(line))]])
            states = model(tokens, output_hidden_states=True).hidden_states
            features = torch.cat([states[number] for number in theirs.target_layer_ids], 2)
            is_anchor = (torch.arange(tokens.shape[1]) == len(text) - 1)[None]
            with patch.object(core, "compute_metrics", lambda logits, *_, **__: (logits[0], None)):
                logits = theirs(features, tokens, is_anchor, states[-1], torch.zeros_like(tokens), max_anchors=1)[1]
            line.append(int(logits[slot].argmax()))
        return logits[first:].numpy()

    return str(folder / "speculators"), block_after


def our_tokens_by_pass(name, model, target):
    """The text after some of TEXT, and how many tokens each pass gave. The makers have no lookup or calibration."""
    simulation = Simulation(blocks.tapped(model, name, target), blocks.load(name, target))
    simulation.drafter.planner.make_sources = lambda request: []
    simulation.run()
    with patch("foredraft.decoding.drafter.calibration.Calibration.learn"):
        (stream,) = simulation.run([Request("", tuple(TEXT), 80, Sampling(temperature=0), Speculation(Mode.SERIAL))])
    return TEXT + stream.ids, list(Counter(stream.times).values())[1:]


if __name__ == "__main__":
    sys.path.insert(0, sys.argv[1])
    logging.set_verbosity_error()
    model = d3d.ring_target("qwen3", num_hidden_layers=3).requires_grad_(False)
    makers = {"DeepSpec": deep_spec, "speculators": speculators}
    makers["speculators, not from the anchor"] = partial(speculators, from_anchor=False)
    for kind in ("vanilla", "gated", "rnn"):
        random, trained = dspark.Dspark(kind), dspark.Dspark(kind).fit(model, d3d.continuations(model, 24, 30))
        for title, maker in list(makers.items())[: 2 if kind == "rnn" else 3]:  # We refuse the last with `rnn`.
            with tempfile.TemporaryDirectory() as folder, torch.no_grad():
                target = tiny.save(model, Path(folder, "target"))
                name, block_after = maker(random, model, Path(folder, "random"))
                error = dspark.largest_error(name, model, target, TEXT, block_after(TEXT))
                name, block_after = maker(trained, model, Path(folder, "trained"))
                text, ours = our_tokens_by_pass(name, model, target)
                theirs = dspark.tokens_by_pass(block_after, text, len(TEXT))
            print(f"{kind}, {title}: logits within {error:.4f}, and {np.mean(ours):.1f} tokens a pass")
            assert error < 0.01 and ours == theirs, (ours, theirs)
