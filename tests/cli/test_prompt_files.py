import pytest

from foredraft.decoding.errors import ForedraftError
from foredraft.tools.prompts import Prompt, read_prompts, select

ROWS = '{"category": "qa", "turns": ["Café\u2028?", "More"]}\n\n{"turns": ["Fix it"], "prediction": "x = 1"}\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("text", "prompts"),
    [
        (ROWS, [Prompt("Café\u2028?", "qa"), Prompt("Fix it", prediction="x = 1")]),
        ('{"Turns": ["a"], "CATEGORY": "QA", "Prediction": "b"}', [Prompt("a", "QA", "b")]),
        ("\n{a, b} is a set\n  \nCafé", [Prompt("{a, b} is a set"), Prompt("Café")]),
    ],
)
def test_files_are_read_however_they_were_saved(tmp_path, encoding, newline, text, prompts):
    (tmp_path / "prompts").write_text(text, encoding, newline=newline)
    assert read_prompts(tmp_path / "prompts") == prompts


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b" \n", "holds no prompt"),
        (b'{"turns": ["a"]}\n\n{"turns": ["b"', "line 3: not a JSON object"),
        (b'{"prompt": "a"}', "line 1: turns: Field required"),
        (b'{"turns": "a"}', "line 1: turns: "),
        (b'{"turns": [" "]}', "line 1: the first turn is empty"),
        (b'{"turns": ["a"]}\n{"turns": ["caf\xe9"]}', "line 2: not UTF-8"),
    ],
)
def test_a_bad_file_is_refused_by_line(tmp_path, content, cause):
    (tmp_path / "prompts.jsonl").write_bytes(content)
    with pytest.raises(ForedraftError, match=cause):
        read_prompts(tmp_path / "prompts.jsonl")


def test_a_long_prompt_does_not_use_up_its_category():
    prompts = [Prompt("too long", "a"), Prompt("1", "a"), Prompt("2", "b"), Prompt("3", "a")]
    assert select(prompts, per_category=1, max_chars=3) == prompts[1:3]
