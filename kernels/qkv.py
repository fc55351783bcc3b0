"""The QKV projection, with LayerNorm, bias, rotary and the softmax scale in its epilogue. Rounds once.

The GEMM's columns are every head's main part, then every head's tail, so tiles stay aligned with heads. Within a head
of q or k, rotary partners i and i + size / 2 become neighbours, which one thread holds. That leaves `q . k` unchanged,
and costs no copy: the loads gather the weight's rows in that order.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedvit.kernels import stream
from fusedvit.kernels.gemm import corner, load_strip, matmul, operand, strip, tiling
from fusedvit.kernels.heads import Heads, Split, block_width
from fusedvit.kernels.inputs import Geometry
from fusedvit.kernels.language import Value, cos_sin, rounded
from fusedvit.kernels.launch import launch
from fusedvit.kernels.schedule import COLUMN, PLACE_FIELDS, ROW, Schedule
from fusedvit.kernels.stream import Stream
from fusedvit.kernels.tiles import Tile
from fusedvit.kernels.twins import frequencies


@triton.jit
def _store_part(
    part: tl.tuple, y: tl.tensor, top: tl.tensor, left: tl.tensor, count: tl.tensor,
    HEADS: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    """Store a tile whose columns are BLOCK for each head, of which CHANNELS are real."""
    pointer, head_stride, token_stride = part
    rows = top + tl.arange(0, y.shape[0])[:, None]
    columns = left + tl.arange(0, y.shape[1])
    head, channel = columns // BLOCK, columns % BLOCK
    pointers = pointer + (head.to(tl.int64) * head_stride + channel)[None, :] + rows.to(tl.int64) * token_stride
    mask = (rows < count) & ((head < HEADS) & ((channel < CHANNELS) | (CHANNELS == BLOCK)))[None, :]
    tl.store(pointers, y, mask)
    if PADDED:
        tl.store(pointers + CHANNELS, rounded(tl.full(y.shape, 1.0, tl.float32), y.dtype), mask)


@triton.jit
def qkv_kernel(
    x: Value, handoff: Value, order: tl.tensor, turns: tl.tensor, places: tl.tensor,
    main: tl.tuple, tail: Value, live: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, WIDTH: tl.constexpr, EPS: tl.constexpr, HEADS: tl.constexpr,
    MAIN: tl.constexpr, MAIN_BLOCK: tl.constexpr, TAIL: tl.constexpr, TAIL_BLOCK: tl.constexpr, PADDED: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    DTYPE: tl.constexpr = handoff.weight.dtype.element_ty
    TAILS_START: tl.constexpr = (HEADS * MAIN_BLOCK + BN - 1) // BN * BN
    count = tl.load(live)
    top, left = corner(N, BM, BN)
    if top < count:
        terms = stream.row_terms(handoff, top, count, K, WIDTH, EPS, BM)
        outputs = tl.load(order + left + tl.arange(0, BN))
        y = tl.zeros((BM, BN), tl.float32)
        y = matmul(load_strip, strip(x, top, count, K, BM), (handoff.weight, outputs * K), y, K, BK)
        y = stream.finish(y, terms, handoff.folded, outputs, 3 * K)

        place = places + tl.minimum(top + tl.arange(0, BM), count - 1) * PLACE_FIELDS
        turn = turns + left // 2 + tl.arange(0, BN // 2)
        angle = tl.load(place + ROW).to(tl.float32)[:, None] * tl.load(turn)[None, :]
        angle += tl.load(place + COLUMN).to(tl.float32)[:, None] * tl.load(turn + N // 2)[None, :]
        cos, sin = cos_sin(angle, DTYPE)
        scale = tl.load(turn + N)[None, :]
        first, second = tl.split(tl.reshape(y, (BM, BN // 2, 2)))
        y = tl.join((first * cos - second * sin) * scale, (second * cos + first * sin) * scale)
        y = rounded(tl.reshape(y, (BM, BN)), DTYPE)

        if left < TAILS_START:
            _store_part(main, y, top, left, count, HEADS, MAIN, MAIN_BLOCK, False)
        elif TAIL > 0:
            _store_part(tail, y, top, left - TAILS_START, count, HEADS, TAIL, TAIL_BLOCK, PADDED)


@functools.cache
def columns(geometry: Geometry, tile_width: int, q_scale: float, device: torch.device) -> tuple[Tensor, Tensor]:
    """The weight row behind each column; and for each pair of columns, its angle per row and per column, and its scale.

    These follow from the config alone, and stay in fp32 whatever the module is cast to. v turns by zero.
    """
    heads, size = geometry.heads, geometry.head_size
    with torch.device("cpu"):
        rows = torch.arange(3 * heads * size).view(3, heads, size)
        rows[:2] = rows[:2].unflatten(2, (2, -1)).transpose(2, 3).flatten(2).clone()
        turns = torch.zeros(3, 3, heads, size, dtype=torch.float32)  # angle per row, angle per column, scale
        speeds = frequencies(size, geometry.rope_theta).repeat_interleave(2)
        turns[0, :2, :, : size // 2] = turns[1, :2, :, size // 2 :] = speeds
        turns[2] = turns.new_tensor([q_scale, 1.0, 1.0])[:, None, None]

    def arrange(values: Tensor) -> Tensor:
        parts = []
        for part in values.split_with_sizes(Split.of(size), dim=-1):
            part = torch.nn.functional.pad(part, (0, block_width(part.shape[-1], 2) - part.shape[-1])).flatten(-3)
            parts.append(torch.nn.functional.pad(part, (0, -part.shape[-1] % tile_width)))
        return torch.cat(parts, dim=-1)

    return arrange(rows).to(device, torch.int32), arrange(turns)[:, ::2].contiguous().to(device)


def _part(x: Tensor | None) -> tuple | None:
    return None if x is None else (x, x.stride(0), tl.constexpr(x.stride(1)))


def project(x: Stream, eps: float, out: Heads, q_scale: float, geometry: Geometry, plan: Schedule, tile: Tile) -> None:
    """Fill `out`, the heads of q, then k, then v. A tail that is wider than its channels is padded with ones."""
    assert x.handoff
    rows, hidden = x.x.shape
    split = Split.of(geometry.head_size)
    order, turns = columns(geometry, tile.columns, q_scale, x.x.device)
    programs, blocks = tiling(rows, order.shape[0], tile)
    launch(
        qkv_kernel, programs, tile, operand(x.handoff.scaled, blocks["BM"], tile), x.handoff, order, turns,
        plan.places, _part(out.main), _part(out.tail), plan.live,
        N=order.shape[0], K=hidden, WIDTH=x.tile_width, EPS=eps, HEADS=3 * geometry.heads,
        MAIN=split.main, MAIN_BLOCK=block_width(split.main, 2), TAIL=split.tail, TAIL_BLOCK=block_width(split.tail, 2),
        PADDED=out.carries(split), **blocks,
    )  # fmt: skip
