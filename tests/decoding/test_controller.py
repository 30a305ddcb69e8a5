"""The controller's choices, judged in virtual time."""

from dataclasses import replace

import pytest

from foredraft.decoding.control.costs import CostTable
from foredraft.decoding.output import Origin
from foredraft.decoding.request import Mode, Request, Sampling, Speculation
from support import toy
from support.simulator import CPU, HINTS_ONLY, Cost, Simulation, World

MODEL = toy.target(vocab_size=200)
GOOD, USELESS = toy.right_with_chance(MODEL, 0.75), toy.right_with_chance(MODEL, 0.0)
WORLDS = {"shared cores": CPU, "two devices": World(Cost(0.018, 0.001))}
GREEDY = Sampling(temperature=0)


def requests(count, tokens, speculation=None, first=0):
    return [
        Request(str(n), (n, 1, 2, 3), tokens, GREEDY, speculation or Speculation()) for n in range(first, first + count)
    ]


def speed(world, drafter, wanted):
    runner = toy.ToyRunner(drafter) if callable(drafter) else drafter
    streams = Simulation(toy.ToyRunner(MODEL), runner, replace(world, target_pages=900, drafter_pages=1200)).run(wanted)
    return sum(len(stream.ids) for stream in streams) / max(stream.times[-1] for stream in streams)


@pytest.mark.parametrize("world", WORLDS)
@pytest.mark.parametrize("drafter", [GOOD, USELESS], ids=["good", "useless"])
@pytest.mark.parametrize("count", [1, 4, 8, 32])
def test_it_is_never_much_slower_than_no_drafter(world, drafter, count):
    wanted = requests(count, 400 if count < 8 else 100)
    assert speed(WORLDS[world], drafter, wanted) > 0.97 * speed(WORLDS[world], None, wanted)


@pytest.mark.parametrize("world", WORLDS)
def test_it_does_as_well_as_the_best_fixed_serial_window(world):
    fixed = [speed(WORLDS[world], GOOD, requests(1, 500, Speculation(Mode.SERIAL, window))) for window in range(1, 8)]
    assert speed(WORLDS[world], GOOD, requests(1, 500)) > 0.96 * max(fixed)


def test_running_ahead_beats_serial_drafting_on_two_devices():
    drafter = toy.blurred(MODEL, 0.35)
    serial = [speed(World(), drafter, requests(1, 600, Speculation(Mode.SERIAL, window))) for window in range(2, 7)]
    assert speed(World(), drafter, requests(1, 600)) > 1.2 * max(serial)


@pytest.mark.parametrize("drafter", [GOOD, USELESS], ids=["good", "useless"])
@pytest.mark.parametrize("round_trip", [0.01, 0.03, 0.1])
def test_a_distant_drafter_is_never_much_slower_than_none(round_trip, drafter):
    world, wanted = World(Cost(0.006, 0.0002), delay=round_trip / 2), requests(1, 400)
    assert speed(world, drafter, wanted) > 0.97 * speed(world, None, wanted)


def test_running_ahead_hides_a_slow_link():
    drafter, world = toy.blurred(MODEL, 0.35), World(delay=0.005)
    serial = [speed(world, drafter, requests(1, 400, Speculation(Mode.SERIAL, window))) for window in (4, 6, 8)]
    assert speed(world, drafter, requests(1, 400)) > 1.3 * max(serial)


@pytest.mark.parametrize(("world", "runs_ahead"), [(CPU, False), (World(), True)])
def test_branches_grow_only_on_a_device_of_their_own(world, runs_ahead):
    simulation = Simulation(toy.ToyRunner(MODEL), toy.ToyRunner(toy.blurred(MODEL, 0.35)), world)
    simulation.run(requests(1, 100))
    assert bool(simulation.seen["forks"]) == runs_ahead


def share_accepted(tokens):
    return sum(token.origin == Origin.ACCEPTED for token in tokens) / len(tokens)


def test_it_gives_up_on_a_drafter_that_turns_useless_and_comes_back():
    def moody(context):
        return (USELESS if 200 < len(context) < 700 else GOOD)(context)

    simulation = Simulation(toy.ToyRunner(MODEL), toy.ToyRunner(moody), CPU)
    (stream,) = simulation.run(requests(1, 1500))
    idle_from, idle_to = stream.times[400], stream.times[690]
    assert sum(idle_from < start < idle_to for start, _ in simulation.drafter.spans) < 100
    assert share_accepted(stream.tokens[:190]) > 0.5 < share_accepted(stream.tokens[1200:])


def test_it_stops_drafting_under_load_and_resumes_after():
    simulation = Simulation(toy.ToyRunner(MODEL), toy.ToyRunner(GOOD), CPU)
    assert all(share_accepted(stream.tokens) < 0.05 for stream in simulation.run(requests(16, 60)))
    (stream,) = simulation.run(requests(1, 60, first=16))
    assert share_accepted(stream.tokens) > 0.5


def test_the_drafter_does_not_read_a_long_prompt_for_a_short_answer():
    def drafter_steps(max_tokens):
        simulation = Simulation(toy.ToyRunner(MODEL), toy.ToyRunner(GOOD), CPU)
        simulation.run(requests(1, 5))
        before = len(simulation.drafter.spans)
        simulation.run([Request("long", tuple(range(200)) * 5, max_tokens, GREEDY)])
        return len(simulation.drafter.spans) - before

    assert drafter_steps(max_tokens=4) == 0 < drafter_steps(max_tokens=100)


def test_each_request_gets_its_own_window():
    def partial(context):
        return (MODEL if context[0] == 0 else USELESS)(context)

    easy, hard = Simulation(toy.ToyRunner(MODEL), toy.ToyRunner(partial), CPU).run(
        [*requests(1, 900), *requests(1, 200, first=1)]
    )
    per_pass = [stream.last.stats.drafted_tokens / stream.last.stats.target_passes for stream in (easy, hard)]
    assert per_pass[0] > 2 * per_pass[1]


@pytest.mark.parametrize("drafter", [HINTS_ONLY, toy.ToyRunner(USELESS)], ids=["alone", "beside a model"])
def test_a_prediction_finds_its_place_again_after_each_edit(drafter):
    (wanted,) = requests(1, 300)
    text = toy.alone(MODEL, wanted)
    edited = (*text[:60], 5, 6, 7, 8, 9, *text[60:130], *text[150:220], 1, 2, *text[223:])
    (stream,) = Simulation(toy.ToyRunner(MODEL), drafter).run([replace(wanted, prediction=edited)])
    assert stream.ids == text
    assert all(share_accepted(stream.tokens[start : start + 50]) > 0.75 for start in (5, 70, 160, 240))


def test_lookup_alone_drafts_a_text_that_repeats_its_prompt():
    def copier(context):
        return MODEL([context[-1]])

    (wanted,) = requests(1, 200)
    (stream,) = Simulation(toy.ToyRunner(copier), HINTS_ONLY).run([wanted])
    assert stream.ids == toy.alone(copier, wanted)
    assert share_accepted(stream.tokens[80:]) > 0.75


def test_the_cost_table_follows_the_passes_that_are_run():
    costs = CostTable({1: 0.1, 4: 0.1, 8: 0.2})
    assert (costs(6), costs(16)) == pytest.approx((0.15, 0.4))
    costs.observe(4, 10.0)
    assert costs(4) == pytest.approx(0.11)  # A hundredfold hiccup moves it by a tenth.
    for _ in range(60):
        costs.observe(4, 0.2)
    assert costs(4) == pytest.approx(0.2, rel=0.02)
    assert 0.25 < costs(8) < 0.3
