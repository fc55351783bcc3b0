import os

import pytest
import torch

# Triton reads this when it is imported, and transformers imports it.
SIMULATED = os.environ.get("PTXSIM") == "1"
if not torch.cuda.is_available() and not SIMULATED:
    os.environ.setdefault("TRITON_INTERPRET", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.backends.cudnn.allow_tf32 = False  # the reference's Conv3d must be true fp32

if SIMULATED:
    os.environ.pop("TRITON_INTERPRET", None)
elif not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
    collect_ignore = ["hopper"]  # test_simulated.py runs them in a process without the interpreter


@pytest.fixture
def nan_in_empty_tensors():
    """An element that a kernel should have written, or should not have read, then shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("slow: run with --slow")
