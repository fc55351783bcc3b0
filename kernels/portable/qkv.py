"""The end of the QKV GEMM's epilogue: rotary, the softmax scale, and the store into heads. See `rope.py`."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fusedvit.kernels.epilogues import rope_cos_sin, rotate
from fusedvit.kernels.heads import Split, block_width, softmax_scale
from fusedvit.kernels.language import Value, rounded
from fusedvit.kernels.workspace import Workspace


class HeadLayout(NamedTuple):
    heads: int  # of q
    q_scale: float
    main: int  # channels of each part, and the columns of the GEMM that hold them
    main_block: int
    tail: int
    tail_block: int
    carries: bool  # the tail is padded with ones

    @classmethod
    def of(cls, space: Workspace) -> "HeadLayout":
        size = space.geometry.head_size
        main, tail = split = Split.of(size)
        scale = softmax_scale(size) if space.packed else 1.0
        blocks = block_width(main, 2), block_width(tail, 2)
        return cls(space.geometry.heads, scale, main, blocks[0], tail, blocks[1], space.heads.carries(split))


def part_argument(x: Tensor | None) -> tuple | None:
    return None if x is None else (x, x.stride(0), tl.constexpr(x.stride(1)))


@triton.jit
def _store_part(
    part: tl.tuple, y: tl.tensor, off_m: tl.tensor, off_n: tl.tensor, num_rows: tl.tensor,
    HEADS: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr, CARRIES: tl.constexpr,
) -> None:  # fmt: skip
    """Store a tile whose columns are BLOCK for each head, of which CHANNELS are real."""
    pointer, head_stride, token_stride = part
    rows = off_m + tl.arange(0, y.shape[0])[:, None]
    columns = off_n + tl.arange(0, y.shape[1])
    head, channel = columns // BLOCK, columns % BLOCK
    pointers = pointer + (head.to(tl.int64) * head_stride + channel)[None, :] + rows.to(tl.int64) * token_stride
    mask = (rows < num_rows) & ((head < HEADS) & ((channel < CHANNELS) | (CHANNELS == BLOCK)))[None, :]
    tl.store(pointers, y, mask)
    if CARRIES:
        tl.store(pointers + CHANNELS, rounded(tl.full(y.shape, 1.0, tl.float32), y.dtype), mask)


@triton.jit
def write(
    y: tl.tensor, rotary: tl.tuple, main: tl.tuple, tail: Value,
    tile: tl.tuple, N: tl.constexpr, L: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    DTYPE: tl.constexpr = main[0].dtype.element_ty
    TAILS_START: tl.constexpr = (3 * L.heads * L.main_block + BN - 1) // BN * BN
    off_m, off_n, num_rows = tile
    _order, inv_freq, position_ids = rotary
    pairs, rows = off_n // 2 + tl.arange(0, BN // 2), tl.arange(0, y.shape[0])
    ids, inside = position_ids + 2 * off_m + 2 * rows, rows < num_rows - off_m
    position = tl.load(ids, inside, 0).to(tl.float32)[:, None], tl.load(ids + 1, inside, 0).to(tl.float32)[:, None]
    frequencies = tl.load(inv_freq + pairs)[None, :], tl.load(inv_freq + N // 2 + pairs)[None, :]
    queries_end = tl.where(off_n < TAILS_START, L.heads * L.main_block, TAILS_START + L.heads * L.tail_block)
    scale = tl.where(2 * pairs < queries_end, L.q_scale, 1.0)[None, :]
    keys_end = tl.where(off_n < TAILS_START, 2 * L.heads * L.main_block, TAILS_START + 2 * L.heads * L.tail_block)
    if off_n < keys_end:  # a tile of v alone does not turn
        cos, sin = rope_cos_sin(position, frequencies, DTYPE)
        first, second = tl.split(tl.reshape(y, (y.shape[0], BN // 2, 2)))
        y = rotate(first, second, cos * scale, sin * scale)
    y = rounded(y, DTYPE)
    if off_n < TAILS_START:
        _store_part(main, y, off_m, off_n, num_rows, 3 * L.heads, L.main, L.main_block, False)
    elif L.tail > 0:
        _store_part(tail, y, off_m, off_n - TAILS_START, num_rows, 3 * L.heads, L.tail, L.tail_block, L.carries)
