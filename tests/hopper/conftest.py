"""These tests run on a Hopper GPU, or with PTXSIM=1 in the simulator."""

import pytest

from tests import ptxsim
from tests.support import DEVICE


@pytest.fixture(autouse=True)
def reseed(nan_in_empty_tensors):
    """A function that gives the simulator another order of warps and copies."""
    if DEVICE.type == "cuda":
        return lambda seed: None
    return ptxsim.install(arch=90, sms=4).chance.seed
