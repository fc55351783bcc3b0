"""The one place where a kernel is launched or compiled."""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
import triton

from fusedvit.kernels.language import INTERPRETED
from fusedvit.kernels.platforms import on_device

logger = logging.getLogger("fusedvit.compile")
QUIET_SECONDS = 2  # loading from Triton's disk cache takes less than this
_interpreter_lock = threading.Lock()  # the interpreter keeps the program id, and patches, in globals


class Launcher:
    """A kernel with its grid, constants and options, to be called with the rest of its arguments.

    Only the first call goes through Triton's dispatch, which costs more than the launch itself. So later calls must
    pass arguments of the same types, alignments and block shapes.
    """

    def __init__(self, name: str, kernel: Any, programs: int, **keywords: Any) -> None:
        self.name, self.kernel, self.grid = name, kernel, (programs, 1, 1)
        self.keywords = keywords | {"enable_fp_fusion": True}  # Triton 3.10 stops forming FMAs unless asked
        self._constants = [keywords[name] for name in kernel.arg_names if name in keywords]
        self._compiled: Callable[..., None] | None = None

    def __call__(self, *args: Any) -> None:
        _dispatch.get()(self, args)

    def run(self, args: tuple) -> None:
        """Launch on the current device and stream."""
        if self._compiled:
            self._compiled(*args, *self._constants)
        elif INTERPRETED:
            with _interpreter_lock, np.errstate(all="ignore"):  # overflow in a masked lane or before a redo is no fault
                self.kernel[self.grid](*args, **self.keywords)
        else:
            self._compiled = self.kernel[self.grid](*args, **self.keywords)[self.grid]

    def compile(self, args: tuple) -> Any:
        """Triton's compiled kernel for these arguments. Nothing runs."""
        return self.kernel.warmup(*args, grid=self.grid, **self.keywords)


Dispatch = Callable[[Launcher, tuple], None]
_dispatch: ContextVar[Dispatch] = ContextVar("dispatch", default=Launcher.run)


@contextmanager
def intercept(dispatch: Dispatch) -> Iterator[None]:
    """Hand this thread's launches to `dispatch` in place of `Launcher.run`."""
    token = _dispatch.set(dispatch)
    try:
        yield
    finally:
        _dispatch.reset(token)


def record(launches: Callable[[], object]) -> list[tuple[Launcher, tuple]]:
    """What the function would launch. Nothing runs."""
    recorded: list[tuple[Launcher, tuple]] = []
    with intercept(lambda *call: recorded.append(call)):
        launches()
    return recorded


def compile_in_parallel(launches: Callable[[], object], device: torch.device) -> None:
    """Compile and load all that the function would launch, on as many threads as there are cores.

    Errors are left to the launch, which compiles again on its own thread. A real fault shows there, and one that only
    threads provoke, as in Python 3.11.7's `ast.parse`, costs no kernel.
    """
    distinct = {(launcher.name, str(launcher.keywords)): (launcher, args) for launcher, args in record(launches)}
    if INTERPRETED:
        return
    current = triton.runtime.driver.active.get_current_device()  # Triton sets these up on first use, with no lock
    for launcher, _ in distinct.values():
        launcher.kernel.device_caches[current]

    def load(launcher: Launcher, args: tuple) -> None:
        with on_device(device):
            launcher.compile(args)[launcher.grid]  # the subscript builds Triton's C launcher, which is slow too

    with ThreadPoolExecutor(len(os.sched_getaffinity(0)), "fusedvit-compile") as pool:
        slowest_first = sorted(distinct.values(), key=lambda call: call[0].name != "attention")
        futures = [pool.submit(load, *call) for call in slowest_first]
        if wait(futures, QUIET_SECONDS).not_done:
            logger.warning("fusedvit: compiling kernels; Triton's cache keeps them for later runs")


def cdiv(a: int, b: int) -> int:
    """`triton.cdiv` without its microsecond of wrapping."""
    return -(-a // b)
