"""`foredraft pair` on the tiny pair, and against what the real server counts."""

import contextlib
import io
import itertools
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from foredraft.cli.main import main
from foredraft.decoding.batch import StateSizes
from foredraft.decoding.control.controller import Controller
from foredraft.decoding.control.costs import CostTable
from foredraft.decoding.drafter.lookup import Repetition
from foredraft.decoding.drafter.planner import Planner
from foredraft.decoding.protocol import DrafterCosts
from foredraft.decoding.request import Request, Speculation
from foredraft.decoding.target.scheduler import Scheduler
from foredraft.models.memory import CacheSize
from foredraft.models.sampling.propose import propose
from foredraft.models.sampling.sampler import Sampler
from foredraft.tools.engine import LocalEngine, cache_for
from foredraft.tools.pair import measure, rehearsal, speed
from foredraft.tools.pair.code import FENCE, OPENING
from foredraft.tools.pair.records import Mark, read_results
from foredraft.tools.pair.writing import Writer
from support import tiny, toy

PROMPTS = [("the small model guesses", "qa"), ("naïve café, 日本語", "qa"), ("count the words", "python")]
MAX_TOKENS = 24
SMALL = ("--temperature", "0,1", "--top-k", "0", "--max-tokens", MAX_TOKENS)


def pair(*flags):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        try:
            status = main(["pair", *map(str, flags)])
        except SystemExit as exit:
            status = exit.code
    return SimpleNamespace(status=status, out=out.getvalue(), err=err.getvalue())


@pytest.fixture(scope="module")
def flags(tmp_path_factory, tiny_target, tiny_drafter):
    path = tmp_path_factory.mktemp("pair") / "prompts.jsonl"
    lines = [json.dumps({"turns": [text], "category": category}, ensure_ascii=False) for text, category in PROMPTS]
    path.write_text("\n".join(lines), encoding="utf-8-sig", newline="\r\n")
    return ("--target", tiny_target, "--drafter", tiny_drafter, "--prompts", path, "--threads", 1, "--device", "cpu")


@pytest.fixture(scope="module")
def saved(tmp_path_factory, flags):
    path = tmp_path_factory.mktemp("pair") / "saved.json"
    grid = ("--temperature", "0", "2", "--top-k", "0,8", "--rule", "rejection,top_k=3,margin=1")
    run = pair(*flags, *grid, "--max-tokens", MAX_TOKENS, "--seed", 7, "--json", path)
    assert run.status == 0, run.err
    return SimpleNamespace(
        path=path, results=read_results(path), rows=json.loads(path.read_text())["rows"], **vars(run)
    )


def ask(server, tokenizer, reply, **speculation):
    text, category = PROMPTS[reply.prompt]
    prompt, stop = [{"role": "user", "content": text}], None
    if category == "python":
        prompt, stop = tokenizer.encode_chat(prompt) + tokenizer.encode_output(OPENING), FENCE
    sampling = {"temperature": reply.setting.temperature, "top_k": reply.setting.top_k, "seed": reply.seed}
    return server.client.generate(prompt, max_tokens=MAX_TOKENS, stop=stop, logprobs=0, **sampling, **speculation)


def test_the_server_writes_and_counts_the_same(saved, server, tiny_tokenizer):
    options = {
        # Under `exact` the server adds lookups to the model's proposals. The least margin is `exact` without them.
        "exact": {"rule": "margin", "delta": 1e-30},
        "rejection": {"rule": "rejection"},
        "top_k=3": {"rule": "top_k", "k": 3},
        "margin=1": {"rule": "margin", "delta": 1},
    }
    assert len(saved.rows) == 12 and "36 of 36 replies" in saved.err
    for row in saved.rows:
        rule = row["setting"]["rule"]
        replies = [reply for reply in saved.results.replies if vars(reply.setting) == row["setting"]]
        served = [ask(server, tiny_tokenizer, r, mode="serial", max_draft_tokens=3, **options[rule]) for r in replies]
        for ours, theirs in zip(replies, served, strict=True):
            assert (ours.token_ids, ours.text) == (theirs.token_ids, theirs.text)
            assert [Mark(mark).name.lower() for mark in ours.origins] == theirs.origins
            assert ours.stopped == (theirs.finish_reason == "stop")
            if rule == "exact":
                assert ours.token_ids == ask(server, tiny_tokenizer, ours).token_ids
            else:
                assert len(list(speed.passes(ours, 3, MAX_TOKENS))) == theirs.speculation.target_passes
        for count in ("accepted_tokens", "relaxed_tokens"):
            assert row[count] == sum(getattr(reply.speculation, count) for reply in served)
        logprobs = [each.logprob for reply in served for each in reply.logprobs]
        assert row["logprob"]["value"] == pytest.approx(sum(logprobs) / len(logprobs), rel=1e-5)
    assert {mark for reply in saved.results.replies for mark in reply.origins} == set("=~x")


def test_measured_acceptance_meets_the_theory(saved):
    sampled = [row for row in saved.rows if row["setting"]["temperature"]]
    proposals = sum(row["proposals_judged"] for row in sampled)
    expected = sum(row["theory"] * row["proposals_judged"] for row in sampled)
    assert abs(sum(row["accepted_tokens"] for row in sampled) - expected) < 3 * (proposals / 4) ** 0.5
    for row in sampled:
        assert (row["theory"] <= row["overlap"] + 1e-9) == (row["setting"]["rule"] in ("exact", "rejection"))


def test_a_saved_run_is_reported_again_and_retimed(saved, tmp_path):
    assert pair("--load", saved.path, "--plot", tmp_path / "plot.svg").out == saved.out
    assert "margin=1" in (tmp_path / "plot.svg").read_text()

    slow = json.loads(saved.path.read_text())
    slow["costs"]["drafter"] = {"1": 100, "2": 100}
    (tmp_path / "slow.json").write_text(json.dumps(slow), encoding="utf-16")
    pair("--load", tmp_path / "slow.json", "--json", tmp_path / "same.json")
    assert {row["best_window"] for row in json.loads((tmp_path / "same.json").read_text())["rows"]} == {0}
    pair("--load", tmp_path / "slow.json", "--retime", "--threads", 1, "--json", tmp_path / "new.json")
    new = read_results(tmp_path / "new.json")
    assert new.replies == saved.results.replies and new.costs.drafter[1] != 100


def test_small_batches_change_nothing_and_an_interrupt_keeps_whole_prompts(saved, flags, tmp_path, monkeypatch):
    started = itertools.count()

    def interrupted(*arguments):
        if next(started) == 4:  # The second prompt is half done.
            raise KeyboardInterrupt
        return Writer(*arguments)

    monkeypatch.setattr(measure, "MAX_RUNNING", 1)
    monkeypatch.setattr(measure, "Writer", interrupted)
    grid = ("--temperature", 2, "--top-k", 8, "--rule", "rejection,margin=1", "--max-tokens", MAX_TOKENS, "--seed", 7)
    run = pair(*flags, *grid, "--json", tmp_path / "cut.json")
    assert run.status == 130 and "1 of its 3 replies" in run.err and "margin=1" in run.out
    replies = read_results(tmp_path / "cut.json").replies
    assert len(replies) == 3 and all(reply in saved.results.replies for reply in replies)


def test_ngram_lookup_is_measured_where_it_proposes(flags, tiny_tokenizer, tmp_path):
    run = pair(*flags, *SMALL, "--drafter", "ngram", "--raw", "--json", tmp_path / "ngram.json")
    assert run.status == 0 and "proposed" in run.out and "rejection" not in run.out
    replies = read_results(tmp_path / "ngram.json").replies[:4]
    for reply in replies:
        text, lookup = tiny_tokenizer.encode(PROMPTS[reply.prompt][0]), Repetition()
        for token, mark in zip(reply.token_ids, reply.origins, strict=True):
            hint = lookup.hint(text, ())
            assert mark == ("." if not hint else "=" if hint.token == token else "x")
            text.append(token)
    assert set(".x") <= {mark for reply in replies for mark in reply.origins}


def test_a_hybrid_writes_no_more_replies_at_once_than_memory_has_states_for(flags, tmp_path, monkeypatch):
    hybrid, at_once = tiny.save(tiny.model("qwen3_5_text"), tmp_path / "hybrid"), []

    def engine(target, pages, max_running, *others):
        at_once.append(max_running)
        return LocalEngine(target, pages, max_running, *others)

    monkeypatch.setattr(measure, "whole_page_cache", lambda *_: CacheSize(1000, StateSizes(slots=4, entries=64)))
    monkeypatch.setattr(measure, "LocalEngine", engine)
    run = pair(
        *flags, *SMALL, "--rule", "rejection", "--target", hybrid, "--drafter", hybrid, "--json", tmp_path / "out.json"
    )
    assert (run.status, at_once) == (0, [2]), run.err
    origins = "".join(reply.origins[1:] for reply in read_results(tmp_path / "out.json").replies)
    assert Mark.ALONE not in origins


@pytest.mark.parametrize("width", [tiny.VOCAB_SIZE - 16, tiny.VOCAB_SIZE + 32])
def test_a_drafter_of_another_width_leaves_the_text_alone(saved, flags, tmp_path, width):
    drafter = tiny.save(tiny.model(vocab_size=width), tmp_path / "drafter")
    grid = ("--temperature", 2, "--top-k", 0, "--rule", "rejection", "--max-tokens", MAX_TOKENS, "--seed", 7)
    assert pair(*flags, *grid, "--drafter", drafter, "--json", tmp_path / "out.json").status == 0
    reply = read_results(tmp_path / "out.json").replies[0]
    assert reply.token_ids == next(r for r in saved.results.replies if r.setting == reply.setting).token_ids


def test_drafters_that_cannot_be_measured_are_refused(flags, tmp_path):
    foreign = tiny.save(tiny.model(), tmp_path / "foreign", corpus="quite other words, merged quite otherwise " * 3)
    assert "has another tokenizer" in pair(*flags, "--drafter", foreign).err
    for key in ("dflash_config", "speculators_model_type"):
        folder = tmp_path / key
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps({key: "dflash"}))
        assert "is a block drafter" in pair(*flags, "--drafter", folder).err


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (["--drafter", "none"], "nothing to measure"),
        (["--drafter", "ngram", "--rule", "rejection"], "needs a draft model"),
        (["--rule", "top_k"], "top_k=K"),
        (["--rule", "margin=nan"], "margin=DELTA"),
        (["--temperature", "1e-20"], "or at least"),
        (["--max-tokens", tiny.CONTEXT], "overruns the context"),
        (["--retime"], "needs --load"),
        (["--load", "saved.json"], "--target cannot go with --load"),
        (["--json", "/nonexistent/out.json"], "cannot write"),
    ],
)
def test_bad_flags_are_refused(flags, wrong, message):
    run = pair(*flags, *wrong)
    assert run.status and message in run.err and not run.out


def test_a_damaged_file_is_refused_and_a_good_one_is_not_overwritten(saved, tmp_path):
    path, good = Path(shutil.copy(saved.path, tmp_path)), json.loads(saved.path.read_text())
    assert "would overwrite" in pair("--load", path, "--json", path).err
    for damaged, message in [
        (json.dumps(good)[:-9], "Invalid JSON"),
        (json.dumps(good | {"version": 2}), "version"),
        (json.dumps(good | {"costs": good["costs"] | {"target": {"1": 0, "2": 1}}}), "costs.target.1"),
        (json.dumps(good | {"replies": good["replies"][1:]}), "do not match"),
        (json.dumps(good).replace('"origins": "', '"origins": "?'), "origins"),
    ]:
        path.write_text(damaged)
        run = pair("--load", path)
        assert run.status == 1 and message in run.err


def test_candidates_of_several_kinds_are_ranked_and_a_bad_one_gets_its_reason(flags, tiny_target, tmp_path):
    foreign = tiny.save(tiny.model(seed=5), tmp_path / "foreign", corpus="quite other words, merged otherwise " * 3)
    flags = [each for each in flags if each not in flags[2:4]]
    missing = tmp_path / "missing"
    run = pair(*flags, "--candidates", f"{missing},NGRAM", foreign, "--max-tokens", 16, "--json", tmp_path / "out.json")
    standings = json.loads((tmp_path / "out.json").read_text())["standings"]
    assert run.status == 0
    assert {each["drafter"] for each in standings[:2]} == {"ngram", foreign}
    assert [[figures["temperature"] for figures in each["figures"]] for each in standings] == [[0, 1], [0, 1], []]
    assert f"{missing} cannot draft for it" in run.out
    assert pair(*flags, "--candidates", missing).status == 1
    assert "--rule cannot go with" in pair(*flags, "--candidates", "ngram", "--rule", "rejection").err


@pytest.mark.parametrize("shares_device", [True, False])
def test_a_rehearsal_counts_a_drafters_time_only_where_the_target_waits(monkeypatch, shares_device):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(rehearsal, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    class Timed(toy.ToyRunner):
        def run(self, batch):
            clock.now += self.seconds
            return super().run(batch)

    model = toy.target()
    target, drafter = Timed(model), Timed(model)
    target.seconds, drafter.seconds = 0.1, 0.01
    controller = Controller(CostTable({1: 0.1, 64: 0.1}), shares_device)
    scheduler = Scheduler(cache_for(target, 64, 1), controller, 1, toy.VOCAB_SIZE)
    planner = Planner(
        cache_for(drafter, 256, 1), DrafterCosts(0.01, 0.0001, 0.0001), 4096, Sampler, make_sources=lambda _: []
    )
    source = SimpleNamespace(propose=lambda step, *_: propose(drafter, step, toy.VOCAB_SIZE))
    request = Request("a", (1, 2), 101, speculation=Speculation(max_draft_tokens=4))
    run = rehearsal.Rehearsal(target, scheduler, source, planner).run(request)
    assert [token.id for token in run.tokens] == toy.alone(model, request)
    assert run.passes < 50
    expected = clock.now - 0.1 if shares_device else 0.1 * (run.passes - 1)
    assert run.seconds == pytest.approx(expected, rel=0.03)
    assert clock.now > 0.11 * run.passes
