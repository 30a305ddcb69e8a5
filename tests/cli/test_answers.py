import re

import pytest

from foredraft.decoding.request import Margin, Mode, Sampling, Speculation
from support.scripted_front import scripted_front

SAID = "the small model guesses 🙂 naïve words"


@pytest.fixture
def front(tiny_tokenizer):
    with scripted_front(tiny_tokenizer, SAID) as running:
        yield running


@pytest.fixture
def generate(foredraft, front):
    return lambda *flags, **streams: foredraft("generate", "--server", front.address, *flags, **streams)


def user(text):
    return {"role": "user", "content": text}


def test_the_answer_goes_to_stdout_and_its_statistics_to_stderr(generate):
    result = generate("hello", "--seed", 7, "--max-tokens", 3)
    assert (result.status, result.out[-1]) == (0, "\n")
    assert SAID.startswith(result.out[:-1]) and len(result.out) > 3
    assert "3 tokens (length)" in result.err
    assert "acceptance 67% (2 of 3 drafted), 3.00 tokens per target pass" in result.err
    assert "seed 7, guarantee SAME_TOKENS" in result.err
    assert "tokens/s" in generate("hello").err


def test_the_chat_template_is_used_unless_the_prompt_is_raw(generate, front, tiny_tokenizer):
    generate("hello", "--system", "be brief")
    generate("-", "--raw", stdin="hello")
    chat, raw = (list(request.prompt) for request in front.engine.requests)
    assert chat == tiny_tokenizer.encode_chat([{"role": "system", "content": "be brief"}, user("hello")])
    assert raw == tiny_tokenizer.encode("hello")


def test_flags_reach_the_request(generate, front):
    flags = """--seed 3 --temperature 0.5 --top-k 9 --top-p 0.8 --min-p 0.1 --repetition-penalty 1.2
        --presence-penalty 0.3 --frequency-penalty 0.4 --logit-bias 5=-1.5 --logit-bias 6=2
        --max-tokens 40 --min-tokens 1 --stop guesses --stop-token-id 9 --ignore-eos
        --mode serial --max-draft-tokens 3 --rule margin --delta 0.5"""
    assert generate("hello", *flags.split()).out == "the small model \n"
    (request,) = front.engine.requests
    assert request.sampling == Sampling(3, 0.5, 9, 0.8, 0.1, 1.2, 0.3, 0.4, ((5, -1.5), (6, 2.0)))
    assert (request.max_tokens, request.min_tokens, request.end_tokens) == (40, 1, {9})
    assert request.speculation == Speculation(Mode.SERIAL, 3, Margin(0.5))


@pytest.mark.parametrize("flags", [[], ["--color"]])
def test_a_model_cannot_drive_the_terminal(generate, front, tiny_tokenizer, flags):
    front.engine.script = [*tiny_tokenizer.encode("a\x1b]0;title\x07\r\x9b2J\tb\nc"), *tiny_tokenizer.eos_ids]
    out = re.sub("\x1b\\[(0|3[123])m", "", generate("hello", *flags).out)
    assert out == "a\\x1b]0;title\\x07\\x0d\\x9b2J\tb\nc\n"


def test_color_marks_each_token_by_its_origin(generate, front, tiny_tokenizer):
    a, b, c, d = (tiny_tokenizer.encode(letter)[0] for letter in "abcd")
    start = tiny_tokenizer.encode("<|start|>")[0]
    front.engine.script = [a, b, c, start, d, a]  # Every third is a correction.
    green, red, plain = "\x1b[32m", "\x1b[31m", "\x1b[0m"
    expected = f"{green}ab{plain}{red}c{plain}{green}d{plain}{red}a{plain}\n"
    assert generate("hello", "--color", "--max-tokens", 6).out == expected


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([""], "the prompt is empty"),
        (["\udcff"], "not valid UTF-8"),
        (["x", "--temperature", "nan"], "temperature"),
        (["x", "--regex", "("], "regex"),
        (["x", "--json-schema", "{"], "json_schema"),
    ],
)
def test_bad_input_gets_one_line(generate, flags, cause):
    result = generate(*flags)
    assert (result.status, result.out, result.err.count("\n")) == (1, "", 1)
    assert cause in result.err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--seed", "-1"], "seed"),
        (["--k", "2"], "the exact rule takes no k"),
        (["--raw", "--system", "s"], "--system cannot go with --raw"),
        (["--target", "other"], "--target cannot go with --server"),
        (["--timeline", "t.json"], "--timeline cannot go with --server"),
        (["--server", "http://127.0.0.1:9000"], "is not HOST:PORT"),
    ],
)
def test_a_wrong_command_line_has_its_own_status(generate, flags, cause):
    result = generate("x", *flags)
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert cause in result.err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_piped_prompt_is_read_however_it_was_saved(generate, front, tiny_tokenizer, encoding):
    generate("-", "--raw", stdin="naïve\r\ncafé".encode(encoding))
    assert list(front.engine.requests[0].prompt) == tiny_tokenizer.encode("naïve\ncafé")


def test_a_piped_chat_loses_its_byte_order_mark(foredraft, front, tiny_tokenizer):
    foredraft("chat", "--server", front.address, stdin="café\r\n".encode("utf-8-sig"))
    assert list(front.engine.requests[0].prompt) == tiny_tokenizer.encode_chat([user("café")])
    assert "not UTF-8" in foredraft("chat", "--server", front.address, stdin=b"caf\xe9\n").err


def test_chat_remembers_until_it_is_cleared(foredraft, front, tiny_tokenizer):
    result = foredraft("chat", "--server", front.address, stdin="one\n\ntwo\n/clear\nthree\n")
    assert (result.status, result.out) == (0, f"{SAID}\n" * 3)
    conversations = [[user("one")], [user("one"), {"role": "assistant", "content": SAID}, user("two")], [user("three")]]
    assert [list(request.prompt) for request in front.engine.requests] == [
        tiny_tokenizer.encode_chat(messages) for messages in conversations
    ]
