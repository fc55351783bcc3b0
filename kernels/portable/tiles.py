"""Loading and storing tiles of row-major matrices, through pointers or tensor descriptors."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from fusedvit.kernels.language import Value, rounded


@triton.jit
def strip(source: Value, first: tl.tensor, count: Value, STRIDE: tl.constexpr, BLOCK: tl.constexpr) -> tuple:
    """BLOCK rows from `first`, for `load_strip`. Rows past `count` hold something harmless, so no step masks them."""
    if isinstance(source, tl.tensor_descriptor):
        return source, first
    else:
        return source + first.to(tl.int64) * STRIDE, tl.minimum(tl.arange(0, BLOCK), count - 1 - first) * STRIDE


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
def per_column(vector: tl.tensor, off_n: tl.tensor, N: tl.constexpr, BN: tl.constexpr) -> tl.tensor:
    """`[1, BN]` of a vector of N, in fp32. Zero past N.

    Vectors are loaded in one dimension throughout: the layout of a `[1, BN]` load would spread to the accumulator,
    and send it through shared memory.
    """
    columns = off_n + tl.arange(0, BN)
    return tl.load(vector + columns, columns < N, 0.0).to(tl.float32)[None, :]


@triton.jit
def window(tile: tl.tuple, N: tl.constexpr, STRIDE: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr) -> tuple:
    """For (off_m, off_n, num_rows): the tile's offset, in 64 bits, the offsets from there, and the mask."""
    off_m, off_n, num_rows = tile
    rows, columns = tl.arange(0, BM)[:, None], tl.arange(0, BN)[None, :]
    mask = rows < num_rows - off_m
    if N % BN != 0:
        mask &= off_n + columns < N
    return off_m.to(tl.int64) * STRIDE + off_n, rows * STRIDE + columns, mask


@triton.jit
def load_tile(matrix: Value, tile: tl.tuple, N: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr) -> tl.tensor:
    """In fp32."""
    if isinstance(matrix, tl.tensor_descriptor):
        return matrix.load([tile[0], tile[1]]).to(tl.float32)
    else:
        origin, offsets, mask = window(tile, N, N, BM, BN)
        return tl.load(matrix + origin + offsets, mask, 0.0).to(tl.float32)


@triton.jit
def store_tile(matrix: tl.tensor, where: tl.tuple, values: tl.tensor) -> None:
    origin, offsets, mask = where
    tl.store(matrix + origin + offsets, rounded(values, matrix.dtype.element_ty), mask)


def operand(
    base: Tensor, shape: tuple[int, int], stride: int, block: list[int], tma: bool
) -> Tensor | TensorDescriptor:
    """A matrix as `strip` and `load_tile` take it."""
    if tma and stride * base.element_size() % 16 == 0 and base.data_ptr() % 16 == 0:
        return TensorDescriptor(base, list(shape), [stride, 1], block)
    return base
