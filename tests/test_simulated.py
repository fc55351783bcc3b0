"""The quick part of the simulator's tests. They compile kernels, so they need a process without the interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("tests", ["hopper/test_attention.py", "hopper/test_gemm.py", "hopper/test_simulator.py"])
def test_the_hopper_kernels_in_the_simulator(tests):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", Path(__file__).parent / tests]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    subprocess.run(command, env=environment | {"PTXSIM": "1", "CUDA_VISIBLE_DEVICES": ""}, check=True)
