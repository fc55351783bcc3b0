"""The attention kernel on its own, behind FlashAttention's interface."""

import torch
from torch import Tensor

from fusedvit.errors import InputError
from fusedvit.kernels import libraries, support, tiles
from fusedvit.kernels.heads import Heads, Split

MAX_TOKEN_STRIDE = 1 << 22  # offsets within a tile are 32-bit
_verdicts = support.Verdicts()


def varlen_attention(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, max_seqlen: int, backend: str = "auto"
) -> Tensor:
    """Non-causal attention within each segment of `[tokens, heads, head_dim]` tensors, scaled by `head_dim ** -0.5`.

    `cu_seqlens` rises from 0 to `tokens`; empty segments are legal. Its values are checked if it is on the CPU. On a
    GPU they are trusted, so that the call never waits for the device. PyTorch serves calls that need gradients.
    """
    support.check_choice("backend", backend, support.BACKENDS)
    _check(q, k, v, cu_seqlens, max_seqlen)
    if not q.numel():
        return torch.empty_like(q)
    device, dtype, size = q.device, q.dtype, q.shape[2]
    bounds = libraries.Bounds(cu_seqlens, int(max_seqlen), device)
    needs_gradients = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    with support.on_device(device):
        obstacle = support.obstacle(backend, device, dtype, size)
        if not (obstacle or needs_gradients):
            obstacle = _verdicts.failure(device, (dtype, q.shape[1:]), lambda: _self_check(q), backend)
        if obstacle or needs_gradients:
            return libraries.library("auto", device, dtype, size)(q, k, v, bounds)
        return attend(q, k, v, bounds, tiles.for_device(device, dtype))


def attend(
    q: Tensor, k: Tensor, v: Tensor, bounds: libraries.Bounds, table: tiles.Tiles, redone: Tensor | None = None
) -> Tensor:
    """The kernel, reading q, k and v where they lie."""
    from fusedvit.kernels import attention, schedule

    tokens, _, size = q.shape
    split = Split.of(size)
    tile = table[split.tile_name]
    queries, keys, values = (
        Heads.of(x if x.stride(2) == 1 and x.stride(0) < MAX_TOKEN_STRIDE else x.contiguous()) for x in (q, k, v)
    )
    if values.tail is not None and split.can_carry:
        # A copy of a ninth of v takes the row sum out of the loop. k gains nothing by it: one FMA scales and subtracts.
        values = Heads(values.main, torch.nn.functional.pad(values.tail, (0, split.tail), value=1.0).contiguous())
    work = schedule.work_list(bounds.on_device, tokens, tile.rows)
    return attention.attend(
        queries, keys, values, q.new_empty(q.shape), work, tile, scale=attention.softmax_scale(size), redone=redone
    )


def _self_check(like: Tensor) -> None:
    q, k, v = support.overflowing_attention(600, like.shape[1], like.shape[2], like)
    bounds = libraries.Bounds(torch.tensor([0, 600], device="cpu"), 600, like.device)
    support.compare(attend(q, k, v, bounds, tiles.for_device(like.device, like.dtype)), libraries.sdpa(q, k, v, bounds))


def _check(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, max_seqlen: int) -> None:
    if not all(isinstance(x, Tensor) for x in (q, k, v, cu_seqlens)):
        raise InputError("q, k, v and cu_seqlens must be torch tensors")
    kinds = [(list(x.shape), x.dtype, x.device) for x in (q, k, v)]
    if q.dim() != 3 or not q.is_floating_point() or not kinds[0] == kinds[1] == kinds[2]:
        raise InputError(f"q, k and v must be floating-point [tokens, heads, head_dim] tensors, all alike, not {kinds}")
    if cu_seqlens.dim() != 1 or not len(cu_seqlens) or cu_seqlens.dtype not in (torch.int32, torch.int64):
        raise InputError(
            f"cu_seqlens must be int32 or int64 [segments + 1], not {cu_seqlens.dtype} {list(cu_seqlens.shape)}"
        )
    if len(cu_seqlens) == 1 and len(q):
        raise InputError(f"cu_seqlens has no segment for the {len(q)} tokens")
    if cu_seqlens.device.type == "cpu":
        lengths = cu_seqlens.diff()
        if cu_seqlens[0] != 0 or cu_seqlens[-1] != len(q) or (lengths < 0).any():
            raise InputError(f"cu_seqlens must rise from 0 to the {len(q)} tokens, but is {cu_seqlens}")
        if (lengths > max_seqlen).any():
            raise InputError(f"max_seqlen is {max_seqlen}, but a segment has {int(lengths.max())} tokens")
