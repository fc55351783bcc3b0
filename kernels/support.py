"""Where the kernels can run, and the first-use check that decides whether they do. Imports Triton only when asked."""

import functools
import importlib.util
import logging
import threading
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from fusedvit.errors import BackendError, InputError
from fusedvit.kernels.heads import MAX_HEAD_SIZE

logger = logging.getLogger("fusedvit")
BACKENDS = ("auto", "triton", "torch")
# How far a path may be from its twin over a few layers, as a relative error: several times the dtype's usual rounding
# noise there, and far less than a wrong tile or layout causes.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}


def check_choice(option: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"{option} must be one of {', '.join(choices)}, not {value!r}")


def interpreted() -> bool:
    from fusedvit.kernels.language import INTERPRETED

    return INTERPRETED


@functools.cache
def obstacle(backend: str, device: torch.device, dtype: torch.dtype, head_size: int) -> str | None:
    """Why PyTorch serves such tensors, or None if the kernels do. Raises if they were asked for by name and cannot."""
    if backend == "torch":
        return 'backend="torch" was asked for'
    if backend == "auto" and device.type != "cuda":
        return f"the device is {device.type}"
    if backend == "auto" and dtype == torch.float32:
        return "the kernels are tiled for bf16 and fp16"
    reason = _impossible(device, dtype, head_size)
    if backend == "auto":
        return reason or ("Triton's interpreter is on" if interpreted() else None)
    if reason:
        raise BackendError(f'backend="triton" cannot run: {reason}')
    return None


def _impossible(device: torch.device, dtype: torch.dtype, head_size: int) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if dtype not in TOLERANCE:
        return f"the kernels take bf16, fp16 and fp32, not {dtype}"
    if head_size > MAX_HEAD_SIZE:
        return f"the head size is {head_size}, and the kernels stop at {MAX_HEAD_SIZE}"
    if device.type != "cuda":
        return (
            None
            if device.type == "cpu" and interpreted()
            else f"the device is {device.type}; use a CUDA GPU, or a CPU with TRITON_INTERPRET=1"
        )
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "the kernels need an NVIDIA GPU of sm_80 or later"
    return None


def on_device(device: torch.device) -> AbstractContextManager:
    """Triton launches on the current device, wherever the tensors are."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def is_capturing(device: torch.device) -> bool:
    """Whether the caller is recording a CUDA graph of its own."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def needs_check(device: torch.device) -> bool:
    """Compiled code is checked before it is trusted."""
    return device.type == "cuda"


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """In the Frobenius norm. NaN if either holds a NaN."""
    actual, expected = actual.float(), expected.to(actual.device).float()
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-30))


def compare(actual: Tensor, twin: Tensor) -> None:
    """Raise unless a kernel's result is its twin's. A twin that is not finite (unloaded weights) says nothing."""
    error = relative_error(actual, twin)
    if not error <= TOLERANCE[actual.dtype] and twin.float().norm().isfinite():
        raise BackendError(f"the kernels differ from PyTorch by {error:.2g}")


def overflowing_attention(tokens: int, heads: int, size: int, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Random q, k and v. The first query scores the last key far above the rest, so the kernel must redo its tile."""
    generator = torch.Generator(like.device).manual_seed(0)
    q, k, v = torch.randn(3, tokens, heads, size, generator=generator, device=like.device, dtype=like.dtype)
    q[0] = k[-1] * (2000 * size**-0.5)
    return q, k, v


class Verdicts:
    """Runs each path's check once, whichever thread comes first, and remembers how it went."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._failures: dict[Hashable, str | None] = {}

    def failure(self, device: torch.device, path: Hashable, check: Callable[[], None], backend: str) -> str | None:
        """Why the path may not be used on the device, or None. Under backend="triton" a failure raises."""
        if not needs_check(device):
            return None
        key = device, path
        if key not in self._failures and not is_capturing(device):  # a check waits for the device; a capture cannot
            with self._lock:
                if key not in self._failures:
                    self._failures[key] = self._attempt(check, backend)
        failure = self._failures.get(key, "a CUDA graph is being captured before the first use; warm up first")
        if failure and backend == "triton":
            raise BackendError(f'backend="triton" cannot run: {failure}')
        return failure

    @staticmethod
    def _attempt(check: Callable[[], None], backend: str) -> str | None:
        try:
            check()
        except torch.OutOfMemoryError:
            raise  # says nothing about the kernels: the next call tries again
        except Exception as error:  # a missing C compiler, a compiler fault and a driver fault share no narrower type
            failure = f"the first-use check failed: {type(error).__name__}: {error}"
            if backend == "auto":
                logger.warning("using PyTorch in place of the Triton kernels, because %s", failure)
            return failure
        return None
