"""The quick form of support/combinations.py, with one pair for each kind of drafter, and bugs that it must catch."""

from collections import Counter
from dataclasses import replace
from itertools import chain

import pytest

from foredraft.models.backends.cpu.states import States
from foredraft.models.families.registry import FAMILIES
from foredraft.models.sampling import verify
from foredraft.models.sampling.sampler import Sampler
from support.combinations import SEEDS_FOR_A_PAIR, ChangedTextError, LoadedPair, pair_of
from support.drawn_pairs import DRAFTERS, FORMATS, Pair

# The long form draws these too. Each layout of quantised weights takes a second to compile, so few are here.
PAIRS = [
    Pair("gpt_oss", "gptq-ordered", "model", variant=13),
    Pair("gemma3_text", "Q8_0", "other tokenizer", variant=11),
    Pair("gpt2", "float16", "no family", variant=0),
    Pair("granitemoehybrid", "F16", "ngram", variant=1),
    Pair("nemotron_h", "float32", "DFlash", variant=0),
    Pair("mixtral", "bfloat16", "DFlash2", variant=0),
    Pair("gemma4_text", "int8", "DSpark", variant=0),
    Pair("lfm2", "Q8_0", "D3D", variant=0),
    Pair("llama", "int8", "EAGLE-3", variant=0),
    Pair("qwen3_5_moe_text", "bfloat16", "MTP", variant=0),
]


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_drawn_requests_and_faults_change_no_token_while_drafts_are_accepted(tmp_path, drafter):
    (pair,) = (pair for pair in PAIRS if pair.drafter == drafter)
    loaded, seen, first = LoadedPair(pair, tmp_path), Counter(), 4 * PAIRS.index(pair)
    for seed in range(first, first + 4):
        seen.update(loaded.run(seed))
    assert seen["drafter", drafter] and seen["corrected"], seen


def test_the_long_form_draws_every_family_format_and_drafter():
    pairs = set(map(pair_of, range(2000)))
    assert {pair.family for pair in pairs} == set(FAMILIES)
    assert {pair.format for pair in pairs} == set(chain(*FORMATS))
    assert {pair.drafter for pair in pairs} == set(DRAFTERS)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return LoadedPair(Pair("qwen3_5_text", "float32", "model", variant=0), tmp_path_factory.mktemp("hybrid"))


def keep_every_draft(rule, processed, proposal, pick):
    return proposal.token


def forget_the_window(sampler, raw, text, path, process=Sampler.process):
    return process(sampler, raw, text, [])


def replay_backwards(states, segments, locate=States.locate):
    uses = [each.state and each.state._replace(replay=each.state.replay[::-1]) for each in segments]
    return locate(states, [replace(each, state=use) for each, use in zip(segments, uses, strict=True)])


@pytest.mark.parametrize(
    ("owner", "name", "bug"),
    [
        (verify, "decide", keep_every_draft),
        (Sampler, "process", forget_the_window),
        (States, "locate", replay_backwards),
    ],
)
def test_a_planted_bug_is_caught(hybrid, monkeypatch, owner, name, bug):
    """None of them shows without drafts, so the target alone is still right."""
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises(ChangedTextError):
        for seed in range(SEEDS_FOR_A_PAIR):
            hybrid.run(seed)
