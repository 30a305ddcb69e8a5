import pytest
from tokenizers import pre_tokenizers

from foredraft.decoding.errors import StartupError
from foredraft.text.tokenizer import Tokenizer
from foredraft.text.translation import have_same_tokens
from support import gguf_files, tiny

TEXTS = [tiny.CORPUS, "a  1234 ½\n\n\t x   ", "nai\u0308ve It'S", "<|start|>the<|end|> <|end", "[PAD322]"]


@pytest.fixture
def load(tmp_path):
    """From keys under `tokenizer.ggml`, and others in full, to a tokenizer."""

    def load(architecture="llama", others=None, **keys):
        keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | (others or {})
        made = tiny.model(architecture, tie_word_embeddings=True)
        return Tokenizer.load(gguf_files.write(tmp_path / "m.gguf", made, architecture, keys))

    return load


def spell(tokenizer, text):
    return [tokenizer.token_bytes(token).decode() for token in tokenizer.encode(text)]


def test_it_is_the_originals_tokenizer(load, tiny_tokenizer):
    tokenizer = load(others=gguf_files.vocabulary(tiny.VOCAB_SIZE + 8))
    assert [tokenizer.encode(text) for text in TEXTS] == [tiny_tokenizer.encode(text) for text in TEXTS]
    chat = [{"role": "user", "content": "the <|end|> words"}]
    assert tokenizer.encode_chat(chat) == tiny_tokenizer.encode_chat(chat)
    assert (tokenizer.size, tokenizer.eos_ids) == (tiny_tokenizer.size, tiny_tokenizer.eos_ids)
    assert tokenizer.sampling_defaults == {}
    assert have_same_tokens(tokenizer, tiny_tokenizer)


def words(*spellings, kind=1):
    """The keys of a byte-level vocabulary in which these tokens follow <s> and </s>, and merge from the left."""
    joined = [word[:end] for word in spellings for end in range(2, len(word) + 1)]
    tokens = list(dict.fromkeys(["<s>", "</s>", *spellings, *joined, *sorted(pre_tokenizers.ByteLevel.alphabet())]))
    kinds = [3, 3] + [kind] * len(spellings) + [1] * (len(tokens) - len(spellings) - 2)
    return {"tokens": tokens, "token_type": kinds, "merges": [f"{word[:-1]} {word[-1]}" for word in joined]}


@pytest.mark.parametrize(
    ("rule", "pieces"),
    [
        ("gpt-2", ["aB", "'s", " ", " ", "1234"]),
        ("smollm", ["aB", "'s", "  ", *"1234"]),
        ("llama-bpe", ["<s>", "aB", "'s", " ", " ", "123", "4"]),
        ("dbrx", ["aB", "'s", " ", " ", "123", "4"]),
        ("glm4", ["aB", "'s", " ", " ", "123", "4"]),
        ("lfm2", ["<s>", "aB", "'s", " ", " ", "123", "4"]),
        ("qwen35", ["aB", "'s", " ", " ", *"1234"]),
        ("qwen2", ["aB", "'s", " ", " ", *"1234"]),
        ("tekken", ["<s>", "a", "B", "'s", " ", " ", *"1234"]),
        ("gpt-4o", ["a", "B's", " ", " ", "123", "4"]),
    ],
)
def test_each_rule_splits_in_its_own_way(load, rule, pieces):
    assert spell(load(pre=rule, **words("1234", "ĠĠ", "aB", "B's", "'s")), "aB's  1234") == pieces


def test_accents_are_composed_and_whole_words_taken_only_where_the_original_does(load):
    keys = words("Ã©", "abc") | {"merges": ["Ã ©"], "add_bos_token": False}
    assert spell(load(pre="qwen2", **keys), "abc e\u0301") == [*"abc é"]
    llama3 = load(pre="llama-bpe", **keys)
    assert spell(llama3, "abc") == ["abc"]
    assert llama3.decode(llama3.encode("e\u0301")) == "e\u0301"


def test_qwen35_keeps_a_mark_with_its_letter(load):
    keys = words("xÌģ")  # An x and an acute accent, which have no composed form.
    assert [len(load(pre=rule, **keys).encode("x\u0301")) for rule in ("qwen35", "qwen2")] == [1, 3]


def test_granites_experts_do_not_isolate_digits_although_the_file_names_refacts_rule(load):
    keys, experts = words("ĠĠ"), {".expert_count": 8, ".expert_used_count": 3}
    assert spell(load(pre="refact", **keys), "  1") == ["  ", "1"]
    assert spell(load("granitemoe", experts, pre="refact", **keys), "  1") == [" ", " ", "1"]


def test_the_end_of_a_message_does_not_stop_gpt_oss(load):
    assert load(**words("<|end|>", kind=3)).eos_ids == {1, 2}
    assert load(eot_token_id=2, **words("<|end|>", "<|return|>", "<|call|>", kind=3)).eos_ids == {1, 3, 4}


def test_stop_tokens_sampling_and_templates_come_from_the_file(load):
    keys = words("<a>", "<b>", "<|im_end|>", "<|im_start|>", "<think>", kind=3)
    keys["token_type"][6] = 4
    others = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20, "general.sampling.penalty_repeat": 1.1}
    others |= {"tokenizer.chat_template": "{{ bos_token }}", "tokenizer.chat_templates": ["tool_use"]}
    others |= {"tokenizer.chat_template.tool_use": "tools"}
    tokenizer = load(others=others, eot_token_id=2, eom_token_id=3, add_bos_token=True, **keys)
    assert tokenizer.eos_ids == {1, 2, 3, 4}
    assert tokenizer.sampling_defaults == {"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.1}
    assert tokenizer.encode("<|im_start|><think>") == [0, 5, 6]
    assert tokenizer.decode([0, 5, 6]) == "<think>"
    assert tokenizer.encode_chat([{"role": "user", "content": ""}]) == [0]


def sentencepiece(**others):
    """'bc' has a better score than 'ab', and a higher id."""
    pieces = {"<s>": 3, "</s>": 3, "<unk>": 2, "<0xC3>": 6, "<0xA9>": 6, "   ": 4}
    pieces |= dict.fromkeys(["▁▁", "ab", "bc", "▁a", "▁", "a", "b", "c"], 1)
    scores = [{"bc": -1.0, "ab": -2.0}.get(piece, -3.0) for piece in pieces]
    keys = {"model": "llama", "pre": "default", "merges": None}
    return keys | {"tokens": list(pieces), "token_type": list(pieces.values()), "scores": scores} | others


def test_sentencepiece_merges_by_score_and_falls_back_to_bytes(load):
    tokenizer = load(**sentencepiece())
    assert spell(tokenizer, "abc</s>b") == ["<s>", " a", "bc", "</s>", " ", "b"]
    assert tokenizer.encode("é")[-2:] == [3, 4]
    assert tokenizer.first_space_is_a_marker


@pytest.mark.parametrize(
    ("architecture", "keys", "text", "pieces"),
    [
        ("llama", {"add_space_prefix": False}, "b   c", ["b", "   ", "c"]),
        ("llama", {"metaspace.prepend_scheme": "first"}, "b</s>b", [" ", "b", "</s>", "b"]),
        ("llama", {"scores": [-1000.0] * 14}, "c  a", [" ", "c", " ", " a"]),
        ("phi3", {}, "</s>\n b", ["</s>", " ", "b"]),
    ],
    ids=["no space in front", "a space only at the start", "no scores", "phi3 strips"],
)
def test_sentencepieces_variants(load, architecture, keys, text, pieces):
    assert spell(load(architecture, **sentencepiece(**keys)), text) == ["<s>", *pieces]


def test_gemma4_merges_by_its_list_and_its_markers_are_special(load):
    keys = sentencepiece(model="gemma4", pre=None, merges=["a b", "b c"])
    keys["tokens"][5] = "<|tool_response>"
    tokenizer = load("gemma2", **keys)
    assert spell(tokenizer, "abc b") == ["<s>", "ab", "c", " ", "b"]
    assert (tokenizer.eos_ids, tokenizer.decode([5])) == ({1, 5}, "")


@pytest.mark.parametrize(
    ("keys", "told"),
    [({"token_type": [1]}, "not one for each token"), ({"merges": ["no such"]}, "merge .no such. joins no two tokens")],
)
def test_a_damaged_vocabulary_is_one_line(load, keys, told):
    with pytest.raises(StartupError, match=told):
        load(**keys)
