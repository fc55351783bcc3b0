"""Linear layers with their epilogues. Inputs are `[rows, K]` and contiguous; each output is rounded once.

`live` is a device scalar: the number of patches that are live. Later rows are neither trusted nor written.
"""

import triton
import triton.language as tl
from torch import Tensor, nn

from fusedvit.errors import InputError
from fusedvit.kernels import stream
from fusedvit.kernels.gemm import (
    corner,
    load_strip,
    load_tile,
    matmul,
    operand,
    per_column,
    store_tile,
    strip,
    tiling,
    window,
)
from fusedvit.kernels.inputs import Activation, NormLinear
from fusedvit.kernels.language import Value, reciprocal
from fusedvit.kernels.launch import dense, launch
from fusedvit.kernels.stream import Stream
from fusedvit.kernels.tiles import Tile

LOG2E = tl.constexpr(1.4426950408889634)


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "gelu_tanh":
        # (1 + tanh(u)) / 2 as sigmoid(2u). It costs one instruction more than `tanh.approx`, and does not cancel.
        SLOPE: tl.constexpr = -2 * 0.7978845608028654 * LOG2E
        x *= reciprocal(1.0 + tl.exp2(x * (x * x * (0.044715 * SLOPE) + SLOPE)))
    elif ACTIVATION == "gelu":
        # relu(x) - |x| Phi(-|x|), with a minimax fit of log2 Phi on [0, 6]. Within 2e-7 of the exact GELU, which is as
        # near as fp32's erf comes, in a third of its instructions.
        a = tl.minimum(tl.abs(x), 6.0)
        fit = ((2.90414573e-05 * a - 7.32312503e-04) * a + 7.95374531e-03) * a - 5.32050394e-02
        fit = ((fit * a - 0.458934873) * a - 1.15114498) * a - 0.999999106
        x = tl.where(x < 0, 0.0, x) - a * tl.exp2(fit)
    elif ACTIVATION == "silu":
        x *= reciprocal(1.0 + tl.exp2(x * -LOG2E))
    return x


@triton.jit
def norm_linear_kernel(
    x: Value, weight: Value, handoff: Value, out: tl.tensor, live: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, WIDTH: tl.constexpr, EPS: tl.constexpr, ACTIVATION: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    count = tl.load(live)
    top, left = corner(N, BM, BN)
    if top < count:
        terms = stream.row_terms(handoff, top, count, K, WIDTH, EPS, BM)
        y = tl.zeros((BM, BN), tl.float32)
        y = matmul(load_strip, strip(x, top, count, K, BM), strip(weight, left, N, K, BN), y, K, BK)
        y = stream.finish(y, terms, handoff.folded, tl.minimum(left + tl.arange(0, BN), N - 1), N)
        store_tile(out, window(top, left, count, N, N, BM, BN), activate(y, ACTIVATION))


@triton.jit
def residual_linear_kernel(
    branch: Value, weight: Value, bias: tl.tensor, residual: Value, x: tl.tensor, handoff: Value, live: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, OUTPUTS: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    count = tl.load(live)
    top, left = corner(N, BM, BN)
    if top < count:
        y = load_tile(residual, top, left, count, N, BM, BN)
        y = matmul(load_strip, strip(branch, top, count, K, BM), strip(weight, left, N, K, BN), y, K, BK)
        stream.write(x, handoff, y + per_column(bias, left, N, BN), top, left, count, N, BM, BN)
    else:
        stream.fold(handoff, count, N, OUTPUTS, BM, BN)


@triton.jit
def merger_linear_kernel(
    x: Value, weight: Value, bias: tl.tensor, out: tl.tensor, live: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, STRIDE: tl.constexpr, WINDOW: tl.constexpr, ACTIVATION: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    count = tl.load(live) // WINDOW
    top, left = corner(N, BM, BN)
    if top < count:
        y = tl.zeros((BM, BN), tl.float32)
        y = matmul(load_strip, strip(x, top, count, K, BM), strip(weight, left, N, K, BN), y, K, BK)
        y = activate(y + per_column(bias, left, N, BN), ACTIVATION)
        store_tile(out, window(top, left, count, N, STRIDE, BM, BN), y)


def _gemm(x: Tensor, weight: Tensor, tile: Tile) -> tuple[int, tuple, dict[str, int]]:
    """The programs, operands and constants of `x @ weight.T`."""
    n, k = weight.shape
    if x.shape[1] != k:
        raise InputError(f"a weight of shape {list(weight.shape)} cannot take rows of {x.shape[1]} values")
    programs, blocks = tiling(x.shape[0], n, tile)
    return programs, (operand(x, blocks["BM"], tile), operand(weight, tile.columns, tile)), {"N": n, "K": k, **blocks}


def norm_linear(x: Stream, eps: float, activation: Activation, live: Tensor, tile: Tile) -> Tensor:
    """activation(linear(norm(x))) for the reader that the stream was written for."""
    assert x.handoff
    programs, operands, constants = _gemm(x.handoff.scaled, x.handoff.weight, tile)
    out = x.x.new_empty((x.x.shape[0], constants["N"]))
    launch(
        norm_linear_kernel, programs, tile, *operands, x.handoff, out, live,
        WIDTH=x.tile_width, EPS=eps, ACTIVATION=activation, **constants,
    )  # fmt: skip
    return out


def residual_linear(
    x: Stream, branch: Tensor, linear: nn.Linear, reader: NormLinear | None, live: Tensor, tile: Tile
) -> Stream:
    """x += linear(branch), in place."""
    programs, operands, constants = _gemm(branch, linear.weight, tile)
    residual = operand(x.x, constants["BM"], tile, tile.columns)
    x, outputs, extra = stream.prepare(x, reader, tile)
    launch(
        residual_linear_kernel, programs + extra, tile, *operands, dense(linear.bias), residual, x.x, x.handoff, live,
        OUTPUTS=outputs, **constants,
    )  # fmt: skip
    return x


def merger_linear(
    x: Tensor, linear: nn.Linear, activation: Activation | None, out: Tensor, live: Tensor, window: int, tile: Tile
) -> Tensor:
    """out = activation(linear(x)), with one row for each `window` patches. `out` may be some columns of a matrix."""
    programs, operands, constants = _gemm(x, linear.weight, tile)
    launch(
        merger_linear_kernel, programs, tile, *operands, dense(linear.bias), out, live,
        STRIDE=out.stride(0), WINDOW=window, ACTIVATION=activation, **constants,
    )  # fmt: skip
    return out
