"""Writing the residual with its half of the next LayerNorm, and reading that half. See `epilogues.py`."""

import triton
import triton.language as tl

from fusedvit.kernels.epilogues import MOMENT_COLUMNS, RESIDUAL_UNIT, norm_terms, row_moments
from fusedvit.kernels.language import next_power_of_2
from fusedvit.kernels.portable.tiles import per_column, store_tile, window


@triton.jit
def unit(DTYPE: tl.constexpr) -> tl.constexpr:
    """What a stored 1 stands for, beside weights of this dtype."""
    return 1.0 if tl.float32 == DTYPE else RESIDUAL_UNIT


@triton.jit
def _gamma_scale(gamma: tl.tensor, HIDDEN: tl.constexpr) -> tl.tensor:
    """In fp16 `x * gamma` could overflow where x does not, so the writer divides by this and the reader multiplies."""
    scale = 1.0
    if gamma.dtype.element_ty == tl.float16:
        channels = tl.arange(0, next_power_of_2(HIDDEN))
        scale = tl.maximum(tl.max(tl.abs(tl.load(gamma + channels, channels < HIDDEN, 0.0).to(tl.float32))), 1e-6)
    return scale


@triton.jit
def write(
    x: tl.tensor, residual: tl.tensor, scaled: tl.tensor, moments: tl.tensor, gamma: tl.tensor, tile: tl.tuple,
    HIDDEN: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    tl.static_assert(BN == MOMENT_COLUMNS)
    off_m, off_n, num_rows = tile
    if HIDDEN % BN == 0:
        mean, squares = row_moments(x, None, BN)
    else:
        mean, squares = row_moments(x, off_n + tl.arange(0, BN)[None, :] < HIDDEN, tl.minimum(HIDDEN - off_n, BN))
    rows = off_m + tl.arange(0, BM)
    moments += (rows * ((HIDDEN + BN - 1) // BN) + off_n // BN) * 2
    tl.store(moments, mean, rows < num_rows)
    tl.store(moments + 1, squares, rows < num_rows)

    where = window(tile, HIDDEN, HIDDEN, BM, BN)
    store_tile(residual, where, x * (1.0 / unit(gamma.dtype.element_ty)))
    store_tile(scaled, where, x * (per_column(gamma, off_n, HIDDEN, BN) * (1.0 / _gamma_scale(gamma, HIDDEN))))


@triton.jit
def read_terms(moments: tl.tensor, gamma: tl.tensor, rows: tl.tensor, HIDDEN: tl.constexpr, EPS: tl.constexpr) -> tuple:
    """These rows' factors for the product and for `W gamma`."""
    PARTS: tl.constexpr = (HIDDEN + MOMENT_COLUMNS - 1) // MOMENT_COLUMNS
    part = tl.arange(0, next_power_of_2(PARTS))
    moments += (rows[:, None] * PARTS + part[None, :]) * 2
    means, squares = tl.load(moments, part[None, :] < PARTS, 0.0), tl.load(moments + 1, part[None, :] < PARTS, 0.0)
    rstd, shift = norm_terms(means, squares, part, HIDDEN, EPS)
    return rstd * _gamma_scale(gamma, HIDDEN), shift
