"""What an embedded server makes of Serve's reports. tests/server kills real processes."""

import pytest

from foredraft.cluster.launch.watchdog import GIVE_UP_SECONDS, Watchdog


def report(controller="c1", proxy=("HEALTHY", "p1"), replicas=(("RUNNING", "r1"),), message=""):
    deployment = {"message": message, "replicas": [{"state": state, "replica_id": name} for state, name in replicas]}
    return {
        "controller_info": {"worker_id": controller},
        "proxies": {"node": {"status": proxy[0], "actor_id": proxy[1]}},
        "applications": {"foredraft": {"deployments": {"Decoder": deployment}}},
    }


def causes(*reports, seconds=1):
    watchdog = Watchdog(0)
    return [watchdog.observe(each, step * seconds) for step, each in enumerate((report(), *reports))][1:]


@pytest.mark.parametrize(
    ("part", "reports"),
    [
        ("the replica", [report(replicas=[("STARTING", "r2")])] * 99 + [report(replicas=[("RUNNING", "r2")])]),
        ("Serve's proxy", [report(proxy=("STARTING", "p2"))] * 9 + [report(proxy=("HEALTHY", "p2"))]),
        ("Serve's controller", [None, report("c2", ("STARTING", None), [("RECOVERING", "r1")]), report("c2")]),
    ],
)
def test_a_loss_that_serve_mends_is_two_warnings(part, reports, caplog):
    assert not any(causes(*reports, reports[-1]))
    assert caplog.messages == [f"{part} was lost, and is being replaced", f"{part} is back"]


def test_a_replica_that_cannot_start_again_ends_the_server():
    failed = report(replicas=[], message="A replica failed to start with exception.\nTraceback\nStartupError: no model")
    assert causes(failed)[0].endswith("no model")


@pytest.mark.parametrize("fault", [None, report(proxy=("UNHEALTHY", "p1")), report(replicas=[])])
def test_a_serve_that_mends_nothing_ends_the_server(fault):
    patient, given_up = causes(fault, fault, seconds=0.6 * GIVE_UP_SECONDS)
    assert patient is None and f"{GIVE_UP_SECONDS:g} s" in given_up
