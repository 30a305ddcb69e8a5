"""The kernels under the real scheduler, and what happens at load when they are wrong."""

import gpu_steps
import numpy as np
import pytest
import torch
from gpu_shapes import random_model
from rig import DEVICE, NARROW, ON_CARD, sized

from foredraft.decoding.output import Origin
from foredraft.decoding.request import Mode, Request, Sampling, Speculation
from foredraft.models import selfcheck
from foredraft.models.backends.gpu import decoder, sampler
from foredraft.models.backends.gpu.runner import GpuRunner
from foredraft.models.checkpoint import Checkpoint
from foredraft.models.loading import choose_runner, load_drafter
from foredraft.models.plain import PlainRunner
from foredraft.models.runner import Wrapper
from support import tiny
from support.ranks import in_two_ranks
from support.simulator import Simulation


@pytest.mark.parametrize("shape", sized(["tiny"], ["llama-8b"]))
def test_the_three_modes_and_both_samplers_give_one_text(shape):
    model = random_model(shape, DEVICE, NARROW, num_hidden_layers=2 if ON_CARD else 1)
    target, twin = GpuRunner(model, str(DEVICE)), tiny.blurred(model.cpu(), 1e-3 if ON_CARD else 6e-3)
    drafter = GpuRunner(twin, str(DEVICE)) if ON_CARD else PlainRunner(twin, "cpu")  # The interpreter is slow.
    on_host = Wrapper(target)
    on_host.on_device = False
    samplings = sized([Sampling(1, 0.05, top_p=0.9)], [Sampling(temperature=0), Sampling(2), Sampling(3, top_k=20)])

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


def batch_dependent(parts, out, cap, add_up=decoder.add_up):
    return add_up(parts, out, cap).mul_(1 + 1e-6 * len(out))


def other_noise(self, draw, pack=sampler.FusedSampler._pack):
    return pack(self, draw._replace(key=7))


@pytest.fixture
def short_probe(monkeypatch):
    if not ON_CARD:
        monkeypatch.setattr(selfcheck, "_CHUNKS", (1, 4))
        monkeypatch.setattr(selfcheck, "_SAMPLINGS", (Sampling(),))


@pytest.mark.parametrize(
    ("where", "fault", "reason"),
    [
        ("decoder.attend", raises, "RuntimeError (no such instruction)"),
        ("decoder.attend", blind, "differ from transformers"),
        ("decoder.add_up", batch_dependent, "depend on the batch"),
        ("sampler.FusedSampler._pack", other_noise, "sampler differs"),
    ],
)
def test_a_faulty_kernel_gives_way_to_the_plain_path(where, fault, reason, monkeypatch, short_probe):
    model = random_model("tiny", "cpu", NARROW)
    reference = selfcheck.make_reference(model, DEVICE.type, narrow=True)
    monkeypatch.setattr(f"foredraft.models.backends.gpu.{where}", fault)
    runner, invariant, problem = choose_runner(model, DEVICE.type)
    assert (runner.kernels, invariant) == ("torch", False) and reason in problem
    assert selfcheck.agrees(selfcheck.probe_logits(runner, len(reference.logits)), reference)


@pytest.mark.skipif(ON_CARD, reason="a graph cannot record an exchange between threads")
@pytest.mark.parametrize("broken", [False, True])
def test_two_ranks_decide_alike(broken, tmp_path, monkeypatch, short_probe):
    model = tiny.model(num_hidden_layers=1, vocab_size=101)
    model.save_pretrained(tmp_path)
    run_head = decoder.Decoder.run_head
    if broken:
        monkeypatch.setattr(decoder.Decoder, "run_head", lambda d, n: raises() if d._group.rank else run_head(d, n))

    def load(group):
        runner, _, problem = choose_runner(Checkpoint(str(tmp_path)).read("float32", group), "cpu", group=group)
        return runner.kernels, problem, selfcheck.probe_logits(runner, 5)

    for kernels, problem, logits in in_two_ranks(load):
        assert (kernels, problem and problem[-9:]) == (("torch", "on rank 1") if broken else ("triton", None))
        np.testing.assert_allclose(logits, selfcheck.make_reference(model, "cpu", False).logits, atol=2e-4)


@pytest.mark.skipif(ON_CARD, reason="make test-gpu runs it at full size")
def test_the_timing_script_fills_its_table(capsys):
    gpu_steps.main(["--device=cpu", "--shapes=tiny", "--rows=2", "--context=3", "--repeats=1"])
    shape, rows, _floor, *figures = capsys.readouterr().out.splitlines()[-1].strip("| ").split(" | ")
    assert (shape, rows, len(figures)) == ("tiny", "2", 5) and min(map(float, figures)) > 0
