"""What a replica asks for, and what it makes of what it gets, without Ray."""

import pytest

from foredraft.actors.reports import Site
from foredraft.cluster.config import Config
from foredraft.cluster.loopback import HOST_VARIABLE
from foredraft.cluster.placement.hardware import Threads, choose_device, divide_cores, replica_options, shares_device
from foredraft.cluster.placement.layout import Layout, Node, layouts, shortage, worth_waiting_for
from foredraft.decoding.errors import StartupError

APART, TOGETHER = Layout((None, None)), Layout((None,), shared=True)
# For two ranks.
UNSPLIT = [Layout((None,) * 3, adjacent=2), Layout((None,) * 2, shared=True, adjacent=2)]
SPLIT = [Layout((None,) * 3), Layout((None,) * 2, shared=True)]


def cluster_of(*gpus):
    return [Node(str(number), count, "L4") for number, count in enumerate(gpus)]


@pytest.mark.parametrize(
    ("settings", "gpus", "expected"),
    [
        ({}, [0], []),
        ({"device": "cpu"}, [4], []),
        ({}, [1], [TOGETHER]),
        ({}, [1, 1], [APART, TOGETHER]),
        ({"one_node": True}, [1, 1], [TOGETHER]),
        ({"share_gpu": True}, [4], [TOGETHER]),
        ({"drafter": "ngram"}, [4], [Layout((None,))]),
        ({"device": "cuda"}, [0], [APART, TOGETHER]),
        ({"drafter_gpu_type": "T4"}, [0], [Layout((None, "T4"))]),
        ({"tensor_parallel": 2}, [2], [UNSPLIT[1], SPLIT[1]]),
        ({"tensor_parallel": 2}, [1, 2], UNSPLIT + SPLIT),
        ({"tensor_parallel": 2}, [1, 1, 1], SPLIT),
        ({"tensor_parallel": 2, "one_node": True}, [4], UNSPLIT),
        ({"target_gpu_type": "L4"}, [1], [Layout(("L4",), shared=True)]),
    ],
)
def test_the_layout_follows_the_settings_and_the_cluster(settings, gpus, expected):
    assert layouts(Config(**settings), cluster_of(*gpus)) == expected


def test_the_ranks_are_one_bundle_which_ray_cannot_split():
    config = Config(tensor_parallel=4, target_gpu_type="L4", drafter_gpu_type="T4")
    assert layouts(config, cluster_of(2, 4))[0].bundles == [("L4", 4), ("T4", 1)]
    assert layouts(config, cluster_of(2, 4))[-1].bundles == [("L4", 1)] * 4 + [("T4", 1)]


@pytest.mark.parametrize(
    ("gpus", "expected"), [([0], [UNSPLIT[0], SPLIT[0]]), ([4], UNSPLIT[:1]), ([1] * 3, SPLIT[:1])]
)
def test_an_autoscaler_whose_nodes_may_be_small_is_also_asked_for_split_ranks(gpus, expected):
    nodes = cluster_of(*gpus)
    assert worth_waiting_for(layouts(Config(tensor_parallel=2, device="cuda"), nodes), nodes) == expected


@pytest.mark.parametrize(
    ("settings", "gpus", "message"),
    [
        ({"device": "cuda"}, [0], "needs 1 GPU, but the cluster has no GPU"),
        ({"tensor_parallel": 4}, [2], "needs 4 GPUs, but the cluster has 2 GPUs of type L4"),
        ({"tensor_parallel": 2, "one_node": True}, [1, 1], "needs 2 GPUs on one node, but no one node has that"),
        ({}, [1], "needs 1 GPU, but too few of the cluster's 1 GPU of type L4 are free"),
    ],
)
def test_a_shortage_says_what_is_missing(settings, gpus, message):
    config, nodes = Config(**settings), cluster_of(*gpus)
    assert message in shortage(config, layouts(config, nodes)[-1], nodes)


@pytest.mark.parametrize(
    "settings",
    [
        {"share_gpu": True, "device": "cpu"},
        {"target_gpu_type": "H100", "device": "cpu"},
        {"drafter_gpu_type": "L4", "drafter": "ngram"},
        {"drafter_gpu_type": "L4", "share_gpu": True},
        {"one_node": True, "target_gpu_type": "H100", "drafter_gpu_type": "L4"},
        {"target_gpu_type": "RTX 4090"},
    ],
)
def test_settings_that_no_cluster_could_honour_are_refused_by_name(settings):
    with pytest.raises(StartupError, match=f"^{next(iter(settings))}"):
        Config(**settings)


def test_serve_is_told_of_the_cores_that_a_replica_takes(monkeypatch):
    threaded = Config(target_threads=3, tensor_parallel=2)
    assert replica_options(Config()) == {}
    assert replica_options(threaded) == {"ray_actor_options": {"num_cpus": 6}}
    assert replica_options(Config(device="cpu")) == {"max_replicas_per_node": 1}
    assert replica_options(Config(device="cuda", one_node=True, target_threads=3)) == {"max_replicas_per_node": 1}
    monkeypatch.setenv(HOST_VARIABLE, "127.0.0.1")
    assert replica_options(threaded) == {}


def test_the_ranks_divide_the_targets_cores():
    assert divide_cores(Config(), 2) == Threads(2, 2, oversubscribed=True)
    assert divide_cores(Config(tensor_parallel=4), 2) == Threads(1, 2, oversubscribed=True)
    assert divide_cores(Config(tensor_parallel=2), 16) == Threads(6, 4, oversubscribed=False)


def site(node="a", gpu=None, problem=None):
    return Site(node, "10.0.0.1", gpu, problem)


def test_one_unusable_gpu_moves_all_ranks_to_the_cpu_unless_cuda_was_asked_for(caplog):
    sites = [site(gpu="0"), site(gpu="1", problem="no driver")]
    assert choose_device(Config(), "target", sites[:1]) == "cuda"
    assert choose_device(Config(), "target", sites) == "cpu"
    assert "no driver; it runs on the CPU" in caplog.text
    with pytest.raises(StartupError, match=r"target was given GPU 1 .* no driver"):
        choose_device(Config(device="cuda"), "target", sites)


@pytest.mark.parametrize(
    ("target", "drafter", "oversubscribed", "shared"),
    [
        (site(), site(), True, True),
        (site(), site(), False, False),
        (site(gpu="0"), site(gpu="0"), False, True),
        (site(gpu="0"), site(gpu="1"), True, False),
        (site(gpu="0"), site("b", gpu="0"), True, False),
        (site(gpu="0"), site(), True, False),
        (site(gpu="0", problem="no driver"), site(gpu="1", problem="no driver"), True, True),
    ],
)
def test_the_controller_learns_whether_the_models_compete(target, drafter, oversubscribed, shared):
    assert shares_device([target], [drafter], Threads(1, 1, oversubscribed)) == shared
