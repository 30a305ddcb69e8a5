"""lm-eval's log-likelihoods through the server, against its own through transformers in float32."""

import json

import lm_eval
import pytest
from lm_eval.tasks import TaskManager
from serving import calling

pytestmark = calling

# The right choice comes first. The lengths differ, so that a batch is ragged.
QUESTIONS = [
    ("What colour is a ripe banana?", ["yellow", "blue", "a deep, glossy black"]),
    ("How many legs has a spider?", ["eight", "6", "one hundred and twelve"]),
    ("Quelle est la capitale de l'Islande ?", ["Reykjavík", "Besançon", "São Paulo"]),
    ("日本の首都はどこですか?", ["東京", "大阪", "🗼"]),
    ("What does this print?\n\nfor i in range(2):\n\tprint(i, end='')", ["01", "12", "0\n1\n"]),
    ("Which token ends a text?", ["<|end_of_text|>", "<tool_call>", "a full stop"]),
    ("The tide rose and the tide fell. " * 40 + "What rose?", ["the tide", "the price of bread", "nothing"]),
    ("2 + 2?", ["4", "5", "22"]),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("task")
    rows = (json.dumps({"question": question, "choices": choices}) for question, choices in QUESTIONS)
    (folder / "questions.jsonl").write_text("\n".join(rows))
    task = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "questions.jsonl")}, "cache_dir": str(folder / "cache")},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "quiz.yaml").write_text(json.dumps(task))
    return folder


def scores(folder, backend, **model_args):
    """A (log-likelihood, is greedy) for each choice of each question."""
    tasks = TaskManager(include_path=str(folder), include_defaults=False)
    results = lm_eval.simple_evaluate(backend, model_args, ["quiz"], batch_size=8, device="cpu", task_manager=tasks)
    return [score for sample in results["samples"]["quiz"] for score in sample["filtered_resps"]]


@pytest.fixture(scope="module")
def reference(server, folder):
    return scores(folder, "hf", pretrained=server.model, dtype="float32")


def test_log_likelihoods_are_those_of_transformers(server, folder, reference, record_property):
    served = scores(folder, "local-completions", base_url=f"{server.url}/v1/completions", model=server.model)
    assert len(served) == sum(len(choices) for _, choices in QUESTIONS)
    largest = max(abs(ours[0] - theirs[0]) for ours, theirs in zip(served, reference, strict=True))
    record_property(f"largest difference of {len(served)}", f"{largest:.1e}")
    assert largest < 1e-3
    assert [is_greedy for _, is_greedy in served] == [is_greedy for _, is_greedy in reference]
