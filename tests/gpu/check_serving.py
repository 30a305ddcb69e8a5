"""The kernels under the real scheduler, and what happens at load when they are wrong."""

import threading

import gpu_steps
import numpy as np
import pytest
import torch
from gpu_shapes import program_of, random_model
from rig import DEVICE, NARROW, ON_CARD, sized

from foredraft.decoding.output import Origin
from foredraft.decoding.request import Mode, Request, Sampling, Speculation
from foredraft.models import selfcheck
from foredraft.models.backends.gpu import sampler, stages
from foredraft.models.backends.gpu.runner import GpuRunner
from foredraft.models.backends.torch.runner import TorchRunner
from foredraft.models.loading import load_drafter, load_target
from foredraft.models.reference import Reference
from foredraft.models.runner import Wrapper
from support import tiny
from support.ranks import in_two_ranks
from support.simulator import Simulation


@pytest.mark.essential
@pytest.mark.parametrize("shape", sized(["tiny"], [pytest.param("llama-8b", marks=pytest.mark.gib(14))]))
def test_the_three_modes_and_both_samplers_give_one_text(shape):
    model = random_model(shape, DEVICE, NARROW, num_hidden_layers=2 if ON_CARD else 1)
    target, twin = (
        GpuRunner(program_of(model), str(DEVICE)),
        program_of(tiny.blurred(model.cpu(), 1e-3 if ON_CARD else 6e-3)),
    )
    drafter = GpuRunner(twin, str(DEVICE)) if ON_CARD else TorchRunner(twin)  # The interpreter is slow.
    on_host = Wrapper(target)
    on_host.run = lambda batch: target.run(batch._replace(sampling=()))
    samplings = sized(
        [Sampling(1, 0.05, top_p=0.9, repetition_penalty=1.05)],
        [Sampling(temperature=0), Sampling(2), Sampling(3, top_k=20, frequency_penalty=0.5)],
    )

    def write(runner, *modes):
        requests = [
            Request(f"{mode} {s}", tuple(range(3, 15)), 100 if ON_CARD else 7, s, Speculation(mode))
            for mode in modes
            for s in samplings
        ]
        return Simulation(runner, drafter).run(requests)

    expected = [stream.ids for stream in write(on_host, Mode.OFF)]
    streams = write(target, Mode.OFF, Mode.SERIAL, Mode.PIPELINED)
    assert [stream.ids for stream in streams] == expected * 3
    assert all(Origin.ACCEPTED in [token.origin for token in stream.tokens] for stream in streams[len(samplings) :])


def test_a_drafter_takes_the_kernels(tmp_path):
    runner = load_drafter(tiny.save(random_model("tiny", "cpu", NARROW), tmp_path), DEVICE.type)
    assert isinstance(runner, GpuRunner)


def raises(*_, **__):
    raise RuntimeError("no such instruction")


def blind(queries, *_):
    return torch.zeros_like(queries).flatten(1)


def batch_dependent(parts, out, add_up=stages.add_up):
    return add_up(parts, out).mul_(1 + 1e-6 * len(out))


def other_noise(self, sampling, pack=sampler.FusedSampler._pack):
    return pack(self, sampling._replace(key=7))


@pytest.fixture
def short_probe(monkeypatch):
    if not ON_CARD:
        monkeypatch.setattr(selfcheck, "_CPU_CHUNKS", (1, 4))
        monkeypatch.setattr(selfcheck, "_SAMPLINGS", (Sampling(),))


@pytest.mark.parametrize(
    ("where", "fault", "reason"),
    [
        ("lowering.attend", raises, "RuntimeError (no such instruction)"),
        ("lowering.attend", blind, "differ from transformers"),
        ("stages.add_up", batch_dependent, "depend on the batch"),
        ("sampler.FusedSampler._pack", other_noise, "sampler differs"),
    ],
)
def test_a_faulty_kernel_gives_way_to_torch(where, fault, reason, monkeypatch, short_probe, tmp_path):
    model = random_model("tiny", "cpu", NARROW)
    model.save_pretrained(tmp_path)
    reference = Reference.of(model, selfcheck.probe_tokens(model.config.vocab_size, 31), NARROW, "cpu", rounds=True)
    monkeypatch.setattr(f"foredraft.models.backends.gpu.{where}", fault)
    target = load_target(str(tmp_path), DEVICE.type)
    assert (target.runner.kernels, target.invariant) == ("torch", False) and reason in target.warning
    assert reference.agrees_with(selfcheck.probe_logits(target.runner, 31))


def test_a_start_without_graphs_keeps_the_guarantee_and_says_so(monkeypatch, short_probe, tmp_path):
    random_model("tiny", "cpu", NARROW).save_pretrained(tmp_path)
    monkeypatch.setattr(GpuRunner, "warning", "CUDA graphs are off")
    for slow_check in ("is_invariant", "samples_alike"):
        monkeypatch.setattr(selfcheck, slow_check, lambda *_: True)
    target = load_target(str(tmp_path), DEVICE.type, allow_fallback=False)
    assert (target.runner.kernels, target.invariant, target.warning) == ("triton", True, "CUDA graphs are off")


@pytest.mark.skipif(ON_CARD, reason="a graph cannot record an exchange between threads")
@pytest.mark.parametrize("broken", [False, True])
def test_two_ranks_decide_alike(broken, tmp_path, monkeypatch, short_probe):
    model = tiny.model(num_hidden_layers=1, vocab_size=101)
    model.save_pretrained(tmp_path)
    this_thread, run_head = threading.local(), stages.Stages.run_head
    if broken:
        monkeypatch.setattr(stages.Stages, "run_head", lambda s, n: raises() if this_thread.rank else run_head(s, n))

    def load(group):
        this_thread.rank = group.rank
        target = load_target(str(tmp_path), group=group)
        return target.runner.kernels, target.warning, selfcheck.probe_logits(target.runner, 5)

    for kernels, problem, logits in in_two_ranks(load):
        assert (kernels, problem and "on rank 1" in problem) == (("torch", True) if broken else ("triton", None))
        np.testing.assert_allclose(logits, tiny.logits(model, selfcheck.probe_tokens(101, 5)), atol=2e-4)


@pytest.mark.skipif(ON_CARD, reason="make test-gpu runs it at full size")
def test_the_timing_script_fills_its_table(capsys):
    gpu_steps.main(["--device=cpu", "--shapes=tiny", "--steps=2x2@3", "--repeats=1", "--format=Q8_0"])
    shape, requests, rows, context, _floor, *figures = capsys.readouterr().out.splitlines()[-1].strip("| ").split(" | ")
    assert (shape, requests, rows, context, len(figures)) == ("tiny", "2", "2", "3", 4) and min(map(float, figures)) > 0
