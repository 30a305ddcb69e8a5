"""All that can be checked of the GPU's path without one. Triton settles at import whether it interprets."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from support.card.stages import Report
from support.card.supervisor import Checks

HERE = Path(__file__).parent
ABSENT = ["ray", "grpc", "pydantic", "llguidance", "psutil", "scipy", "loky", "hypothesis", "dflash"]
pytestmark = [pytest.mark.emulated, pytest.mark.timeout(1800)]


def run(*command, **environment):
    done = subprocess.run(command, env=os.environ | environment, cwd=HERE.parents[1], capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def hide(packages, folder, monkeypatch):
    """Makes them unimportable in every Python that is started from here on."""
    (folder / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({packages}))")
    monkeypatch.setenv("PYTHONPATH", f"{folder}:{HERE.parent}", prepend=":")


def test_the_cards_checks_pass_in_the_interpreter_with_nothing_but_what_a_bare_machine_has(tmp_path, monkeypatch):
    hide(ABSENT, tmp_path, monkeypatch)
    for name in ("TRITON_INTERPRET", "FOREDRAFT_INTERPRET_GPU", "OMP_NUM_THREADS"):
        monkeypatch.setenv(name, "1")
    checks = Checks(["-c", HERE / "checks.ini", HERE], workers=1, card_gib=80, patience=600)
    assert checks(Report(tmp_path / "report.txt"), time.monotonic() + 1500)


def test_both_loops_write_one_text_at_the_imposed_acceptance(tmp_path, monkeypatch):
    """On the CPU's kernels, as the interpreter would take minutes. Only a CPU's cache is sized with psutil."""
    hide([name for name in ABSENT if name != "psutil"], tmp_path, monkeypatch)
    models = ["--device=cpu", "--target=tiny", "--drafter=tiny", "--chances", "0.5", "0.25"]
    sizes = ["--context=8", "--tokens=100", "--prompts=3", "--windows=3"]
    status, output = run(sys.executable, "benchmarks/gpu_pipeline.py", *models, *sizes)
    assert status == 0 and "texts were identical" in output, output
    rows = [line.strip("| ").split(" | ") for line in output.splitlines() if line.startswith("| ")][1:]
    kept = {side: int(share.rstrip("%")) for side, *_, share, _ready in rows}
    assert list(kept) == ["off", "serial, 3", "pipelined, 3", "default"]
    # Left alone, this drafter is the target's twin, and nearly all of its proposals would be kept.
    assert kept["off"] == 0 and 40 <= kept["serial, 3"] <= 60 and 35 <= kept["pipelined, 3"] <= 65


def test_every_kernel_compiles_for_ampere_and_hopper_without_spills_or_float64(tmp_path):
    command = (sys.executable, HERE / "compile_ahead.py", "llama-8b", "--sm", "80", "90")
    status, output = run(*command, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
    assert status == 0, output
    assert "sm_80 _attend" in output and "wgmma" in output


def test_the_unpacking_compiles_too_for_each_kind_of_code(tmp_path):
    """Only the table's look-up and one product, since each product takes seconds. All share their unpacking."""
    shapes = [f"llama-8b@{mix}" for mix in ("Q4_K_M", "FP8_BLOCK", "NVFP4")]
    options = ["--sm", "80", "90", "--rows", "4", "--kernels", "mixed|look_up"]
    command = (sys.executable, HERE / "compile_ahead.py", *shapes, *options)
    status, output = run(*command, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
    assert status == 0 and "8 variants compiled" in output, output


def test_experts_and_recurrent_layers_compile_too(tmp_path):
    kernels = "route|assign|experts|log_inputs|conv|write_entries|scan|norm_groups|apply_gates"
    options = ["--sm", "90", "--rows", "4", "--kernels", kernels]
    command = (sys.executable, HERE / "compile_ahead.py", "qwen3.5-35b-a3b", *options)
    status, output = run(*command, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
    assert status == 0 and all(f"sm_90 _{kernel}" in output for kernel in kernels.split("|")), output


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_make_test_gpu_fails_without_a_card():
    status, output = run("make", "test-gpu", f"GPU_PYTHON={sys.executable}")
    assert status != 0 and "needs an NVIDIA GPU" in output
