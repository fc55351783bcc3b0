"""The GEMM main loop that every linear layer shares: `x @ weight.T`, both row-major, summed in fp32 in order of K.

N and K are compiled in. The number of rows is read from the device, and programs past it exit at once: one CUDA graph
serves every batch up to its capacity without computing the padding. Programs go along N first, so a row tile is
fetched once and the weight stays in L2.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from fusedvit.kernels.language import Value, dot, rounded
from fusedvit.kernels.launch import cdiv, dense
from fusedvit.kernels.tiles import Tile


@triton.jit
def corner(N: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr) -> tuple:
    """This program's first row and column."""
    ACROSS: tl.constexpr = (N + BN - 1) // BN
    return tl.program_id(0) // ACROSS * BM, tl.program_id(0) % ACROSS * BN


@triton.jit
def strip(source: Value, first: tl.tensor, count: Value, K: tl.constexpr, BLOCK: tl.constexpr) -> tuple:
    """BLOCK rows from `first`, for `load_strip`. Rows past `count` hold something harmless, so no step masks them."""
    if isinstance(source, tl.tensor_descriptor):
        return source, first
    else:
        return source + first.to(tl.int64) * K, tl.minimum(tl.arange(0, BLOCK), count - 1 - first) * K


@triton.jit
def load_strip(rows: tl.tuple, k: tl.tensor, K: tl.constexpr, BK: tl.constexpr) -> tl.tensor:
    """Columns k to k + BK of (descriptor, first row) or of (pointer, row offsets). Zero past K."""
    source, start = rows
    if isinstance(source, tl.tensor_descriptor):
        return source.load([start, k])
    else:
        columns = k + tl.arange(0, BK)[None, :]
        if K % BK == 0:
            return tl.load(source + (start[:, None] + columns))
        else:
            return tl.load(source + (start[:, None] + columns), columns < K, 0.0)


@triton.jit
def matmul(
    load_x: tl.constexpr, x: tl.tuple, weight: tl.tuple, total: tl.tensor, K: tl.constexpr, BK: tl.constexpr
) -> tl.tensor:
    """`total + x @ weight.T`. What is to be added comes in as `total`, where it takes no registers of its own."""
    for k in range(0, K, BK):
        total = dot(load_x(x, k, K, BK), load_strip(weight, k, K, BK).T, total)
    return total


@triton.jit
def per_column(vector: tl.tensor, left: tl.tensor, N: tl.constexpr, BN: tl.constexpr) -> tl.tensor:
    """`[1, BN]` of a vector of N, in fp32. Zero past N.

    Vectors are loaded in one dimension throughout: the layout of a `[1, BN]` load would spread to the accumulator,
    and send it through shared memory.
    """
    columns = left + tl.arange(0, BN)
    return tl.load(vector + columns, columns < N, 0.0).to(tl.float32)[None, :]


@triton.jit
def window(
    top: tl.tensor,
    left: tl.tensor,
    count: tl.tensor,
    N: tl.constexpr,
    STRIDE: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> tuple:
    """A tile of a `[count, N]` matrix: its corner's offset, in 64 bits, the offsets from there, and the mask."""
    rows, columns = tl.arange(0, BM)[:, None], tl.arange(0, BN)[None, :]
    mask = rows < count - top
    if N % BN != 0:
        mask &= left + columns < N
    return top.to(tl.int64) * STRIDE + left, rows * STRIDE + columns, mask


@triton.jit
def load_tile(
    matrix: Value,
    top: tl.tensor,
    left: tl.tensor,
    count: tl.tensor,
    N: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> tl.tensor:
    """A tile of a `[count, N]` operand, in fp32."""
    if isinstance(matrix, tl.tensor_descriptor):
        return matrix.load([top, left]).to(tl.float32)
    else:
        origin, offsets, mask = window(top, left, count, N, N, BM, BN)
        return tl.load(matrix + origin + offsets, mask, 0.0).to(tl.float32)


@triton.jit
def store_tile(matrix: tl.tensor, where: tl.tuple, values: tl.tensor) -> None:
    origin, offsets, mask = where
    tl.store(matrix + origin + offsets, rounded(values, matrix.dtype.element_ty), mask)


def operand(matrix: Tensor, block: int, tile: Tile, block_width: int | None = None) -> Tensor | TensorDescriptor:
    """A matrix as `strip` takes it, or with a `block_width` as `load_tile` does."""
    matrix = dense(matrix)
    rows, width = matrix.shape
    if tile.tma and width * matrix.element_size() % 16 == 0:
        return TensorDescriptor(matrix, [rows, width], [width, 1], [block, block_width or tile.depth])
    return matrix


def tiling(rows: int, columns: int, tile: Tile) -> tuple[int, dict[str, int]]:
    """The number of programs that cover the output, and the block sizes as keyword arguments."""
    height = tile.height(rows)
    return cdiv(rows, height) * cdiv(columns, tile.columns), {"BM": height, "BN": tile.columns, "BK": tile.depth}
