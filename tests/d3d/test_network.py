"""D3D's logits at every slot against the reference's, in the steps that the planner really makes."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from foredraft.decoding.drafter.ahead_planner import AheadPlanner
from foredraft.decoding.drafter.tree import Node
from foredraft.decoding.errors import StartupError
from foredraft.decoding.pages import PagePool
from foredraft.decoding.protocol import DrafterCosts, DraftParams, Stamp, Sync, Update
from foredraft.decoding.request import Request, Sampling
from foredraft.models.backends.choice import torch_backend
from foredraft.models.drafters.d3d.drafter import load_d3d, open_drafter
from foredraft.models.drafters.d3d.propose import propose_ahead
from foredraft.models.runner import Wrapper
from foredraft.models.sampling.lines import draw_line
from foredraft.models.sampling.propose import guess
from foredraft.models.sampling.sampler import Sampler, rank_candidates
from foredraft.text.configs.drafters import Kind, kind_in
from support import d3d, tiny

PROMPT = tuple(random.Random(0).choices(range(d3d.MASK), k=45))
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0}


class Watched(Wrapper):
    def run(self, batch):
        self.outputs = np.array((result := super().run(batch)).outputs)
        return result


def planned_blocks(runner, block):
    """Each block's text up to its anchor, and its outputs: the first window's, and those for the verdicts on it."""
    runner = Watched(runner)
    runner.reserve(64)
    planner = AheadPlanner(PagePool(64), DrafterCosts(1, 1, 1), block, tiny.CONTEXT, Sampler)
    request, params = Request("", PROMPT, 100, Sampling(temperature=0)), DraftParams((0.0,) * 6)
    for number in (1, 2):
        planner.receive(Sync(Stamp(0, number), {0: Update(request, len(PROMPT), (), params)}))
        while step := planner.plan():
            planner.record(step, propose_ahead(runner, step, tiny.VOCAB_SIZE))
            blocks = [expansion for expansion in step.expansions if expansion.segment.outputs]
            for expansion, outputs in zip(blocks, np.split(runner.outputs, len(blocks) or 1), strict=False):
                yield [*PROMPT, *(node.token for node in expansion.path)], outputs
        # The first runner-up gets a child, so that one block lies off the trunk.
        tree, verifying = planner.trees[0], {}
        runner_up = tree.root.children[1]
        tree.expand((runner_up,), [Node(7, 0.9)])
        line = [node := tree.root] + [node := node.children[0] for _ in range(5)]
        for node in reversed(line[1:]):
            verifying = {node.token: verifying}
        params = params._replace(verifying=verifying, max_branches=24, min_branch_chance=0)


@pytest.mark.parametrize(
    ("family", "settings", "load"),
    [
        ("qwen3", {}, d3d.load),
        ("qwen3", {}, lambda name: load_d3d(name, [torch_backend("cpu")])),
        ("qwen3", {"attention_bias": True, "rope_parameters": YARN, "tie_word_embeddings": True}, d3d.load),
        ("llama", {}, d3d.load),
    ],
    ids=["kernels", "torch", "biased, tied, with yarn", "from a Llama"],
)
@torch.no_grad()
def test_every_slot_of_every_block_has_the_references_logits(family, settings, load, tmp_path):
    drafter = tiny.model(family, **settings)
    blocks = list(planned_blocks(*load(d3d.save(drafter, tmp_path, use_qk_norm=family == "qwen3"))))
    for text, outputs in blocks:
        expected, (logits, tokens) = d3d.block_logits(drafter, torch.tensor([text]))[0].numpy(), np.split(outputs, 2, 1)
        np.testing.assert_allclose(logits, np.take_along_axis(expected, tokens.astype(int), 1), atol=2e-3)
        np.testing.assert_allclose(logits, -np.sort(-expected)[:, : logits.shape[1]], atol=2e-3)
    assert len(blocks) == 25 and len({len(text) for text, _ in blocks}) > 3
    assert any(text[len(PROMPT) + 1 :] == [7] for text, _ in blocks)


@pytest.mark.parametrize(
    "sampling",
    [Sampling(temperature=0), Sampling(3), Sampling(4, 2.0, top_k=5), Sampling(5, 0.5, top_p=0.8), Sampling(min_p=0.2)],
    ids=str,
)
def test_a_line_is_what_the_sampler_gives_slot_by_slot(sampling):
    rng, request = np.random.default_rng(0), Request("", (1, 2), 30, sampling, choice=2)
    tokens = np.array([rng.permutation(5000)[:64] for _ in range(15)], np.int32)
    logits = -np.sort(2 * rng.normal(size=(15, 64)).astype(np.float32))
    logits[12, 5] = np.nan
    sampler, path = Sampler(request), [9]
    line = draw_line(tokens, logits, request, sampler.history((1, 2), path))
    assert len(line.tokens) == 12
    expansion = SimpleNamespace(tree=SimpleNamespace(request=request), chance=1e9)
    for slot, (found, beliefs) in enumerate(zip(*line, strict=True)):
        expected = guess(expansion, rank_candidates(tokens[slot], logits[slot], sampler.row_sampling((1, 2), path)), 0)
        assert found[: len(expected)] == [each.token for each in expected]
        assert beliefs == pytest.approx([each.confidence for each in expected] + [0] * (8 - len(expected)))
        path.append(found[0])


@pytest.mark.parametrize(
    "mark",
    [
        {"model_type": "qwen3", "d3d_draft": True},
        {"model_type": "qwen3", "auto_map": {"AutoModelForCausalLM": "modeling_d3d.D3DForCausalLM"}},
        {"model_type": "d3d"},
        {"model_type": "sdar"},
    ],
    ids=str,
)
def test_each_of_its_makers_marks_is_known(mark):
    assert kind_in("", mark) is Kind.D3D


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"mask_token_id": None}, "mask token 151669 .* is not among its 320"),
        ({"use_sliding_window": True, "layer_types": ["sliding_attention"] * 2}, "has sliding layers"),
        ({"use_qk_norm": False}, "weights that are not supported, such as layers.0.self_attn.k_norm"),
        ({}, "their tokenizers differ"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_with_the_reason(change, reason, tmp_path):
    target = tiny.save(model := tiny.model("qwen3"), tmp_path / "target", corpus="quite other words, " * 9)
    with pytest.raises(StartupError, match=reason):
        open_drafter(d3d.save(model, tmp_path / "drafter", **change), target, "cpu", 1)
