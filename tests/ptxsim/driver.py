"""A Triton driver whose launches go to the simulator."""

import itertools
import random
from pathlib import Path

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import get_cache_manager

from tests.ptxsim import copies, matrix, scalar  # noqa: F401  (they register the instructions)
from tests.ptxsim.machine import Program
from tests.ptxsim.memory import GlobalMemory
from tests.ptxsim.parse import Kernel

SHARED_BYTES = {80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448, 120: 101_376}


class Driver:
    def __init__(self, arch, sms, seed):
        self.arch, self.sms, self.chance, self.utils = arch, sms, random.Random(seed), self
        self.launched = []  # each launch's `Kernel`, in order

    def get_current_device(self):
        return self.arch  # Triton keeps compiled kernels by device

    def get_current_stream(self, device=None):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)

    def get_active_torch_device(self):
        return torch.device("cpu")

    def get_device_properties(self, device):
        return {"max_shared_mem": SHARED_BYTES[self.arch], "multiprocessor_count": self.sms}

    def load_binary(self, name, *_):
        return name, name, 0, 0, 1024

    def unload_module(self, module):
        pass

    def launcher_cls(self, source, metadata):
        kernel = Kernel(Path(get_cache_manager(metadata.hash).get_file(f"{metadata.name}.ptx")).read_text())

        def launch(*arguments):
            driver, memory, grid = triton.runtime.driver.active, GlobalMemory(), arguments[:3]
            maps = iter(getattr(metadata, "tensordesc_meta", None) or ())
            values = list(_flatten(tuple(source.signature.values()), arguments[9:], maps, memory))
            driver.launched.append(kernel)
            with np.errstate(all="ignore"):
                for z, y, x in itertools.product(*map(range, reversed(grid))):
                    Program(kernel, values, memory, (x, y, z), grid, metadata.shared, driver.chance).run()

        return launch


def _flatten(kind, value, maps, memory):
    """The kernel's parameters, as Triton's launcher passes them."""
    if isinstance(kind, tuple):
        for pair in zip(kind, value, strict=True):
            yield from _flatten(*pair, maps, memory)
    elif kind.startswith("tensordesc"):
        memory.add(value.base)
        yield from (copies.TensorMap(value, next(maps)), *value.shape, *value.strides)
    elif kind.startswith("*"):
        yield memory.add(value)
    elif kind != "constexpr":
        yield int(np.float32(value).view(np.uint32)) if kind == "fp32" else int(value)


def install(arch=90, sms=3, seed=0):
    """Make the simulator Triton's active driver, and return it."""
    driver = Driver(arch, sms, seed)
    triton.runtime.driver.set_active(driver)
    return driver
