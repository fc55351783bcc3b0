"""A stand-in for an H100, to time the host's share without one. It computes nothing, and takes the measured times.

The product's Python runs whole. So does Triton, from its compiler to its C launcher, on a driver library whose every
function returns at once. Left out are uploads, copies on the device, and the time that CUDA itself takes on the host.
"""

import contextlib
import ctypes
import dataclasses
import functools
import json
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton
from torch import Tensor
from triton.backends.nvidia import driver as nvidia

from bench import machine, peers, timing
from bench.sections import flops
from fusedvit.corpus import job, outflow
from fusedvit.kernels import first_use, schedule
from fusedvit.kernels.fold import Fold
from fusedvit.kernels.fused import FusedPass
from fusedvit.vit import graphs, self_check
from fusedvit.vit.config import VisionConfig
from fusedvit.vit.synthetic import TOWERS

MEASURED = Path(__file__).parent / "results" / "h100-prototype.json"
FOLD_MS = 0.19  # of the 8B tower


@functools.cache
def _curve(tower: str, engine: str) -> tuple[tuple[float, ...], ...]:
    rows = [
        row for row in json.loads(MEASURED.read_bytes())["rows"] if (row["tower"], row["engine"]) == (tower, engine)
    ]
    return tuple(zip(*sorted([(0, 0), *((row["flops"], row["single_ms"]) for row in rows)]), strict=True))


def pass_ms(config: VisionConfig, lengths: list[int], engine: str = "prototype") -> float:
    """As measured, or interpolated by arithmetic between what was. Smaller towers run at the 2B tower's rate."""
    work, times = _curve("8b" if config == TOWERS["8b"] else "2b", engine)
    needed = flops(config, lengths)["encoder"]
    return float(np.interp(needed, work, times, right=needed / work[-1] * times[-1]))


def fold_ms(config: VisionConfig) -> float:
    def weights(tower: VisionConfig) -> int:
        return tower.depth * tower.hidden_size * (3 * tower.hidden_size + tower.intermediate_size)

    return FOLD_MS * weights(config) / weights(TOWERS["8b"])


class Driver(machine.AbsentGpu):
    """Triton's own launcher, with a card's properties made up."""

    launcher_cls = nvidia.CudaLauncher

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    @functools.cached_property
    def utils(self) -> Any:
        card = {"max_shared_mem": machine.ARCHS[90].shared - 1024, "multiprocessor_count": 132}
        own = {"get_device_properties": lambda _: card, "load_binary": lambda *_: (1, 1, 0, 0, 1024)}
        return SimpleNamespace(**vars(nvidia.CudaUtils()) | own)


def _load_idle_libcuda(folder: str) -> None:
    header = Path(nvidia.include_dirs[0], "cuda.h").read_text()
    source = "".join(f"int {name}() {{ return 0; }}\n" for name in set(re.findall(r"\bcu[A-Z]\w+", header)))
    library = f"{folder}/libcuda.so.1"
    command = ["cc", "-x", "c", "-", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)
    ctypes.CDLL(library)


class Device(contextlib.nullcontext, outflow.Link):
    """One queue of work. It also records graphs, and is the link over which `fusedvit encode` gets its results."""

    ahead = 1

    def __init__(self, config: VisionConfig, slowdown: float) -> None:
        super().__init__()
        self._slowdown = slowdown
        self._config, self._fold_ms, self._busy_until = config, fold_ms(config), 0.0
        self._downloaded = torch.ones(0, dtype=torch.uint8)

    def work(self, milliseconds: float, launched: float) -> None:
        self._busy_until = max(self._busy_until, launched) + self._slowdown * milliseconds / 1e3

    def synchronize(self) -> None:
        while time.perf_counter() < self._busy_until:
            pass

    def fold(self, fold: Fold, launch: Callable = Fold.__call__) -> None:
        launch(fold)
        self.work(self._fold_ms, time.perf_counter())

    def run(self, fused: FusedPass, steps: list, launch: Callable = FusedPass.run) -> None:
        """The device starts once the first block is launched, which prepares most of the launchers."""
        launch(fused, steps[:7])
        self._replay(fused.space.plan)
        launch(fused, steps[7:])
        self._plan = fused.space.plan

    def capture(self, launches: Callable[[], object]) -> Callable[[], None]:
        launches()
        return functools.partial(self._replay, self._plan)

    def _replay(self, plan: schedule.Plan) -> None:
        launched, count = time.perf_counter(), int(plan.header[schedule.NUM_SEGMENTS.value])
        lengths = plan.segments.view(-1, schedule.SEGMENT_FIELDS.value)[:count, 1:3].prod(1).tolist()
        self.work(max(0, pass_ms(self._config, lengths) - self._fold_ms), launched)

    def stock(self, _tower: object) -> peers.Engine:
        def prepare(_pixels: Tensor, grid: Tensor) -> peers.Run:
            def call() -> None:
                launched = time.perf_counter()
                self.work(pass_ms(self._config, grid.prod(1).tolist(), "transformers-flash"), launched)

            return peers.Run(call, call)

        return prepare

    def launched(self, orders: list, output: Any) -> outflow.Launched:
        done, finite = self._busy_until, torch.ones(len(output.embeds), dtype=torch.bool)
        output = dataclasses.replace(output, last_hidden_state=None)
        return outflow.Launched(orders, output, finite, lambda: time.sleep(max(0, done - time.perf_counter())))

    def download(self, tensor: Tensor) -> Tensor:
        """Memory that has been touched before, as pinned memory has."""
        if len(memory := self._downloaded) < tensor.nbytes:
            memory = self._downloaded = torch.ones(tensor.nbytes, dtype=torch.uint8)
        return memory[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)


def _copy(into: Tensor, source: Tensor, non_blocking: bool = False, copy: Callable = Tensor.copy_) -> Tensor:
    """Pixels and features are the device's work, and are skipped. Weights and plans are read later."""
    return copy(into, source) if into.dtype == torch.int32 or isinstance(into, torch.nn.Parameter) else into


@contextlib.contextmanager
def standing_in(tower: str, slowdown: float = 1) -> Iterator[None]:
    """A `slowdown` of 8 gives 2 cores the work that 16 would have each. The idle driver library stays loaded."""
    device = Device(TOWERS[tower], slowdown)
    patches: list[tuple[Any, str, Any]] = [
        (timing, "synchronize", device.synchronize),
        (Fold, "__call__", lambda fold: device.fold(fold)),
        (FusedPass, "run", lambda fused, steps: device.run(fused, steps)),
        (graphs, "recorder_for", lambda _: device),
        (job, "link_for", lambda _: device),
        (first_use, "needs_check", lambda _: True),  # which compiles in parallel
        (self_check, "verify", lambda _, backend, batch, tiles: backend.run(batch, tiles=tiles)),
        (torch, "equal", lambda *_: True),
        (Tensor, "copy_", _copy),
        (Tensor, "contiguous", lambda x: x if x.is_contiguous() else x.new_empty(x.shape)),
    ]
    with contextlib.ExitStack() as stack:
        stack.enter_context(triton.knobs.nvidia.scope())
        triton.knobs.nvidia.libcuda_path = folder = stack.enter_context(tempfile.TemporaryDirectory())
        nvidia.libcuda_dirs.cache_clear()
        nvidia.library_dirs.cache_clear()
        _load_idle_libcuda(folder)
        stack.enter_context(machine.active(Driver(90)))
        stack.enter_context(mock.patch.dict(peers.ENGINES, {"transformers-flash": device.stock}))
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        yield
