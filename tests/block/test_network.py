"""Our block drafter against its makers' implementation, on checkpoints that theirs has written."""

import json
import random
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from foredraft.decoding.batch import Segment
from foredraft.decoding.drafter.block_planner import BlockPlanner
from foredraft.decoding.errors import StartupError
from foredraft.models.backends.cpu.packing import Arithmetic
from foredraft.models.backends.cpu.runner import CpuRunner
from foredraft.models.backends.torch.runner import TorchRunner
from foredraft.models.drafters.block.drafter import Blocks
from foredraft.models.drafters.source import Setting
from foredraft.models.runner import forward
from foredraft.models.sampling.sampler import Sampler
from foredraft.text.configs.drafters import Kind
from foredraft.text.hub import kind_of
from support import blocks, gguf_converter, gguf_files, tiny
from support.blocks import BLOCK, MASK

TOKENS = random.Random(0).choices(range(tiny.VOCAB_SIZE), k=45)
SLIDING = {"use_sliding_window": True, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
VARIANTS = {
    "plain": {},
    "sliding and causal": SLIDING,
    "sliding both ways": SLIDING | {"is_causal": False},
    "biased, with yarn": {
        "attention_bias": True,
        "rope_parameters": {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0},
    },
    "scaled": {"own": {"input_embedding_scale": 3.0, "output_multiplier": 0.5, "final_logit_softcapping": 2.0}},
}


@pytest.fixture(scope="module")
def model():
    return tiny.model("qwen3", num_hidden_layers=3)


@pytest.fixture(scope="module")
def target(model, tmp_path_factory):
    return tiny.save(model, tmp_path_factory.mktemp("target"))


@torch.no_grad()
def expected(drafter, model, length):
    """The reference's logits for the block after `length` tokens, and its path."""
    tokens = torch.tensor([TOKENS[:length]])
    hidden = blocks.hidden_states(drafter, model, blocks.features_of(drafter, model, tokens[:, :-1]), tokens[:, -1])
    logits = drafter.compute_logits(hidden, model.lm_head)
    path = (
        drafter.propose(hidden, tokens[:, -1], model.lm_head, 0)[0] if hasattr(drafter, "propose") else logits.argmax(2)
    )
    return logits[0].numpy(), path[0].tolist()


def draft(name, model, target, lengths, arithmetic=Arithmetic.FLOAT32):
    """Blocks for several prefixes of TOKENS in one pass: each one's candidates, their logits, and its path."""
    store = blocks.tapped(model, name, target)
    store.reserve(3)
    forward(store, [Segment(TOKENS, 0, [2, 0, 1], 0)])
    ours = blocks.load(name, target, arithmetic)
    ours.reserve(4 * len(lengths))
    segments = []
    for number, length in enumerate(lengths):
        pages = range(4 * number, 4 * number + 4)
        for part in (range(7), range(7, length - 1)):
            ours.remember([Segment([0] * len(part), part.start, pages, 0)], store.read([2, 0, 1], part))
        segments.append(Segment([TOKENS[length - 1], *[MASK] * (BLOCK - 1)], length - 1, pages, BLOCK - 1))
    slots = ours.draft(segments)
    for number, length in enumerate(lengths):
        own, path = range(number * (BLOCK - 1), (number + 1) * (BLOCK - 1)), [TOKENS[length - 1]]
        for slot in own:
            path.append(int(slots.tokens[slot, ours.scores(slots, slot, path).argmax()]))
        yield slots.tokens[own], slots.logits[own], path[1:]


def check(name, drafter, model, target, tolerance=5e-3):
    lengths = (14, 45, 33)  # Blocks that cross a page, and that begin one.
    for length, (tokens, logits, path) in zip(lengths, draft(name, model, target, lengths), strict=True):
        all_logits, reference_path = expected(drafter, model, length)
        np.testing.assert_allclose(logits, np.take_along_axis(all_logits, tokens, 1), atol=tolerance)
        np.testing.assert_allclose(logits, -np.sort(-all_logits)[:, : logits.shape[1]], atol=tolerance)
        assert path == reference_path


@pytest.mark.parametrize("second", [False, True], ids=["DFlash", "DFlash2"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_and_paths_are_the_references(variant, second, model, target, tmp_path):
    drafter = blocks.reference(second, **VARIANTS[variant])
    name = blocks.save(drafter, tmp_path / "z-lab")
    assert (kind_of(name), kind_of(target)) == (Kind.BLOCK, Kind.MODEL)
    check(name, drafter, model, target)
    if variant != "scaled":  # That format has no such settings.
        check(blocks.as_speculators(name, tmp_path / "speculators"), drafter, model, target)


@pytest.mark.parametrize("arithmetic", [Arithmetic.FLOAT32, Arithmetic.INT8])
def test_a_quantised_target_lends_its_packed_embedding_and_head(arithmetic, model, target, tmp_path):
    kind, tensors = gguf.GGMLQuantizationType.Q8_0, gguf_converter.converted(model, "qwen3")
    tables = {
        name: (gguf.quants.quantize(tensors[name], kind), kind) for name in ("token_embd.weight", "output.weight")
    }
    packed = gguf_files.write(tmp_path / "target.gguf", model, "qwen3", tensors=tables)
    name = blocks.save(blocks.reference(), tmp_path / "drafter")
    (ours,), (exact,) = (draft(name, model, each, [45], arithmetic) for each in (packed, target))
    assert 0 < np.abs(ours[1] - exact[1]).max() < 0.1


def test_the_selector_leaves_the_likeliest_tokens_in_that_test(model):
    logits, path = expected(blocks.reference(second=True), model, 45)
    assert path != logits.argmax(1).tolist()


def test_taps_default_to_the_references(model, target, tmp_path):
    drafter = blocks.reference(num_hidden_layers=1, own={"target_layer_ids": [1]})
    del drafter.config.dflash_config["target_layer_ids"]
    check(blocks.save(drafter, tmp_path), drafter, model, target)


def test_eight_bit_weights_stay_close(model, target, tmp_path):
    drafter = blocks.reference(second=True)
    ((tokens, logits, _),) = draft(blocks.save(drafter, tmp_path), model, target, [45], Arithmetic.INT8)
    all_logits = expected(drafter, model, 45)[0]
    assert 0 < np.abs(logits - np.take_along_axis(all_logits, tokens, 1)).max() < 0.1 * all_logits.std()


def test_a_smaller_vocabulary_is_mapped_to_the_targets(model, target, tmp_path):
    drafter, ids = blocks.reference(), torch.arange(5, tiny.VOCAB_SIZE, 3)
    weights = {"lm_head.weight": model.lm_head.weight.detach()[ids], "d2t": ids - torch.arange(len(ids))}
    name = blocks.as_speculators(
        blocks.save(drafter, tmp_path / "a"), tmp_path / "b", weights, draft_vocab_size=len(ids)
    )
    ((_, _, path),) = draft(name, model, target, [45])
    assert path == ids[expected(drafter, model, 45)[0][:, ids].argmax(1)].tolist()


@pytest.mark.parametrize("make", [lambda program: CpuRunner(program, 2), TorchRunner], ids=["kernels", "torch"])
def test_features_follow_their_pages_through_chunks_and_forks(make, target, tmp_path):
    model, drafter = tiny.model("qwen3", num_hidden_layers=3), blocks.reference()
    with torch.no_grad():
        features = drafter.fc(blocks.features_of(drafter, model, torch.tensor([TOKENS[:22]])))[0]
    store = blocks.tapped(model, blocks.save(drafter, tmp_path), target, make)
    store.reserve(4)
    forward(store, [Segment(TOKENS[:19], 0, [3, 1], 0)])
    forward(store, [Segment([*TOKENS[19:21], 5, 6], 19, [3, 1], 1), Segment([TOKENS[21]], 21, [3, 0], 1, fork=1)])
    np.testing.assert_allclose(store.read([3, 0], range(22)), torch.rms_norm(features, [64]), atol=3e-3)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"hidden_size": 32}, "hidden states of width 32, and the target's have 64"),
        ({"num_target_layers": 36}, "a target of 36 layers, and this one has 3"),
        (
            {"dflash_config": {"mask_token_id": 0, "target_layer_ids": [0, 3]}},
            r"layers \[0, 3\], and the target has 0 to 2",
        ),
        ({"vocab_size": 400}, "a vocabulary of 400 tokens, and the target has 320"),
        ({"dflash_config": {"mask_token_id": 320}}, "mask token 320"),
        ({"dflash_config": {"target_layer_ids": [0, 2]}}, "has no mask_token_id"),
        ({"block_size": 1}, "nothing to draft"),
        ({"intermediate_size": 96}, r"gate_proj.weight of .* is \[104, 64\], but its config needs \[96, 64\]"),
        ({"architectures": ["DFlash2DraftModel"]}, "has no conv_kernel_size"),
        ({"attention_bias": True}, "lacks the weight layers.0.self_attn.q_proj.bias"),
        ({"num_hidden_layers": 1, "layer_types": None}, "weights that are not supported, such as layers.1"),
        ({"speculators_model_type": "medusa"}, "of the type 'medusa'; supported are dflash"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_with_the_reason(change, reason, target, tmp_path):
    name = blocks.save(blocks.reference(), tmp_path)
    path = Path(name, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(StartupError, match=reason):
        blocks.load(name, target)


@pytest.mark.parametrize("shift", [-6, tiny.VOCAB_SIZE], ids=["below", "beyond"])
def test_a_map_to_tokens_that_the_target_lacks_is_refused(shift, target, tmp_path):
    weights = {"lm_head.weight": torch.ones(100, 64), "d2t": torch.full([100], shift)}
    source = blocks.save(blocks.reference(), tmp_path / "a")
    name = blocks.as_speculators(source, tmp_path / "b", weights, draft_vocab_size=100)
    with pytest.raises(StartupError, match="d2t does not lead to distinct tokens of the target"):
        blocks.load(name, target)


def test_the_target_names_a_drafter_whose_config_it_cannot_read(target, tmp_path):
    name = blocks.save(blocks.reference(), tmp_path)
    path = Path(name, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"block_size": "six"}))
    with pytest.raises(StartupError, match=name):
        blocks.taps_of(name, target)


def test_a_drafter_with_a_short_context_starts(target, tmp_path):
    name = blocks.save(blocks.reference(max_position_embeddings=48), tmp_path)
    planner = Blocks(blocks.load(name, target), "cpu").start(Setting(tiny.VOCAB_SIZE, 4, Sampler, 0))
    assert isinstance(planner, BlockPlanner)
