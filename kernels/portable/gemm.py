"""The one GEMM: `x @ weight.T`, both row-major, summed in fp32 in order of K, with the epilogues of `steps.py`.

Each output is rounded once. N and K are compiled in. The number of rows is read from the device, and programs past it
exit at once: one CUDA graph serves every batch up to its capacity without computing the padding. Programs go along N
first, so a row tile is fetched once and the weight stays in L2.
"""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from fusedvit.kernels import rope
from fusedvit.kernels.configs import PortableTile
from fusedvit.kernels.epilogues import activate, finish_norm
from fusedvit.kernels.language import Value, dot
from fusedvit.kernels.launch import Launcher, cdiv
from fusedvit.kernels.portable import qkv, residual
from fusedvit.kernels.portable.tiles import load_strip, load_tile, operand, per_column, store_tile, strip, window
from fusedvit.kernels.schedule import NUM_TOKENS
from fusedvit.kernels.steps import Step
from fusedvit.kernels.workspace import Workspace


@triton.jit
def gemm_kernel(
    weight: Value, vectors: tl.tuple, x: Value, addend: Value, out: Value, norm: tl.tuple, rotary: Value,
    header: tl.tensor, EPILOGUE: tl.constexpr, SPEC: tl.constexpr, N: tl.constexpr, HEAD_LAYOUT: tl.constexpr,
    X_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    K: tl.constexpr = SPEC.k
    ACROSS: tl.constexpr = (N + BN - 1) // BN
    bias, gamma, folded = vectors
    scaled, moments = norm
    num_rows = tl.load(header + NUM_TOKENS) // SPEC.window
    off_m, off_n = tl.program_id(0) // ACROSS * BM, tl.program_id(0) % ACROSS * BN
    if off_m < num_rows:
        tile, rows = (off_m, off_n, num_rows), tl.minimum(off_m + tl.arange(0, BM), num_rows - 1)
        y = tl.zeros((BM, BN), tl.float32)
        if EPILOGUE == "residual":  # in the accumulator from the start, it takes no registers of its own
            y = load_tile(addend, tile, N, BM, BN) * residual.unit(bias.dtype.element_ty)
        if folded is not None:
            rstd, shift = residual.read_terms(moments, gamma, rows, K, SPEC.eps)
        if EPILOGUE == "qkv":
            weights = weight, tl.load(rotary[0] + off_n + tl.arange(0, BN)) * K
        else:
            weights = strip(weight, off_n, N, K, BN)
        inputs = strip(x, off_m, num_rows, X_STRIDE, BM)

        for k in range(0, K, BK):
            y = dot(load_strip(inputs, k, K, BK), load_strip(weights, k, K, BK).T, y)

        if folded is not None:
            w_gamma, w_beta = per_column(folded, off_n, N, BN), per_column(folded + N, off_n, N, BN)
            y = finish_norm(y, rstd[:, None], shift[:, None], w_gamma, w_beta)
        else:
            y += per_column(bias, off_n, N, BN)
        if EPILOGUE == "qkv":
            qkv.write(y, rotary, out[0], out[1], tile, N, HEAD_LAYOUT, BN)
        elif EPILOGUE == "residual":
            residual.write(y, out, scaled, moments, gamma, tile, N, BM, BN)
        else:
            y = activate(y, tl.constexpr(SPEC.activation), bias.dtype.element_ty)
            store_tile(out, window(tile, N, OUT_STRIDE, BM, BN), y)


def prepare(step: Step, space: Workspace, tile: PortableTile, sms: int) -> Callable[[Step], None]:
    """The launcher for every step of this one's spec."""
    spec, (x, target) = step.spec, space.operands(step)
    rows, columns, out_stride = len(x), spec.n, target.stride(0)
    out: Any = target
    addend = rotary = layout = None
    if spec.epilogue == "residual":
        addend = operand(target, (rows, columns), columns, [tile.rows, tile.columns], tile.tma)
    elif spec.epilogue == "qkv":
        rotary, layout = (*rope.columns(space.geometry, x.device), space.position_ids), qkv.HeadLayout.of(space)
        out, columns, out_stride = tuple(map(qkv.part_argument, space.heads)), len(rotary[0]), 0
    launcher = Launcher(
        spec.op, gemm_kernel, cdiv(rows, tile.rows) * cdiv(columns, tile.columns),
        EPILOGUE=spec.epilogue, SPEC=spec, N=columns, HEAD_LAYOUT=layout, X_STRIDE=x.stride(0), OUT_STRIDE=out_stride,
        BM=tile.rows, BN=tile.columns, BK=tile.depth, **tile.options,
    )  # fmt: skip
    source = operand(x, (rows, spec.k), x.stride(0), [tile.rows, tile.depth], tile.tma)
    shared = source, addend, out, (space.scaled, space.moments), rotary, space.plan.header
    tma = tile.tma and spec.epilogue != "qkv"  # its rows are gathered

    def launch(step: Any) -> None:
        weight = operand(step.weight, (spec.n, spec.k), spec.k, [tile.columns, tile.depth], tma)
        launcher(weight, (step.bias, step.gamma, step.folded), *shared)

    return launch
