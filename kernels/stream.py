"""The residual stream, and LayerNorm split between the GEMM that writes it and the GEMM that reads it.

    LN(x) W' + b  =  rstd * ((x * gamma) W' - mean * (W gamma))  +  (W beta + b)

The writer stores `x * gamma` beside `x`, each rounded once from its fp32 accumulator, and every column tile's mean and
squared deviation. A few more programs at the end of its grid compute `W gamma` and `W beta + b`, which also brings W
into L2. The reader multiplies by W as it is and finishes in its epilogue. No weight is copied, so none can be stale.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedvit.kernels.gemm import per_column, store_tile, window
from fusedvit.kernels.inputs import NormLinear
from fusedvit.kernels.language import Value
from fusedvit.kernels.launch import cdiv, dense
from fusedvit.kernels.tiles import Tile

FOLD_ROWS = tl.constexpr(16)  # rows of the reader's weight for each extra program
FOLD_DEPTH = tl.constexpr(128)


class Handoff(NamedTuple):
    """What the writer leaves for the reader, and the reader's parameters."""

    scaled: Tensor  # [rows, hidden]: x * gamma
    moments: Tensor  # [rows, column tiles, 2] fp32: mean, sum of squared deviations
    folded: Tensor  # [2, outputs] fp32: W gamma, W beta + b
    gamma: Tensor
    beta: Tensor
    weight: Tensor
    bias: Tensor


class Stream(NamedTuple):
    x: Tensor  # [rows, hidden]
    handoff: Handoff | None = None
    tile_width: int = 0  # columns behind each entry of the moments


@triton.jit
def _gamma_scale(gamma: tl.tensor, HIDDEN: tl.constexpr) -> tl.tensor:
    """In fp16 `x * gamma` could overflow where x does not, so the writer divides by this and the reader multiplies."""
    scale = 1.0
    if gamma.dtype.element_ty == tl.float16:
        channels = tl.arange(0, triton.next_power_of_2(HIDDEN))
        scale = tl.maximum(tl.max(tl.abs(tl.load(gamma + channels, channels < HIDDEN, 0.0).to(tl.float32))), 1e-6)
    return scale


@triton.jit
def write(
    x: tl.tensor,
    handoff: Value,
    values: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    count: tl.tensor,
    HIDDEN: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """Store one fp32 tile of the stream, and its part of the handoff if there is a reader."""
    where = window(top, left, count, HIDDEN, HIDDEN, BM, BN)
    store_tile(x, where, values)
    if handoff is not None:
        gamma = per_column(handoff.gamma, left, HIDDEN, BN) * (1.0 / _gamma_scale(handoff.gamma, HIDDEN))
        store_tile(handoff.scaled, where, values * gamma)

        inside = (left + tl.arange(0, BN)[None, :] < HIDDEN) | (HIDDEN % BN == 0)
        mean = tl.sum(tl.where(inside, values, 0.0), 1) / tl.minimum(HIDDEN - left, BN)
        deviations = tl.where(inside, values - mean[:, None], 0.0)
        rows = top + tl.arange(0, BM)
        moments = handoff.moments + (rows * ((HIDDEN + BN - 1) // BN) + left // BN) * 2
        tl.store(moments, mean, rows < count)
        tl.store(moments + 1, tl.sum(deviations * deviations, 1), rows < count)


@triton.jit
def fold(
    handoff: Value, count: tl.tensor, HIDDEN: tl.constexpr, OUTPUTS: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr
) -> None:
    """The work of a writer's program that has no tile: FOLD_ROWS entries of `W gamma` and `W beta + b`."""
    if handoff is not None:
        first = (tl.program_id(0) - (count + BM - 1) // BM * ((HIDDEN + BN - 1) // BN)) * FOLD_ROWS
        if first < OUTPUTS:
            rows = tl.minimum(first + tl.arange(0, FOLD_ROWS), OUTPUTS - 1)
            by_gamma = tl.zeros((FOLD_ROWS, FOLD_DEPTH), tl.float32)
            by_beta = tl.zeros((FOLD_ROWS, FOLD_DEPTH), tl.float32)
            for k in tl.static_range(0, HIDDEN, FOLD_DEPTH):  # unrolled, to have many loads in flight
                columns = tl.broadcast_to(k + tl.arange(0, FOLD_DEPTH)[None, :], (FOLD_ROWS, FOLD_DEPTH))
                weight = tl.load(handoff.weight + rows[:, None] * HIDDEN + columns, columns < HIDDEN, 0.0).to(
                    tl.float32
                )
                by_gamma += weight * tl.load(handoff.gamma + columns, columns < HIDDEN, 0.0).to(tl.float32)
                by_beta += weight * tl.load(handoff.beta + columns, columns < HIDDEN, 0.0).to(tl.float32)
            tl.store(handoff.folded + rows, tl.sum(by_gamma, 1))
            tl.store(handoff.folded + OUTPUTS + rows, tl.sum(by_beta, 1) + tl.load(handoff.bias + rows).to(tl.float32))


@triton.jit
def row_terms(
    handoff: Value,
    top: tl.tensor,
    count: tl.tensor,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    EPS: tl.constexpr,
    BM: tl.constexpr,
) -> tuple:
    """Each row's factors for the product and for `W gamma`. Tiles are pooled by Chan's formula, which cannot cancel."""
    PARTS: tl.constexpr = (HIDDEN + WIDTH - 1) // WIDTH
    parts = tl.arange(0, triton.next_power_of_2(PARTS))[None, :]
    sizes = tl.minimum(tl.maximum(HIDDEN - parts * WIDTH, 0), WIDTH).to(tl.float32)
    moments = handoff.moments + (tl.minimum(top + tl.arange(0, BM), count - 1)[:, None] * PARTS + parts) * 2
    means, squares = tl.load(moments, parts < PARTS, 0.0), tl.load(moments + 1, parts < PARTS, 0.0)
    mean = tl.sum(means * sizes, 1) / HIDDEN
    apart = means - mean[:, None]
    rstd = tl.rsqrt(tl.sum(squares + sizes * apart * apart, 1) / HIDDEN + EPS)
    return rstd * _gamma_scale(handoff.gamma, HIDDEN), -mean * rstd


@triton.jit
def finish(
    product: tl.tensor, terms: tl.tuple, folded: tl.tensor, outputs: tl.tensor, OUTPUTS: tl.constexpr
) -> tl.tensor:
    """`LN(x) W' + b` from `(x * gamma) W'`, where the tile's columns are these rows of W. Two FMAs an element."""
    scale, shift = terms
    by_gamma, by_beta = tl.load(folded + outputs), tl.load(folded + OUTPUTS + outputs)
    return product * scale[:, None] + (shift[:, None] * by_gamma[None, :] + by_beta[None, :])


def prepare(stream: Stream, reader: NormLinear | None, tile: Tile) -> tuple[Stream, int, int]:
    """For a writer's launch: the stream that it will leave, the reader's outputs, and the extra programs needed."""
    x = stream.x
    if reader is None:
        return Stream(x), 0, 0
    norm, linear = reader
    weight = dense(linear.weight)
    outputs, hidden = weight.shape
    handoff = Handoff(
        stream.handoff.scaled if stream.handoff else torch.empty_like(x),  # its last reader ran before this launch
        x.new_empty((x.shape[0], cdiv(hidden, tile.columns), 2), dtype=torch.float32),
        x.new_empty((2, outputs), dtype=torch.float32),
        dense(norm.weight),
        dense(norm.bias),
        weight,
        dense(linear.bias),
    )
    return Stream(x, handoff, tile.columns), outputs, cdiv(outputs, FOLD_ROWS.value)
