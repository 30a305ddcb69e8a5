"""The overlap policy follows from a drafter's traits, whatever kind of drafter declares them."""

import pytest

from foredraft.decoding.control.controller import Controller
from foredraft.decoding.control.overlap import RunAhead, Stagger, TakeTurns
from foredraft.decoding.pages import PagePool
from foredraft.decoding.protocol import DrafterCosts, Traits
from foredraft.decoding.request import Mode, Request, Speculation
from foredraft.decoding.target.sequence import Sequence
from support.simulator import Cost

SMALL_MODEL, BLOCK = Traits(), Traits.of_block(5)
HEAD = Traits(can_run_ahead=False, reads_features=True)  # One token a step, from the target's features.
DEAR_ROWS, FREE_ROWS = Cost(0.01, 0.0005), Cost(0.05, 0.0001)


@pytest.mark.parametrize(
    ("traits", "shares_device", "cost", "modes", "policy", "runs_ahead"),
    [
        (SMALL_MODEL, False, DEAR_ROWS, [Mode.AUTO] * 8, RunAhead, True),
        (SMALL_MODEL, False, DEAR_ROWS, [Mode.SERIAL], RunAhead, False),
        (SMALL_MODEL, True, DEAR_ROWS, [Mode.AUTO] * 8, TakeTurns, False),
        (SMALL_MODEL, True, DEAR_ROWS, [Mode.PIPELINED], TakeTurns, True),
        (BLOCK, False, DEAR_ROWS, [Mode.AUTO] * 8, Stagger, False),
        (BLOCK, False, DEAR_ROWS, [Mode.SERIAL] * 8, TakeTurns, False),
        (BLOCK, False, FREE_ROWS, [Mode.AUTO] * 8, TakeTurns, False),
        (BLOCK, True, DEAR_ROWS, [Mode.AUTO] * 8, TakeTurns, False),
        (BLOCK, False, FREE_ROWS, [Mode.PIPELINED], TakeTurns, False),
        (BLOCK, False, FREE_ROWS, [Mode.PIPELINED] * 2, Stagger, False),
        (HEAD, False, FREE_ROWS, [Mode.PIPELINED] * 2, Stagger, False),
    ],
)
def test_the_policy_follows_from_the_traits(traits, shares_device, cost, modes, policy, runs_ahead):
    controller = Controller(cost.table(), shares_device)
    controller.estimates.traits, controller.estimates.drafter_costs = traits, DrafterCosts(0.008, 0.0004)
    requests = [Request("", (1, 2), 99, speculation=Speculation(mode)) for mode in modes]
    sequences = [Sequence(key, request, (), None, PagePool(0)) for key, request in enumerate(requests)]
    controller.review(sequences)
    assert type(controller.overlap) is policy
    assert bool(controller.overlap.draft_params(sequences[0]).max_branches) == runs_ahead


@pytest.mark.parametrize(
    ("traits", "steps"),
    [(SMALL_MODEL, [0, 1, 5, 6]), (BLOCK, [0, 1, 1, 1]), (Traits(tokens_per_step=2), [0, 1, 3, 3])],
)
def test_the_steps_of_a_window_follow_from_the_traits(traits, steps):
    assert [traits.steps_for(length) for length in (0, 1, 5, 6)] == steps


@pytest.mark.parametrize(
    ("per_request", "shares_device", "modes", "drafted"),
    [
        (0.0004, False, [Mode.AUTO] * 4, range(4)),
        (0.0004, False, [Mode.AUTO] * 12, range(7)),
        (0.0004, False, [Mode.AUTO] * 11 + [Mode.PIPELINED], [*range(6), 11]),
        (0.0004, False, [Mode.AUTO] * 31 + [Mode.SERIAL], [31]),
        (0.00001, False, [Mode.AUTO] * 12, range(12)),
        (0.0004, True, [Mode.AUTO] * 12, range(12)),
    ],
)
def test_a_drafter_that_runs_ahead_gets_only_the_requests_that_it_can_keep_pace_with(
    per_request, shares_device, modes, drafted
):
    controller = Controller(Cost(0.01, 0.00001).table(), shares_device)
    controller.estimates.drafter_costs = DrafterCosts(0.0008, 0.00001, per_request=per_request)
    requests = [Request("", (1, 2), 99, speculation=Speculation(mode)) for mode in modes]
    sequences = [Sequence(key, request, (), None, PagePool(0)) for key, request in enumerate(requests)]
    for sequence in sequences:  # Past its prompt.
        sequence.stats.target_passes = sequence.table.computed = 1
    controller.review(sequences)
    assert [each.key for each in sequences if controller.overlap.draft_params(each).thresholds] == list(drafted)


@pytest.mark.parametrize(("true_cost", "least_share", "most_share"), [(0.00001, 0.6, 0.7), (0.0004, 0.005, 0.02)])
def test_a_drafter_that_seemed_too_slow_for_the_load_is_measured_again(true_cost, least_share, most_share):
    controller = Controller(Cost(0.01, 0.00001).table(), shares_device=False)
    estimates, per_request = controller.estimates, 0.0004
    estimates.drafter_costs = DrafterCosts(0.0008, 0.00001, per_request=per_request)
    sequences = [Sequence(key, Request("", (1, 2), 99), (), None, PagePool(0)) for key in range(30)]
    drafted = 0
    for number in range(3000):
        estimates.passes += 1
        controller.review(sequences)
        if controller.forecast.drafting:  # Only then does the drafter run, and correct its estimate.
            drafted += len(controller.forecast.drafted)
            per_request += 0.05 * (true_cost * (1 + number % 2 / 100) - per_request)
            estimates.observe_drafter(SMALL_MODEL, DrafterCosts(0.0008, 0.00001, per_request=per_request), 0.0)
    assert least_share < drafted / (3000 * len(sequences)) < most_share
