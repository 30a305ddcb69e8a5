"""What happens when a graph cannot be recorded. check_ranks.py has the same with NCCL."""

import threading

import fake_graphs
import numpy as np
import pytest
import torch
from gpu_shapes import program_of, random_model
from rig import DEVICE, NARROW, ON_CARD

from foredraft.models import selfcheck
from foredraft.models.backends.gpu import graphs
from foredraft.models.backends.gpu.runner import GpuRunner
from foredraft.models.backends.gpu.stages import Stages
from support.ranks import in_two_ranks


@pytest.mark.spoils_cuda  # torch's random numbers stay in the capture that failed.
def test_a_pass_that_cannot_be_recorded_runs_without_graphs_and_gives_the_same_bits(monkeypatch):
    program = program_of(random_model("tiny", DEVICE, NARROW))
    expected = selfcheck.probe_logits(GpuRunner(program, str(DEVICE)), 3)

    def run_head(stages, rows, run=Stages.run_head):
        run(stages, rows)
        fake_graphs.wait_for_the_device()

    monkeypatch.setattr(Stages, "run_head", run_head)
    runner = GpuRunner(program, str(DEVICE))
    if not ON_CARD:
        fake_graphs.install(runner, monkeypatch, (4,))
    np.testing.assert_array_equal(selfcheck.probe_logits(runner, 3), expected)
    assert "CUDA graphs are off" in runner.warning and "capturing" in runner.warning
    if ON_CARD:  # The size of the KV cache rests on this.
        torch.empty(2**30, dtype=torch.uint8, device=DEVICE)
        held = torch.cuda.memory_reserved()
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() <= held - 2**30


@pytest.mark.skipif(ON_CARD, reason="a graph cannot record an exchange between threads")
def test_when_one_rank_cannot_record_all_go_on_without_graphs(monkeypatch):
    stream, this_thread, recorded = fake_graphs.simulate(monkeypatch, (4, 8, 16)), threading.local(), []

    def record(work, *_):
        recorded.append(this_thread.rank)
        if this_thread.rank == 1 and recorded.count(1) == 2:
            raise RuntimeError("NCCL error")
        return lambda: pytest.fail("a graph was replayed")

    def start(group):
        this_thread.rank, recorder, sums = group.rank, graphs.Recorder(group), []

        def stage(rows):
            sums.append(group.sum(torch.tensor([rows])).item())

        for _ in range(2):  # For two caches.
            recorder.capture([stage], stream)[stage, 16]()
        return recorder.warning, sums

    monkeypatch.setattr(graphs, "_record", record)
    first, second = in_two_ranks(start, patience=5)
    assert first == second and "(NCCL error) on rank 1" in first[0] and first[1] == [32, 16, 32, 32]
