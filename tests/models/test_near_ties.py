"""The check at load lets a router's near tie go either way, and still catches a wrong rule."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from foredraft.decoding.errors import StartupError
from foredraft.models import selfcheck
from foredraft.models.backends.torch.runner import TorchRunner
from foredraft.models.loading import load_target
from foredraft.models.program.builder import Builder
from foredraft.models.program.operations import Route
from foredraft.models.reference import TOLERANCE, Reference
from support import tiny

PROBE = selfcheck.probe_tokens(tiny.VOCAB_SIZE, 31)


def logits_with_lead(model, lead):
    """Edits the first router so that, in its closest row, the runner-up has this `lead` over the last one chosen."""
    router, seen = model.model.layers[0].mlp.router, []
    with router.register_forward_hook(lambda _module, _inputs, results: seen.append(results[0])):
        tiny.logits(model, PROBE)
    best = seen[0].topk(model.config.num_experts_per_tok + 1)
    margin, row = (best.values[:, -2] - best.values[:, -1]).min(0)
    router.bias[best.indices[row, -1]] += margin + lead
    return selfcheck.probe_logits(TorchRunner(tiny.program(model)))


def test_a_near_tie_may_go_either_way():
    model = tiny.model("gpt_oss").requires_grad_(False)
    one_way = logits_with_lead(model, -1e-5)
    reference = Reference.of(model, PROBE, torch.float32, "cpu", rounds=False)
    other_way = logits_with_lead(model, 1e-5)
    assert np.abs(other_way - reference.logits).max() > 10 * TOLERANCE * reference.logits.std()
    assert reference.agrees_with(one_way) and reference.agrees_with(other_way)


def test_with_no_near_tie_a_model_with_experts_is_held_to_the_narrow_bound():
    reference = Reference.of(tiny.model("gpt_oss"), PROBE, torch.float32, "cpu", rounds=False)
    assert not reference.agrees_with(1.01 * reference.logits)


@pytest.mark.parametrize(
    ("mistake", "settings"),
    [
        ({"bias": None}, {}),
        ({"kept_groups": 4}, {"dtype": "bfloat16", "kernels": "vendor"}),
        ({"renormalize": False}, {"quantization": "int4"}),
    ],
    ids=str,
)
def test_a_wrong_routing_rule_is_caught_under_any_rounding(mistake, settings, tmp_path, monkeypatch):
    tiny.model("glm4_moe", n_group=4, topk_group=2, first_k_dense_replace=0).save_pretrained(tmp_path)
    load_target(str(tmp_path), allow_fallback=False, **settings)
    record = Builder._record

    def record_wrongly(self, op):
        return record(self, replace(op, routing=op.routing._replace(**mistake)) if isinstance(op, Route) else op)

    monkeypatch.setattr(Builder, "_record", record_wrongly)
    with pytest.raises(StartupError, match="logits differ from transformers'"):
        load_target(str(tmp_path), allow_fallback=False, **settings)
