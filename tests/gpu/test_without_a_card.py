"""All that can be checked of the GPU's path without one. Triton settles at import whether it interprets."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent
pytestmark = pytest.mark.timeout(1800)


def run(*command, **environment):
    done = subprocess.run(command, env=os.environ | environment, cwd=HERE.parents[1], capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def test_the_cards_checks_pass_in_the_interpreter():
    command = (sys.executable, "-m", "pytest", "-q", "-c", HERE / "checks.ini", HERE)
    status, output = run(*command, TRITON_INTERPRET="1", FOREDRAFT_INTERPRET_GPU="1", OMP_NUM_THREADS="1")
    assert status == 0, output


def test_every_kernel_compiles_for_ampere_and_hopper_without_spills(tmp_path):
    command = (sys.executable, HERE / "compile_ahead.py", "llama-8b")
    status, output = run(*command, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
    assert status == 0, output
    assert "sm_80 _attend" in output and "wgmma" in output


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_make_test_gpu_fails_without_a_card():
    status, output = run("make", "test-gpu", f"GPU_PYTHON={sys.executable}")
    assert status != 0 and "needs an NVIDIA GPU" in output
