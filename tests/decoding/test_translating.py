"""A drafter with another tokenizer."""

from collections import Counter

import pytest

from foredraft.decoding.output import Origin
from foredraft.decoding.request import Mode, Request, Sampling, Speculation
from foredraft.text.translation import Translation
from support import schedules, toy, vocabularies
from support.simulator import Simulation
from support.translated import PIECES, ToyTranslation, in_pieces, translated


@pytest.mark.parametrize("layers", ["attention", "hybrid"])
def test_random_schedules_change_no_text_and_show_the_drafter_its_own(layers):
    seen = sum((schedules.run_schedule(seed, layers, wrap=translated) for seed in range(25)), Counter())
    assert min(seen["accepted tokens"], seen["rows of pieces"], seen["ready windows"]) > 10


@pytest.mark.parametrize("mode", [Mode.SERIAL, Mode.PIPELINED])
@pytest.mark.parametrize("joins", [True, False])
def test_a_token_that_the_drafter_lacks_is_drafted_through_its_pieces(monkeypatch, mode, joins):
    if not joins:
        monkeypatch.setattr(ToyTranslation, "joined", lambda tokens: None)
    model = toy.target()
    request = Request("a", (1, 2), 200, Sampling(temperature=0), Speculation(mode, max_draft_tokens=6))
    simulation = Simulation(toy.ToyRunner(model), translated(toy.ToyRunner(in_pieces(model))))
    simulation.run([request])
    tokens = simulation.streams["a"].tokens
    assert [token.id for token in tokens] == toy.alone(model, request)
    for lacked in PIECES:
        accepted = [token.origin == Origin.ACCEPTED for token in tokens[100:] if token.id == lacked]
        assert (sum(accepted) >= len(accepted) / 2) == joins


def test_a_token_of_its_tokenizer_that_the_drafter_has_no_embedding_for_does_not_reach_it():
    model = toy.target()
    request = Request("a", (1, 2), 40, Sampling(temperature=0), drafter_prompt=(1, toy.VOCAB_SIZE, 2))
    simulation = Simulation(toy.ToyRunner(model), translated(toy.ToyRunner(in_pieces(model))))
    simulation.run([request])
    tokens = simulation.streams["a"].tokens
    assert [token.id for token in tokens] == toy.alone(model, request)
    assert any(token.origin == Origin.ACCEPTED for token in tokens)


def test_tokens_are_translated_by_what_they_spell():
    target, drafter = vocabularies.byte_level(), vocabularies.sentencepiece()
    translation = Translation(target, drafter)
    text = " the small ab é🙂"
    tokens = target.encode(text)
    assert drafter.decode(piece for token in tokens for piece in translation.for_drafter(token)) == text
    assert translation.for_drafter(target.end_of_turn) == (drafter.end_of_turn,)
    assert translation.for_target(drafter.end_of_turn) == target.end_of_turn
    assert translation.for_drafter(target.size + 5) == (0,)  # It only pads the vocabulary.

    (whole,) = drafter.encode_continuation(" ab")
    assert translation.for_target(whole) == target.encode(" ab")[0]
    (word,), letters = target.encode(" the"), [target.encode(each)[0] for each in " the"]
    assert (translation.joined(letters), translation.joined(letters[::-1])) == (word, None)
