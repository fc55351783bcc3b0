"""The one place where a kernel is launched."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusedvit.kernels.language import INTERPRETED
from fusedvit.kernels.tiles import Tile

Launcher = Callable[[Any, int, tuple, dict[str, Any]], None]
_interpreter_lock = threading.Lock()  # the interpreter keeps the program id, and patches, in globals


def run(kernel: Any, programs: int, args: tuple, keywords: dict[str, Any]) -> None:
    """Launch on the current device and stream."""
    if not INTERPRETED:
        kernel[(programs,)](*args, **keywords)
        return
    with _interpreter_lock, np.errstate(all="ignore"):  # overflow in a masked lane or before a redo is no fault
        kernel[(programs,)](*args, **keywords)


_launcher: ContextVar[Launcher] = ContextVar("launcher", default=run)


def launch(kernel: Any, programs: int, tile: Tile | None, *args: Any, **keywords: Any) -> None:
    keywords["enable_fp_fusion"] = True  # Triton 3.10 stops forming FMAs unless asked
    if tile is not None:
        keywords.update(num_warps=tile.warps, num_stages=tile.stages, maxnreg=tile.registers)
    _launcher.get()(kernel, programs, args, keywords)


@contextmanager
def intercept(launcher: Launcher) -> Iterator[None]:
    """Hand this thread's launches to `launcher` in place of `run`: to count them, or to compile without running."""
    token = _launcher.set(launcher)
    try:
        yield
    finally:
        _launcher.reset(token)


def dense(x: Tensor | None) -> Tensor:
    """Contiguous and 16-byte aligned, copied only if it is not. Triton would compile anew for another alignment."""
    assert x is not None  # a layer without a bias does not pass the survey
    return x if x.is_contiguous() and x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)


def cdiv(a: int, b: int) -> int:
    """`triton.cdiv` without its microsecond of wrapping."""
    return -(-a // b)
