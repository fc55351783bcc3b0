"""Variable-length attention from libraries: FlashAttention 3, FlashAttention 2 and per-segment SDPA."""

import functools
import importlib
import itertools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedvit.errors import BackendError

LIBRARIES = ("flash3", "flash2", "sdpa")  # fastest first


class SeqLens:
    """Segment boundaries. Each library wants them in its own form, which is made when first asked for."""

    def __init__(self, cu_seqlens: Tensor, max_seqlen: int, device: torch.device) -> None:
        self._cu_seqlens, self.max_seqlen, self._device = cu_seqlens, max_seqlen, device

    @classmethod
    def of(cls, cu_seqlens: Sequence[int], device: torch.device) -> "SeqLens":
        on_host = torch.tensor(cu_seqlens, device="cpu")
        return cls(on_host, int(on_host.diff().max()), device)

    @functools.cached_property
    def on_device(self) -> Tensor:
        return self._cu_seqlens.to(torch.int32).to(self._device, non_blocking=True).contiguous()

    @functools.cached_property
    def runs(self) -> list[tuple[int, int]]:
        """(count, length) for each run of equally long segments."""
        lengths = filter(None, self._cu_seqlens.diff().tolist())
        return [(len(list(run)), length) for length, run in itertools.groupby(lengths)]


Attend = Callable[[Tensor, Tensor, Tensor, SeqLens], Tensor]


def aligned(x: Tensor) -> Tensor:
    """`[tokens, heads, head size]` with contiguous channels and every head on 16 bytes, copied only if it is not."""
    tokens, heads, channels = (stride * x.element_size() for stride in x.stride())
    fits = channels == x.element_size() and not (x.data_ptr() % 16 or tokens % 16 or heads % 16)
    return x if fits else x.clone(memory_format=torch.contiguous_format)


def sdpa(q: Tensor, k: Tensor, v: Tensor, seqlens: SeqLens) -> Tensor:
    """One batched call for each run of equally long segments, so that no mask exists."""
    sizes = [count * length for count, length in seqlens.runs]
    parts = []
    for run, *qkv in zip(seqlens.runs, *(aligned(x).split(sizes) for x in (q, k, v)), strict=True):
        batched = [x.unflatten(0, run).transpose(1, 2) for x in qkv]
        # CUDA's fused kernels put the batch on a grid axis that stops at 65,535.
        for batch in zip(*(x.split(65_535) for x in batched), strict=True):
            parts.append(F.scaled_dot_product_attention(*batch).transpose(1, 2).flatten(0, 1))
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def flash(varlen: Callable[..., Tensor]) -> Attend:
    """Adapt any function with the signature of `flash_attn_varlen_func`."""

    def attend(q: Tensor, k: Tensor, v: Tensor, seqlens: SeqLens) -> Tensor:
        if len(seqlens.on_device) > 65_535:  # one grid axis holds the segments
            return sdpa(q, k, v, seqlens)
        q, k, v = map(aligned, (q, k, v))
        return varlen(q, k, v, seqlens.on_device, seqlens.on_device, seqlens.max_seqlen, seqlens.max_seqlen)

    return attend


@functools.cache
def _installed(module: str, name: str) -> Attend | None:
    try:
        return flash(getattr(importlib.import_module(module), name))
    except (ImportError, AttributeError):
        return None


def _find(name: str, device: torch.device, dtype: torch.dtype, head_size: int) -> Attend | None:
    if name == "sdpa":
        return sdpa
    if device.type != "cuda" or dtype not in (torch.bfloat16, torch.float16) or head_size % 8 or head_size > 256:
        return None
    major = torch.cuda.get_device_capability(device)[0]
    if name == "flash3":
        return _installed("flash_attn_interface", "flash_attn_varlen_func") if major == 9 else None
    if major < 8:
        return None
    return _installed("flash_attn", "flash_attn_varlen_func") or _installed("torch.nn.attention.varlen", "varlen_attn")


def library(name: str, device: torch.device, dtype: torch.dtype, head_size: int) -> Attend:
    """The library of that name, or under "auto" the fastest one that serves these tensors."""
    for candidate in LIBRARIES if name == "auto" else (name,):
        if attend := _find(candidate, device, dtype, head_size):
            return attend
    raise BackendError(
        f"attention={name!r} cannot serve {dtype} heads of {head_size} on {device}. FlashAttention needs bf16 or fp16, "
        "a head size divisible by 8 and a CUDA GPU; version 3 also needs Hopper and the flash_attn_interface module"
    )
