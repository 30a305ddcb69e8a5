"""Named keys, and how their tenants share a replica."""

import asyncio
import contextvars

import pytest
from fastapi.testclient import TestClient

from foredraft import client
from foredraft.cluster.api.auth import ApiKey
from foredraft.cluster.api.callers import Callers
from foredraft.cluster.api.source import Reservation
from foredraft.cluster.api.tenants import CALLER, DEFAULT_TENANT, Tenant
from foredraft.cluster.engine.shares import Shares
from foredraft.cluster.http.app import build_app
from foredraft.decoding.errors import InvalidRequestError, OverloadedError, RateLimitError, StartupError
from foredraft.decoding.request import Mode, Request, Speculation
from support import toy, vocabularies
from support.fake_actors import PASS_SECONDS, Stream, all_whole, started
from support.scripted_engine import scripted_service
from support.scripted_front import front_of
from support.simulator import CPU, Simulation
from support.virtual_time import in_virtual_time

KEYS = """\
# Who may call.
search: {key: [new-key, 0123], max-open-requests: 4, priority: 2}
chat: {key: "c", cache_group: staff}
mail: {key: "m", cache_group: staff}
"""
FLOOD, GUEST = Tenant("flood", among=2), Tenant("guest", among=2)


@pytest.fixture
def keys(tmp_path):
    (path := tmp_path / "keys.yaml").write_text(KEYS, "utf-16", newline="\r\n")
    return path


def name_of(callers, key):
    tenant = callers.identify(key and f"Bearer {key}")
    return tenant and tenant.name


def test_a_key_names_its_tenant_beside_the_one_from_the_environment(keys):
    callers = Callers(ApiKey("ours"), str(keys))
    names = [name_of(callers, key) for key in ("new-key", "0123", "ours", "83", None)]
    assert names == ["search", "search", "default", None, None]
    assert callers.identify(None, "0123") == Tenant("search", 4, None, 2, "tenant search", among=4)
    assert name_of(Callers(ApiKey(None), str(keys)), None) is None


def test_a_changed_file_is_in_force_at_once_and_a_bad_one_never(keys, caplog):
    callers = Callers(ApiKey(None), str(keys))
    keys.write_text("chat: {key: c}")
    assert (name_of(callers, "c"), name_of(callers, "m")) == ("chat", None)
    for spoil in lambda: keys.write_text("chat: {key: c"), lambda: keys.write_text(""), keys.unlink:
        spoil()
        assert name_of(callers, "c") == name_of(callers, "c") == "chat"
    assert len(caplog.records) == 3
    keys.write_text("{}")
    assert name_of(callers, "c") is None


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a: {key: s3cret", "not valid YAML at line 1"),
        ("a: {key: s3cret}\na: {key: b}", "a name twice"),
        ("- s3cret", "must map each tenant's name"),
        ("a: s3cret", "must have settings"),
        ("a: {s3cret: b, key: c}", "a setting other than key"),
        ("a: {priority: 1}", "key: Field required"),
        ("a: {key: s3cret, tokens_per_minute: 0}", "tokens_per_minute"),
        ("a: {key: s3cret}\nb: {key: s3cret}", "the same key"),
        ("a: {key: ''}", "is empty"),
        ("'s3cret x': {key: a}", "the name of tenant 1"),
        ("default: {key: a}", "other than 'default'"),
    ],
)
def test_a_wrong_file_ends_the_start_and_gives_no_key_away(keys, text, cause):
    keys.write_text(text)
    with pytest.raises(StartupError, match=cause) as raised:
        Callers(ApiKey(None), str(keys))
    assert "s3cret" not in str(raised.value)


def test_tenants_share_a_cache_only_within_a_group_and_a_memory_never(keys):
    service = scripted_service(vocabularies.byte_level(), "hi", api_keys_file=str(keys))
    with TestClient(build_app(service, ApiKey("ours"))) as http, front_of(service) as front:
        for key in "c", "m", "0123", "ours", "c":
            http.post("/v1/completions", json={"prompt": "a", "cache_salt": "s"}, headers={"x-api-key": key})
        with client.Client(front.address, api_key="c") as over_grpc:
            over_grpc.generate("a", cache_salt="s")
        with pytest.raises(client.AuthenticationError):
            front.client.generate("a")
    salts = [request.cache_salt for request in service.engine.requests]
    assert [salts.index(salt) for salt in salts] == [0, 0, 2, 3, 0, 0]
    assert [bool(request.memory) for request in service.engine.requests] == [False] * 4 + [True] * 2
    assert DEFAULT_TENANT.salt_for(salts[0]) != salts[0]


def calling_as(tenant, work):
    context = contextvars.copy_context()
    context.run(CALLER.set, tenant)
    return context.run(work)


@in_virtual_time
async def test_a_flood_neither_refuses_nor_delays_another_tenant():
    async with started(max_running=8, max_queued=8) as (engine, _):
        flood = [calling_as(FLOOD, lambda seed=seed: Stream(engine, seed, 50)) for seed in range(1, 15)]
        await asyncio.sleep(5 * PASS_SECONDS)
        with pytest.raises(OverloadedError, match="kept for other tenants"):
            calling_as(FLOOD, lambda: engine.check_room(1))
        guest = calling_as(GUEST, lambda: Stream(engine, 99, 20))
        await asyncio.sleep(3 * PASS_SECONDS)
        assert guest.ids
        assert (sum(bool(stream.ids) for stream in flood), engine.load().queued) == (7, 7)
        assert await all_whole([*flood, guest])
        calling_as(FLOOD, lambda: engine.check_room(14))


def test_turns_go_by_priority_and_then_to_who_has_the_fewest_running():
    shares = Shares(100, 4, clock=lambda: 0)
    tenants = {"a": Tenant("a", among=3), "b": Tenant("b", among=3), "v": Tenant("v", priority=1, among=3)}

    def arrive(*ids):
        for each in ids:
            shares.add([Request(each, (1,), 1)], tenants[each[0]])
        return [(request.id, request.urgent) for request in shares.take_turns()]

    assert arrive("a1", "a2", "a3", "a4", "a5") == [("a1", False), ("a2", False), ("a3", False)]
    assert arrive("b1", "b2") == [("b1", True)]
    shares.remove("a4")
    for ended in "a1", "b1":
        shares.remove(ended)
    assert arrive("v1") == [("v1", True), ("b2", True)]
    for ended in "v1", "b2":
        shares.remove(ended)
    assert (arrive(), shares.waiting) == ([("a5", False)], 0)


def test_a_tenant_has_its_own_limits():
    now = 0
    shares, tenant = Shares(100, 4, clock=lambda: now), Tenant("a", max_open_requests=2, tokens_per_minute=60)
    with pytest.raises(InvalidRequestError, match="3 choices"):
        shares.check_room(tenant, 3)
    shares.add([Request("1", (1,) * 50, 99)], tenant)
    with pytest.raises(RateLimitError, match="2 open requests"):
        shares.check_room(tenant, 2)
    shares.charge("1", 30)
    shares.remove("1")
    now = 19
    with pytest.raises(RateLimitError, match="60 tokens a minute"):
        shares.check_room(tenant, 1)
    shares.check_room(Tenant("b", tokens_per_minute=60), 1)
    now = 21
    shares.check_room(tenant, 2)


@pytest.mark.parametrize(("choices", "charged"), [((0, 1), 12), ((1, 2), 12), ((0, 1, 0, 1), 24), ((0, 0), 22)])
def test_each_prompt_is_charged_once_whichever_choice_is_first(choices, charged):
    requests = [Request(str(place), (1,) * 10, 9, choice=each, output=(1,)) for place, each in enumerate(choices)]
    shares = Shares(100, 4, clock=lambda: 0)
    shares.add(requests, spent := Tenant("a", tokens_per_minute=charged))
    shares.check_room(Tenant("a", tokens_per_minute=charged + 1), 1)
    with pytest.raises(RateLimitError):
        shares.check_room(spent, 1)


@in_virtual_time
async def test_scoring_takes_no_place_beside_the_one_that_its_call_keeps():
    CALLER.set(tenant := Tenant("a", max_open_requests=2))
    async with started() as (engine, _):
        with engine.reserve(1):
            async for _ in engine.generate([Request("scoring", (1,), 30)], Reservation(0, tenant)):
                engine.check_room(1)
            with pytest.raises(RateLimitError):
                engine.check_room(2)
        engine.check_room(2)


def test_an_urgent_prompt_is_read_apart_from_a_full_batch():
    def first_token_seconds(urgent):
        model, plain = toy.target(), Speculation(Mode.OFF)
        simulation = Simulation(toy.ToyRunner(model), world=CPU)
        late = Request("late", tuple(range(12)) * 6, 5, speculation=plain, urgent=urgent)
        simulation.at(20, lambda: simulation.open(late))
        simulation.run([Request(str(each), (each % 12,), 99, speculation=plain) for each in range(30)])
        assert simulation.streams["late"].ids == toy.alone(model, late)
        return simulation.streams["late"].times[0] - 20

    assert first_token_seconds(urgent=True) < first_token_seconds(urgent=False) / 2
