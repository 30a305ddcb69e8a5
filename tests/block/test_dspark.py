"""DSpark against a reference in plain torch."""

import json
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from foredraft.decoding.errors import StartupError
from foredraft.decoding.request import Mode, Request, Sampling, Speculation
from foredraft.text.hub import fetch_pair
from support import blocks, d3d, dspark, tiny
from support.rough_ride import check_rough_ride
from support.simulator import Simulation

TEXT = [(11 + 7 * i * i) % 300 + 2 for i in range(30)]


@pytest.fixture(scope="module")
def model():
    return d3d.ring_target(num_hidden_layers=3, layer_types=["linear_attention", "full_attention", "linear_attention"])


@pytest.fixture(scope="module")
def target(model, tmp_path_factory):
    return tiny.save(model, tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="module")
def fitted(model, tmp_path_factory):
    drafter = dspark.Dspark("vanilla")
    drafter.fit(model.requires_grad_(False), d3d.continuations(model, 24, 30))
    return drafter, drafter.save(tmp_path_factory.mktemp("dspark"))


@pytest.mark.parametrize("kind", ["vanilla", "gated", "rnn"])
def test_every_slot_has_the_references_logits(kind, model, target, tmp_path):
    drafter = dspark.Dspark(kind)
    expected = drafter.block_after(model, TEXT)
    assert dspark.largest_error(drafter.save(tmp_path), model, target, TEXT, expected) < 5e-3


def test_the_speculators_format_may_have_a_smaller_vocabulary(model, target, tmp_path):
    drafter, ids = dspark.Dspark("vanilla"), torch.arange(5, tiny.VOCAB_SIZE, 3)
    name = drafter.save(tmp_path)
    tensors = load_file(file := Path(name, "model.safetensors"))
    tensors["markov_head.markov_w2.weight"] = tensors["markov_head.markov_w2.weight"][ids]
    save_file(tensors | {"lm_head.weight": model.lm_head.weight[ids], "d2t": ids - torch.arange(len(ids))}, file)
    settings = {"speculators_model_type": "dspark", "transformer_layer_config": drafter.body.config.to_dict()}
    settings |= {"aux_hidden_state_layer_ids": [tap + 1 for tap in drafter.body.target_layer_ids]}
    settings |= {"block_size": blocks.BLOCK, "mask_token_id": blocks.MASK, "markov_rank": dspark.RANK}
    Path(name, "config.json").write_text(json.dumps(settings | {"draft_vocab_size": len(ids)}))
    forbidden = torch.full([tiny.VOCAB_SIZE], -np.inf).index_fill(0, ids, 0)
    drafter.markov_head.markov_w2.bias = torch.nn.Parameter(forbidden)
    assert dspark.largest_error(name, model, target, TEXT, drafter.block_after(model, TEXT)) < 5e-3


def test_each_pass_gives_as_many_tokens_as_the_references(fitted, model, target, monkeypatch):
    # The reference has neither lookup nor a track record, and either can put another token first.
    monkeypatch.setattr("foredraft.decoding.drafter.calibration.Calibration.learn", lambda *_: None)
    drafter, name = fitted
    simulation = Simulation(blocks.tapped(model, name, target), blocks.load(name, target))
    simulation.drafter.planner.make_sources = lambda request: []
    simulation.run()
    (stream,) = simulation.run([Request("", tuple(TEXT[:9]), 80, Sampling(temperature=0), Speculation(Mode.SERIAL))])
    theirs = dspark.tokens_by_pass(partial(drafter.block_after, model), TEXT[:9] + stream.ids, 9)
    assert list(Counter(stream.times).values())[1:] == theirs
    assert sum(theirs) / len(theirs) > 3 and len(set(theirs)) > 2, theirs


def test_a_quantised_hybrid_target_keeps_its_text_through_a_warm_cache_preemption_and_a_kill(fitted, model, target):
    check_rough_ride(model, blocks.load(fitted[1], target), blocks.taps_of(fitted[1], target))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"architectures": ["Gemma4DSparkModel"]}, "is a Gemma4DSparkModel; of DSpark, only Qwen3DSparkModel"),
        ({"markov_head_type": "attention"}, "the Markov head 'attention'; supported are vanilla, gated, rnn"),
        ({"markov_head_type": "rnn", "sample_from_anchor": False}, "'rnn', which is served only with sample_from"),
    ],
)
def test_another_variant_is_refused_from_its_config_alone(change, reason, target, tmp_path):
    name = dspark.Dspark("vanilla").save(tmp_path, **change)
    Path(name, "model.safetensors").unlink()
    with pytest.raises(StartupError, match=reason):
        fetch_pair(target, name)
