"""The attention kernel on its own, behind FlashAttention's interface."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fusedvit.errors import InputError
from fusedvit.kernels import configs, first_use, libraries, platforms
from fusedvit.kernels.heads import Heads, Split
from fusedvit.kernels.libraries import SeqLens
from fusedvit.kernels.steps import Spec

MAX_TOKEN_STRIDE = 1 << 22  # offsets within a tile are 32-bit
MAX_HEAD_ROWS = 1 << 30  # tokens x heads that a bounded tensor map can address
_first_use = first_use.FirstUse()


def varlen_attention(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, max_seqlen: int, backend: str = "auto"
) -> Tensor:
    """Non-causal attention within each segment of `[tokens, heads, head_dim]` tensors, scaled by `head_dim ** -0.5`.

    `cu_seqlens` rises from 0 to `tokens`; empty segments are legal. Its values are checked if it is on the CPU. On a
    GPU they are trusted, so that the call never waits for the device. PyTorch serves calls that need gradients.
    """
    platforms.check_choice("backend", backend, platforms.BACKENDS)
    _check(q, k, v, cu_seqlens, max_seqlen)
    if not q.numel():
        return torch.empty_like(q)
    device, dtype, size = q.device, q.dtype, q.shape[2]
    seqlens = SeqLens(cu_seqlens, int(max_seqlen), device)
    with platforms.on_device(device):
        if not (platforms.fallback_reason(backend, device, dtype, size) or platforms.needs_gradients(q, k, v)):
            # One check covers the tiles of every size, so a later call never waits.
            family, _ = _first_use.choose(q, [q.shape[1:]], functools.partial(_check_family, q), backend)
            if family:
                return attend(q, k, v, seqlens, tile_for(family, q, len(q)))
        return libraries.library("auto", device, dtype, size)(q, k, v, seqlens)


def tile_for(family: str, like: Tensor, tokens: int) -> configs.Tile:
    _, heads, size = like.shape

    def fits(tile: configs.Tile) -> bool:
        addressable = family == platforms.HOPPER and (tokens + 16) * heads < MAX_HEAD_ROWS
        return addressable and configs.hopper_serves(Spec("attention"), tile, heads, size)

    return configs.select("attention", platforms.target_of(like.device).arch, like.dtype, size, tokens, fits).tile


def attend(
    q: Tensor, k: Tensor, v: Tensor, seqlens: SeqLens, tile: configs.Tile, sms: int = 0, redone: Tensor | None = None
) -> Tensor:
    """The kernel. It reads q, k and v where they lie; only the 8 last channels of head size 72 are copied."""
    from fusedvit.kernels import schedule
    from fusedvit.kernels.fused import kernels_for
    from fusedvit.kernels.portable.tails import with_ones

    tokens, _, size = q.shape
    hopper = tile.family == platforms.HOPPER
    parts = [Heads.of(_token_major(x) if hopper else _channels_last(x)) for x in (q, k, v)]
    if Split.of(size).can_carry:
        # v's ones take the row sum out of the loop. Hopper's tensor maps also want q's and k's tails 16 wide.
        first = 0 if hopper else 2
        parts[first:] = with_ones(parts[first:])
    work, out = schedule.work_list(seqlens.on_device, tokens, tile.rows), q.new_empty(q.shape)
    sms = sms or platforms.target_of(q.device).sms
    kernels_for(tile)[1].prepare(*parts, out, work, tile, sms, packed=False, redone=redone)()
    return out


def _channels_last(x: Tensor) -> Tensor:
    return x if x.stride(2) == 1 and x.stride(0) < MAX_TOKEN_STRIDE else x.contiguous()


def _token_major(x: Tensor) -> Tensor:
    """With each token's heads side by side, so that a tensor map sees a matrix."""
    fits = x.stride(1) == x.shape[2] and x[0].numel() <= x.stride(0) < MAX_TOKEN_STRIDE
    return libraries.aligned(x) if fits else x.clone(memory_format=torch.contiguous_format)


def _check_family(like: Tensor, family: str, _paths: Sequence) -> None:
    from fusedvit.kernels.launch import compile_in_parallel

    seqlens = SeqLens(torch.tensor([0, 600], device="cpu"), 600, like.device)
    q, k, v = qkv = first_use.overflowing_attention(seqlens, like.shape[1], like.shape[2], like)
    tiles = {tile_for(family, like, tokens) for tokens in configs.size_classes(platforms.target_of(like.device).arch)}

    def results() -> list[Tensor]:
        return [attend(q, k, v, seqlens, tile, first_use.CHECK_SMS) for tile in tiles]

    compile_in_parallel(results, like.device)
    for result in results():
        first_use.compare_attention(result, qkv, seqlens)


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
