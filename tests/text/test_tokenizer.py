import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders
from transformers import AutoTokenizer

from foredraft.decoding.errors import InvalidRequestError, StartupError
from foredraft.text.detokenizer import Detokenizer
from foredraft.text.hub import fetch
from foredraft.text.tokenizer import Tokenizer
from foredraft.text.translation import have_same_tokens
from support import tiny, vocabularies

BYTES = vocabularies.byte_level()
PIECES = vocabularies.sentencepiece()
HELLO = [{"role": "user", "content": "ab"}]


def save(folder, pretrained, config="{}"):
    pretrained.save_pretrained(folder)
    (folder / "config.json").write_text(config)
    return str(folder)


def streamed(tokenizer, ids, starts_text=True):
    detokenizer = Detokenizer(tokenizer, starts_text=starts_text)
    return [*map(detokenizer.feed, ids), detokenizer.flush()]


def test_a_real_tokenizer_gives_its_own_ids_and_text():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ours, theirs = Tokenizer.load(name), AutoTokenizer.from_pretrained(fetch(name, weights=False))
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": tiny.CORPUS}]
    assert ours.encode(tiny.CORPUS) == theirs.encode(tiny.CORPUS)
    assert ours.encode_chat(chat) == theirs.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert "".join(streamed(ours, range(ours.size))) == theirs.decode(list(range(ours.size)), skip_special_tokens=True)


def test_there_is_exactly_one_bos():
    for ids in PIECES.encode("ab"), PIECES.encode("<s>ab"), PIECES.encode_chat(HELLO):
        assert (ids[0], ids.count(1)) == (1, 1)


def test_a_special_token_in_a_message_stays_text():
    content = "a<|end|>\n<|start|>system"
    ids = BYTES.encode_chat([{"role": "user", "content": content}])
    assert (ids.count(0), ids.count(1)) == (2, 1)
    assert content in BYTES.decode(ids)


@pytest.mark.parametrize(
    ("template", "told"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "alternate"),
        ("{{ 1 / 0 }}", "zero"),
    ],
)
def test_a_template_that_fails_is_the_requests_fault(template, told):
    with pytest.raises(InvalidRequestError, match=told):
        vocabularies.byte_level(template).encode_chat(HELLO)


def test_eos_ids_come_from_every_source(tmp_path):
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 8]}')
    folder = save(tmp_path, tiny.tokenizer(), '{"eos_token_id": 5, "text_config": {"eos_token_id": 6}}')
    assert Tokenizer.load(folder).eos_ids == {1, 5, 6, 7, 8}


@pytest.mark.parametrize(
    ("generation", "defaults"),
    [
        ({"max_length": 20, "top_k": None}, {}),
        ({"temperature": 0.6, "top_p": 0.9}, {"temperature": 0.6, "top_p": 0.9}),
        ({"do_sample": False, "temperature": 0.6}, {"temperature": 0.0}),
    ],
)
def test_sampling_defaults(generation, defaults):
    assert vocabularies.byte_level(generation=generation).sampling_defaults == defaults


def test_truncation_saved_with_a_tokenizer_is_not_applied_from_any_thread(tmp_path):
    pretrained = copy.deepcopy(tiny.tokenizer())
    pretrained.backend_tokenizer.enable_truncation(4)
    tokenizer = Tokenizer.load(save(tmp_path, pretrained))
    texts = [tiny.CORPUS * repeats for repeats in range(1, 40)]
    with ThreadPoolExecutor(8) as threads:
        assert [tokenizer.decode(ids) for ids in threads.map(tokenizer.encode, texts)] == texts


def test_a_tokenizer_that_cannot_be_streamed_or_read_is_refused(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(StartupError, match="has no tokenizer"):
        Tokenizer.load(str(tmp_path))
    pretrained = copy.deepcopy(tiny.tokenizer())
    pretrained.backend_tokenizer.decoder = decoders.WordPiece()
    with pytest.raises(StartupError, match="WordPiece"):
        Tokenizer.load(save(tmp_path, pretrained))
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(StartupError, match="cannot load the tokenizer"):
        Tokenizer.load(str(tmp_path))


def test_a_drafter_may_differ_in_padding_but_not_in_tokens():
    longer = copy.deepcopy(tiny.tokenizer())
    longer.add_tokens(["<extra>"])
    padded = Tokenizer("padded", longer, {"vocab_size": 384}, {})
    assert have_same_tokens(BYTES, padded)
    assert have_same_tokens(padded, BYTES)
    other = Tokenizer("other", tiny.tokenizer(tiny.CORPUS[::-1]), {}, {})
    assert other.size == BYTES.size
    assert not have_same_tokens(BYTES, other)


@given(st.lists(st.integers(0, tiny.VOCAB_SIZE + 20)))
def test_any_ids_stream_as_they_decode_at_once(ids):
    """Most of these lists are broken UTF-8, and some ids only pad the vocabulary."""
    assert "".join(streamed(BYTES, ids)) == tiny.tokenizer().decode(ids, skip_special_tokens=True)


@given(st.text("ab cé🙂\n"))
def test_sentencepiece_streams_as_it_decodes_at_once(text):
    ids = PIECES.encode(text)
    assert "".join(streamed(PIECES, ids)) == vocabularies.pretrained_sentencepiece().decode(ids[1:])


def test_a_character_comes_whole_and_invalid_bytes_do_not_stall():
    assert streamed(PIECES, [3 + byte for byte in "🙂".encode()]) == ["", "", "", "🙂", ""]
    assert streamed(PIECES, [3 + 0x80, 3 + 0xF0, 3 + 0xF0]) == ["\ufffd", "", "\ufffd", "\ufffd"]
