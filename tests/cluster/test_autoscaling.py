"""The policy, as Serve would call it for these settings."""

import math
from types import SimpleNamespace

import pytest

from foredraft.cluster.config import Config
from foredraft.cluster.scaling.autoscaling import report, scaling_options


def replicas_for(loads, unreported=0, in_proxies=0):
    """Each load is a replica's open requests, and how many of its 100 pages they use."""
    policy = scaling_options(Config(max_replicas=9, max_running=20))["autoscaling_config"].policy
    reports = [report(SimpleNamespace(open_requests=n, target_pages_used=used, target_pages=100)) for n, used in loads]
    context = SimpleNamespace(
        aggregated_metrics={name: {i: each[name] for i, each in enumerate(reports)} for name in reports[0]},
        total_queued_requests=in_proxies,
        current_num_replicas=len(loads) + unreported,
        target_num_replicas=len(loads) + unreported,
    )
    return math.ceil(policy.get_policy()(**policy.policy_kwargs)(context)[0])


@pytest.mark.parametrize(
    ("loads", "expected"),
    [
        ([(10, 80)], 1),
        ([(11, 5)], 2),
        ([(45, 5)], 5),
        ([(2, 90)], 2),
        ([(2, 90), (1, 60)], 2),
        ([(4, 30), (6, 40)], 1),
    ],
)
def test_the_scarcer_of_requests_and_pages_decides(loads, expected):
    assert replicas_for(loads) == expected


def test_calls_that_wait_in_the_proxies_count():
    assert replicas_for([(10, 5)], in_proxies=1) == 2


def test_none_is_removed_while_one_has_not_reported():
    assert replicas_for([(1, 5)], unreported=2) == 3
