"""The host's time without a GPU, beside a stand-in for an H100 that computes nothing.

The product's Python runs whole, and so do Triton's compiler, dispatch and tensor descriptors. Left out are Triton's C
launcher and all that CUDA does on the host, copies included. So these are lower bounds, and no GPU's figures.
"""

import contextlib
import functools
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import triton

import fusedvit
from bench import launches, machine, peers, timing
from bench.report import OURS, Row
from bench.sections import Setup
from fusedvit.kernels.launch import compile_in_parallel
from fusedvit.vit import graphs
from fusedvit.vit.synthetic import TOWERS

# The prototype's times for the 8B tower on an H100: the fold, and the rest of a pass of 784 and of 8,160 patches.
FOLD_MS, THUMBNAIL_MS, LARGE_MS = 0.19, 2.67, 28.25
NOTE = "STAND-IN: no GPU"


class Device(machine.AbsentGpu, contextlib.nullcontext):
    """Triton's driver, and the recorder of graphs. A fold and a replay keep it busy, one after the other."""

    def __init__(self) -> None:
        super().__init__(90)
        self.utils, self.enter_result, self._busy_until = self, None, 0.0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {"max_shared_mem": machine.ARCHS[90].shared - 1024, "multiprocessor_count": 132}

    def load_binary(self, name: str, *_: object) -> tuple:
        return name, name, 0, 0, 1024

    def unload_module(self, module: object) -> None:
        pass

    def launcher_cls(self, _source: object, metadata: Any) -> Callable[..., None]:
        return functools.partial(self._work, FOLD_MS) if metadata.name == "fold_kernel" else lambda *_: None

    def capture(self, _launches: object) -> Callable[[], None]:
        return functools.partial(self._work, THUMBNAIL_MS)

    def _work(self, milliseconds: float, *_: object) -> None:
        self._busy_until = max(self._busy_until, time.perf_counter()) + milliseconds / 1e3

    def finish(self, call: timing.Call) -> None:
        call()
        while time.perf_counter() < self._busy_until:
            pass


@contextlib.contextmanager
def _standing_in() -> Iterator[Device]:
    device = Device()
    with (
        machine.active(device),
        mock.patch.object(graphs, "recorder_for", return_value=device),
        mock.patch.object(torch, "equal", return_value=True),
        mock.patch.object(torch.Tensor, "copy_", lambda self, *_, **__: self),
    ):
        yield device


def measure(setup: Setup) -> Iterator[list[Row]]:
    if setup.device.type == "cuda" or triton.knobs.runtime.interpret or setup.tower != "8b":
        return
    tower = peers.sharing_weights(setup.encoder, backend="triton").bfloat16()
    engines = {
        OURS: tower,
        "frozen": peers.sharing_weights(tower, backend="triton").freeze(),
        "accelerate": fusedvit.accelerate(peers.stock_tower(tower), "triton"),
    }

    def call(engine: Any, height: int, width: int) -> timing.Call:
        pixels = torch.empty(height * width, tower.config.patch_width, dtype=tower.dtype)
        return functools.partial(engine, pixels, grid_thw=torch.tensor([(1, height, width)]))

    with _standing_in() as device, tempfile.TemporaryDirectory() as cache, triton.knobs.cache.scope():
        triton.knobs.cache.dir, rows = cache, []
        passes = launches.passes(launches.absent(TOWERS[setup.tower], tower.dtype, 90))
        everything = [run for name, run in passes.items() if "varlen" not in name]
        compiling = timing.milliseconds(
            lambda: compile_in_parallel(lambda: [run() for run in everything], setup.device)
        )
        cores = f"{NOTE}; {len(os.sched_getaffinity(0))} cores"
        rows.append({"workload": "compiling for warmup()", "engine": OURS, "median_ms": compiling, "note": cores})
        calls = {name: functools.partial(device.finish, call(engine, 28, 28)) for name, engine in engines.items()}
        for name, times in timing.interleave(calls, 100 * setup.rounds).items():
            row = timing.summary(times[1:])
            rows.append(
                {
                    "workload": "thumbnail",
                    "engine": name,
                    **row,
                    "host_ms": row["median_ms"] - THUMBNAIL_MS - FOLD_MS * (name != "frozen"),
                    "note": NOTE,
                }
            )
        host = timing.summary(timing.interleave({0: call(tower, 82, 100)}, 10 * setup.rounds)[0])["median_ms"]
        rows.append(
            {
                "workload": "8,200 patches",
                "engine": OURS,
                "median_ms": max(host, FOLD_MS + LARGE_MS),
                "host_ms": host,
                "note": NOTE,
            }
        )
    yield rows
