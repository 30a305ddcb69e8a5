"""The metrics and the request log: what they count, and how they come out of a real server."""

import re
from collections import Counter
from types import SimpleNamespace

import grpc
import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families
from ray.util.metrics import Metric

from foredraft.actors.reports import Report
from foredraft.cluster.telemetry.metrics import Metrics
from foredraft.cluster.telemetry.request_log import Outcome
from foredraft.decoding.output import Delta, Finish, Origin, Stats, Token
from foredraft.decoding.request import Claim, Request, Sampling
from foredraft.protos import decoder_pb2 as pb
from foredraft.protos.decoder_pb2_grpc import DecoderStub
from support import manifests

SERVES_HTTP_CALLS = "ray_serve_num_http_requests_total"


def logged(server):
    """The fields of each line of the request log."""
    files = server.temp_dir.glob("foredraft-*/ray/session_latest/logs/serve/replica_*")
    lines = [line for file in files for line in re.findall(r" -- (request_id=.*)\n", file.read_text())]
    return [dict(field.split("=") for field in line.split()) for line in lines]


def line_of(server, request_id):
    (line,) = server.wait_for(lambda: [x for x in logged(server) if x["request_id"] == request_id], "it is logged")
    return line


def samples(server):
    families = text_string_to_metric_families(server.scrape())
    return [sample for family in families for sample in family.samples if "foredraft" in sample.name]


def total(scraped, name, **labels):
    return sum(s.value for s in scraped if s.name == f"ray_foredraft_{name}" and labels.items() <= s.labels.items())


@pytest.fixture
def stub(server):
    with grpc.insecure_channel(server.grpc_address) as channel:
        yield DecoderStub(channel)


def test_the_log_has_the_callers_id_and_the_replys_counts_but_no_text(server, stub):
    request = pb.GenerateRequest(
        prompt="a confidential prompt",
        sampling={"seed": 1},
        stopping={"max_tokens": 40, "ignore_eos": True},
        speculation={"mode": pb.MODE_SERIAL},
    )
    reply = stub.Generate(request, metadata=[("request_id", "x outcome=forged %s")])
    line = line_of(server, "x%20outcome%3Dforged%20%25s")
    assert line["outcome"] == "completed"
    assert (int(line["prompt_tokens"]), int(line["generated_tokens"])) == (reply.usage.prompt_tokens, 40)
    for name in ("drafted_tokens", "accepted_tokens", "target_passes"):
        assert int(line[name]) == getattr(reply.speculation, name) > 0
    assert 0 < float(line["time_to_first_token_seconds"]) <= float(line["duration_seconds"])

    body = {"prompt": request.prompt, "seed": 1, "max_tokens": 500, "ignore_eos": True, "stop": reply.text[5:8]}
    with requests.Session() as session:
        session.trust_env = False
        response = session.post(f"{server.http_url}/v1/completions", json=body, timeout=120)
    assert response.json()["choices"][0]["finish_reason"] == "stop"
    assert line_of(server, response.headers["x-request-id"])["outcome"] == "completed"

    with server.paused("TargetActor"):
        call = stub.GenerateStream(request, metadata=[("request_id", "impatient")])
        server.wait_for_load(open_requests=1)
        call.cancel()
        assert line_of(server, "impatient")["outcome"] == "cancelled"

    logs = [path for path in server.temp_dir.glob("foredraft-*/ray/session_latest/logs/**/*") if path.is_file()]
    for secret in ("confidential", reply.text, "outcome=forged"):
        assert not [path.name for path in logs if secret.encode() in path.read_bytes()]
    assert "request_id=" not in server.output


def test_serve_counts_a_finished_http_stream_as_a_success(server):
    def chats():
        families = text_string_to_metric_families(server.scrape())
        counts = [each for family in families for each in family.samples if each.name == SERVES_HTTP_CALLS]
        return Counter({each.labels["status_code"]: each.value for each in counts if "chat" in each.labels["route"]})

    before, body = chats(), {"messages": [{"role": "user", "content": "x"}], "max_tokens": 9, "stream": True}
    with requests.Session() as session:
        session.trust_env = False
        for _ in range(5):
            assert session.post(f"{server.http_url}/v1/chat/completions", json=body, timeout=120).ok
    server.wait_for(lambda: chats()["200"] >= before["200"] + 5, "all five are counted")


def test_a_scrape_has_all_that_the_dashboard_and_alerts_use_and_agrees_with_the_log(server):
    options = {"max_tokens": 60, "ignore_eos": True, "mode": "serial", "seed": 2}
    lossy = server.client.generate("the small model guesses " * 20, rule="top_k", k=50, **options)
    warm = server.client.generate("the small model guesses " * 20, **options)
    assert "relaxed" in lossy.origins and warm.usage.cached_tokens
    server.wait_for_load(open_requests=0)
    lines, load = [line for line in logged(server) if line["outcome"] != "refused"], server.client.info().load

    def caught_up():
        return total(samples(server), "requests_total") == len(lines)

    server.wait_for(caught_up, "the scrape has every request")
    scraped = samples(server)  # The last may have caught the exporter halfway through an update.
    assert manifests.metrics_used() <= {sample.name for sample in scraped}
    for query in manifests.queries():
        for name, selector in re.findall(r"(ray_\w+)\{(.*?)\}", query):
            labels = dict(re.findall(r'(\w+)="(.*?)"', selector))
            assert any(s.name == name and labels.items() <= s.labels.items() for s in scraped), query
    for name in ("cached_tokens", "generated_tokens", "drafted_tokens", "target_passes"):
        assert total(scraped, f"{name}_total") == sum(int(line[name]) for line in lines)
    first_tokens = sum("time_to_first_token_seconds" in line for line in lines)
    assert total(scraped, "time_to_first_token_seconds_count") == first_tokens
    assert total(scraped, "generated_tokens_total", origin="relaxed") >= lossy.origins.count("relaxed")
    assert 0 < total(scraped, "proposals_kept_total") < total(scraped, "proposals_judged_total")
    assert total(scraped, "target_pages") == load.target_pages
    for actor in ("target", "drafter"):
        assert total(scraped, "actor_busy_seconds_total", actor=actor) > 0
        assert total(scraped, "actor_restarts_total", actor=actor) == getattr(load, f"{actor}_restarts")


@pytest.fixture
def recorded(monkeypatch):
    """The sum of what is handed to Ray, by the metric's name and its label's value."""
    sums = Counter()

    def record(metric, value, tags=None):
        sums[":".join([metric.info["name"].removeprefix("foredraft_"), *(tags or {}).values()])] += value

    monkeypatch.setattr(Metric, "_record", record)
    return sums


def test_an_actors_totals_add_up_across_restarts(recorded):
    metrics, target = Metrics(), SimpleNamespace(role="target", up=True)
    for incarnation, report in [
        (0, Report(busy_seconds=2, judged=(4, 2), kept=(2, 1))),
        (0, Report(busy_seconds=3, judged=(6, 3), kept=(3, 1))),
        (1, Report()),
        (3, Report(busy_seconds=5, judged=(9, 1), kept=(1, 0))),
    ]:
        target.incarnation, target.report = incarnation, report
        metrics.publish(target, None, pages=8, running=0, queued=0)
    assert (recorded["actor_busy_seconds:target"], recorded["actor_restarts:target"]) == (8, 3)
    assert [recorded[f"proposals_{name}:{place}"] for name in ("judged", "kept") for place in (1, 2)] == [15, 4, 4, 1]
    assert not [name for name in recorded if name.endswith(":drafter")]


def test_a_failed_request_is_counted_once_and_has_no_duration(recorded):
    metrics = Metrics(clock=iter([10.0, 12.0, 18.0, 19.0, 19.0]).__next__)
    metrics.open(Request("r", prompt=(1, 2, 3), max_tokens=99, output=(4,) * 40))
    metrics.absorb(Delta("r", (Token(5),), Stats(cached_tokens=32, target_passes=1)))
    metrics.absorb(Delta("r", (Token(6, Origin.RELAXED),) * 3, Stats(cached_tokens=64, target_passes=2)))
    metrics.absorb(Delta("r", (), Stats(cached_tokens=64, target_passes=2), error="it crashed the target"))
    metrics.close("r", Outcome.FAILED)
    metrics.close("r", Outcome.CANCELLED)
    metrics.publish(SimpleNamespace(role="target", up=False, incarnation=0, report=Report()), None, 8, 0, queued=5)
    assert +recorded == {
        "requests:failed": 1,
        "time_to_first_token_seconds": 2,
        "time_per_output_token_seconds": 2,
        "prompt_tokens": 3,
        "cached_tokens": 3,
        "generated_tokens:alone": 1,
        "generated_tokens:relaxed": 3,
        "target_passes": 2,
        "requests_queued": 5,
        "target_pages": 8,
        "tenant_requests:default": 1,
        "tenant_prompt_tokens:default": 3,
        "tenant_generated_tokens:default": 4,
    }


def test_an_audit_adds_no_generated_tokens_and_no_latencies(recorded):
    metrics = Metrics()
    metrics.open(Request("r", prompt=(1, 2, 3), max_tokens=2, claim=Claim((4, 5), Sampling())))
    metrics.absorb(Delta("r", (Token(4), Token(5)), Stats(cached_tokens=2, target_passes=1), Finish.LENGTH))
    metrics.publish(SimpleNamespace(role="target", up=False, incarnation=0, report=Report()), None, 0, 0, 0)
    assert +recorded == {"requests:completed": 1, "audited_tokens": 2, "tenant_requests:default": 1}
