"""Where the kernels can run. Imports Triton only when asked about it."""

import functools
import importlib.util
import threading
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from fusedvit.errors import BackendError, InputError
from fusedvit.kernels.heads import MAX_HEAD_SIZE

BACKENDS = ("auto", "triton", "torch")
DTYPES = (torch.bfloat16, torch.float16, torch.float32)
HOPPER, PORTABLE = "hopper", "portable"
capture_lock = threading.Lock()  # during a capture CUDA allows neither another nor a wait for the whole device


class Target(NamedTuple):
    """What the kernels are compiled for."""

    arch: int  # the compute capability, such as 90
    sms: int
    interpreted: bool = False

    def families(self, dtype: torch.dtype) -> tuple[str, ...]:
        """The families of kernels that can run, best first."""
        hopper = self.arch == 90 and dtype == torch.bfloat16 and not self.interpreted
        return (HOPPER, PORTABLE) if hopper else (PORTABLE,)


def check_choice(option: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"{option} must be one of {', '.join(choices)}, not {value!r}")


def interpreted() -> bool:
    from fusedvit.kernels.language import INTERPRETED

    return INTERPRETED


@functools.cache
def _gpu_target(device: torch.device) -> Target:
    card = torch.cuda.get_device_properties(device)
    return Target(10 * card.major + card.minor, card.multi_processor_count)


def _cpu_target() -> Target | None:
    """The interpreter takes an H100's portable tiles. A driver that runs compiled kernels on the CPU says its own."""
    import triton

    if interpreted():
        return Target(90, 1, interpreted=True)
    try:
        driver = triton.runtime.driver.active
    except RuntimeError:  # there is none
        return None
    if driver.get_active_torch_device().type != "cpu":
        return None
    sms = driver.utils.get_device_properties(driver.get_current_device())["multiprocessor_count"]
    return Target(driver.get_current_target().arch, sms)


def target_of(device: torch.device) -> Target:
    """For a device that has no `fallback_reason`."""
    target = _gpu_target(device) if device.type == "cuda" else _cpu_target()
    assert target
    return target


def fallback_reason(backend: str, device: torch.device, dtype: torch.dtype, head_size: int) -> str | None:
    """Why PyTorch serves such tensors, or None if the kernels do. Raises if they were asked for by name and cannot."""
    if backend == "torch":
        return 'backend="torch" was asked for'
    if backend == "auto" and device.type != "cuda":
        return f"the device is {device.type}"
    if backend == "auto" and dtype == torch.float32:
        return "the kernels are tiled for bf16 and fp16"
    reason = _impossible(device, dtype, head_size)
    if reason and backend == "triton":
        raise BackendError(f'backend="triton" cannot run: {reason}')
    return reason


def _impossible(device: torch.device, dtype: torch.dtype, head_size: int) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if dtype not in DTYPES:
        return f"the kernels take bf16, fp16 and fp32, not {dtype}"
    if head_size > MAX_HEAD_SIZE:
        return f"the head size is {head_size}, and the kernels stop at {MAX_HEAD_SIZE}"
    if device.type != "cuda":
        runs = device.type == "cpu" and _cpu_target()
        return None if runs else f"the device is {device.type}; use a CUDA GPU, or a CPU with TRITON_INTERPRET=1"
    if torch.version.hip or _gpu_target(device).arch < 80:
        return "the kernels need an NVIDIA GPU of sm_80 or later"
    return "Triton's interpreter is on, which serves CPU tensors only" if interpreted() else None


def needs_gradients(*inputs: Tensor, trainable: bool = False) -> bool:
    """The kernels do inference only."""
    return torch.is_grad_enabled() and (trainable or any(x.requires_grad for x in inputs))


def on_device(device: torch.device) -> AbstractContextManager:
    """Triton launches on the current device, wherever the tensors are."""
    return torch.cuda.device(device.index) if device.type == "cuda" else nullcontext()


def is_capturing(device: torch.device) -> bool:
    """Whether the caller is recording a CUDA graph of its own."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        with capture_lock:
            torch.cuda.synchronize(device)
