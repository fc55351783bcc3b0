"""The one GEMM: `x @ weight.T`, both row-major, summed in fp32 in order of K, with the epilogues of `steps.py`.

Each output is rounded once. N and K are compiled in. The number of rows is read from the device, and programs past it
exit at once: one CUDA graph serves every batch up to its capacity without computing the padding. Programs go along N
first, so a row tile is fetched once and the weight stays in L2.
"""

import math
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from fusedvit.kernels import rope
from fusedvit.kernels.configs import PortableTile
from fusedvit.kernels.epilogues import activate, finish_norm
from fusedvit.kernels.language import Value, dot
from fusedvit.kernels.launch import Launcher, cdiv
from fusedvit.kernels.portable import embed, qkv, residual
from fusedvit.kernels.portable.tiles import load_strip, load_tile, operand, per_column, store_tile, strip, window
from fusedvit.kernels.schedule import NUM_TOKENS, POSITION_FIELDS
from fusedvit.kernels.steps import Step
from fusedvit.kernels.workspace import Workspace


@triton.jit
def _matmul(
    load_x: tl.constexpr, x: tl.tuple, weight: tl.tuple, total: tl.tensor, K: tl.constexpr, BK: tl.constexpr
) -> tl.tensor:
    """`total + x @ weight.T`. What is to be added comes in as `total`, where it takes no registers of its own."""
    for k in range(0, K, BK):
        total = dot(load_x(x, k, K, BK), load_strip(weight, k, K, BK).T, total)
    return total


@triton.jit
def gemm_kernel(
    x: Value, weight: Value, addend: Value, vectors: tl.tuple, out: Value, norm: tl.tuple, plan: tl.tuple, extra: Value,
    EPILOGUE: tl.constexpr, SPEC: tl.constexpr, N: tl.constexpr, X_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr,
    LAYOUT: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    """By epilogue: `addend` is the residual or the position table; `extra` is the pixels' levels or the rotary tables;
    LAYOUT is an `embed.Layout` or a `qkv.HeadLayout`.
    """
    K: tl.constexpr = SPEC.k
    ACROSS: tl.constexpr = (N + BN - 1) // BN
    bias, gamma, folded = vectors
    scaled, moments = norm
    header, positions = plan
    num_rows = tl.load(header + NUM_TOKENS) // SPEC.window
    off_m, off_n = tl.program_id(0) // ACROSS * BM, tl.program_id(0) % ACROSS * BN
    if off_m < num_rows:
        tile = off_m, off_n, num_rows
        rows = tl.minimum(off_m + tl.arange(0, BM), num_rows - 1)
        if EPILOGUE == "embed":
            y = embed.position_embeddings(addend, positions + rows * POSITION_FIELDS, off_n, N, LAYOUT.side, BM, BN)
        elif EPILOGUE == "residual":
            y = load_tile(addend, tile, N, BM, BN) * residual.unit(bias.dtype.element_ty)
        else:
            y = tl.zeros((BM, BN), tl.float32)
        if folded is not None:
            rstd, shift = residual.read_terms(moments, gamma, rows, K, SPEC.eps)

        if EPILOGUE == "qkv":
            weights = weight, tl.load(extra[0] + off_n + tl.arange(0, BN)) * K
        else:
            weights = strip(weight, off_n, N, K, BN)
        if EPILOGUE != "embed" or extra is None:
            y = _matmul(load_strip, strip(x, off_m, num_rows, X_STRIDE, BM), weights, y, K, BK)
        elif LAYOUT.frames_patch is None:
            y = _matmul(embed.load_byte_rows, (strip(x, off_m, num_rows, K, BM), extra, bias), weights, y, K, BK)
        else:
            SIZE: tl.constexpr = LAYOUT.frames_patch
            patches = embed.frame_source(x, positions + rows * POSITION_FIELDS, SIZE)
            y = _matmul(embed.load_frames, (patches, SIZE, extra, bias), weights, y, K, BK)

        if folded is not None:
            w_gamma, w_beta = per_column(folded, off_n, N, BN), per_column(folded + N, off_n, N, BN)
            y = finish_norm(y, rstd[:, None], shift[:, None], w_gamma, w_beta)
        else:
            y += per_column(bias, off_n, N, BN)
        if EPILOGUE == "qkv":
            qkv.write(y, positions + rows * POSITION_FIELDS, extra[0], extra[1], out[0], out[1], tile, N, K, LAYOUT, BN)
        elif EPILOGUE == "embed" or EPILOGUE == "residual":
            residual.write(y, out, scaled, moments, gamma, tile, N, BM, BN)
        else:
            y = activate(y, tl.constexpr(SPEC.activation), bias.dtype.element_ty)
            store_tile(out, window(tile, N, OUT_STRIDE, BM, BN), y)


def prepare(step: Step, space: Workspace, tile: PortableTile, sms: int) -> Callable[[Step], None]:
    """The launcher for every step of this one's spec."""
    spec, (source, target) = step.spec, space.operands(step)
    rows, columns, out_stride = len(space.hidden) // spec.window, spec.n, target.stride(0)
    x: Any = source
    out: Any = target
    addend = extra = layout = None
    if spec.epilogue == "embed":
        assert step.position_table is not None
        addend, levels = step.position_table, space.pixels.normalization
        layout = embed.Layout(math.isqrt(len(addend)), space.geometry.patch_size if space.pixels.are_frames else None)
        extra = levels and tuple((mean, 1 / std) for mean, std in zip(*levels, strict=True))
    elif spec.epilogue == "residual":
        addend = operand(target, (rows, columns), columns, [tile.rows, tile.columns], tile.tma)
    elif spec.epilogue == "qkv":
        extra, layout = tuple(rope.columns(space.geometry, source.device)), qkv.HeadLayout.of(space)
        out, columns, out_stride = tuple(map(qkv.part_argument, space.heads)), len(extra[0]), 0
    if source.is_floating_point():
        x = operand(source, (rows, spec.k), source.stride(0), [tile.rows, tile.depth], tile.tma)
    launcher = Launcher(
        spec.op, gemm_kernel, cdiv(rows, tile.rows) * cdiv(columns, tile.columns),
        EPILOGUE=spec.epilogue, SPEC=spec, N=columns, X_STRIDE=source.stride(0), OUT_STRIDE=out_stride, LAYOUT=layout,
        BM=tile.rows, BN=tile.columns, BK=tile.depth, **tile.options,
    )  # fmt: skip
    shared = out, (space.scaled, space.moments), (space.plan.header, space.plan.positions), extra
    tma = tile.tma and spec.epilogue != "qkv"  # its rows are gathered

    def launch(step: Any) -> None:
        weight = operand(step.weight, (spec.n, spec.k), spec.k, [tile.columns, tile.depth], tma)
        launcher(x, weight, addend, (step.bias, step.gamma, step.folded), *shared)

    return launch
