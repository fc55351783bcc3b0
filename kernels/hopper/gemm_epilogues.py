"""The Hopper GEMM's epilogues. They work on pieces of 64 x 64, which leave through shared memory by TMA."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from fusedvit.kernels import epilogues
from fusedvit.kernels.epilogues import MOMENT_COLUMNS, RESIDUAL_UNIT
from fusedvit.kernels.hopper.primitives import advance, as_box, mma_layout, relabel, sync_partition, tma_store
from fusedvit.kernels.language import Value

PIECE = gl.constexpr(mma_layout(64))
ROWS, COLUMNS = gl.constexpr(gl.SliceLayout(1, PIECE.value)), gl.constexpr(gl.SliceLayout(0, PIECE.value))
PAIRS = gl.constexpr(gl.DistributedLinearLayout(
    [[8, 0], [0, 4], [0, 8], [0, 16]], [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], [], [64, 32]
))  # a piece's pairs of neighbouring columns  # fmt: skip


@gluon.jit
def _piece(x: tl.tensor, DOWN: gl.constexpr, OVER: gl.constexpr) -> tl.tensor:
    """From row 64 DOWN and column 64 OVER. Only renames registers."""
    if x.shape[0] > 64:
        return _piece(gl.split(gl.permute(gl.reshape(x, [2, 64, x.shape[1]]), (1, 2, 0)))[DOWN], 0, OVER)
    elif x.shape[1] > 64:
        HALF: gl.constexpr = x.shape[1] // 128
        halves = gl.split(gl.permute(gl.reshape(x, [64, 2, x.shape[1] // 2]), (0, 2, 1)))
        return _piece(halves[OVER // HALF], 0, OVER % HALF)
    else:
        return relabel(x, PIECE)


@gluon.jit
def _piece_rows(by_row: tl.tensor, DOWN: gl.constexpr) -> tl.tensor:
    if by_row.shape[0] > 64:
        by_row = gl.split(gl.permute(gl.reshape(by_row, [2, 64]), (1, 0)))[DOWN]
    return relabel(by_row, ROWS)[:, None]


@gluon.jit
def _piece_columns(vectors: Value, WHICH: gl.constexpr, OVER: gl.constexpr) -> tl.tensor:
    return vectors.index(WHICH).slice(64 * OVER, 64).load(COLUMNS)[None, :]


@gluon.jit
def _send(values: tl.tensor, out_map: Value, at: tl.tuple, staging: tl.tuple, SLOT: gl.constexpr) -> None:
    """Through one of a consumer's two staging buffers, which the caller alternates."""
    rounded, buffer = values.to(out_map.dtype), staging[SLOT % 2]
    if out_map.dtype != buffer.dtype:
        buffer = as_box(buffer, out_map)
    tma.store_wait(1)
    sync_partition()
    buffer.store(rounded)
    fence_async_shared()
    sync_partition()
    tma_store(out_map, at, buffer)


@gluon.jit
def load_moments(moments: tl.tensor, rows: tl.tensor, PARTS: gl.constexpr) -> tuple:
    """Two of `[rows, 16]`. The four threads that share a row of the accumulator each take some of its parts."""
    rows = relabel(rows, gl.SliceLayout(1, mma_layout(32)))
    columns = gl.arange(0, 32, gl.SliceLayout(0, mma_layout(32)))[None, :]
    pairs = gl.load(moments + (rows[:, None] * (2 * PARTS) + columns), columns < 2 * PARTS, 0.0)
    return gl.split(gl.reshape(pairs, [rows.shape[0], 16, 2]))


@gluon.jit
def _normed(acc: tl.tensor, terms: tl.tuple, vectors: Value, DOWN: gl.constexpr, OVER: gl.constexpr) -> tl.tensor:
    rstd, shift = _piece_rows(terms[0], DOWN), _piece_rows(terms[1], DOWN)
    w_gamma, w_beta = _piece_columns(vectors, 0, OVER), _piece_columns(vectors, 1, OVER)
    return epilogues.finish_norm(_piece(acc, DOWN, OVER), rstd, shift, w_gamma, w_beta)


@gluon.jit
def finish_plain(
    acc: tl.tensor, tile: tl.tuple, terms: Value, vectors: Value, out_map: Value, staging: tl.tuple, P: gl.constexpr
) -> None:
    """The activation, after the LayerNorm's `terms` or else the bias."""
    off_m, off_n, _ = tile
    HEIGHT: gl.constexpr = acc.shape[0] // 64
    for j in gl.static_range(acc.shape[1] // 64):
        for i in gl.static_range(HEIGHT):
            y = (
                _piece(acc, i, j) + _piece_columns(vectors, 0, j)
                if terms is None
                else _normed(acc, terms, vectors, i, j)
            )
            y = epilogues.activate(y, gl.constexpr(P.activation), gl.bfloat16)
            _send(y, out_map, [off_m + 64 * i, off_n + 64 * j], staging, j * HEIGHT + i)


@gluon.jit
def finish_residual(
    acc: tl.tensor, tile: tl.tuple, vectors: Value, moments: tl.tensor, out_maps: tl.tuple, staging: tl.tuple,
    ring: tl.tuple, ME: gl.constexpr, P: gl.constexpr, T: gl.constexpr,
) -> None:  # fmt: skip
    """Works in the residual's units; `vectors` are bias / unit and gamma * unit. The old residual comes by the ring."""
    off_m, off_n, num_rows = tile
    residual_map, scaled_map, incoming_map = out_maps
    x_smem, full, free, stage, phase = ring
    HEIGHT: gl.constexpr = acc.shape[0] // 64
    left_halves: tl.tuple = ()
    for j in gl.static_range(acc.shape[1] // 64):
        column = off_n + 64 * j
        mbarrier.wait(full.index(stage), phase)
        incoming = as_box(x_smem.index(stage * T.consumers + ME), incoming_map)
        for i in gl.static_range(HEIGHT):
            row = off_m + 64 * i
            y = incoming.slice(64 * i, 64).load(PIECE).to(gl.float32) + _piece_columns(vectors, 0, j)
            y += _piece(acc, i, j) * (1 / RESIDUAL_UNIT)
            _send(y, residual_map, [row, column], staging, 0)
            if i == HEIGHT - 1:
                mbarrier.arrive(free.index(stage))
                stage, phase = advance(stage, phase, T.stages)
            mean, squares = epilogues.row_moments(y, None, 64)
            if j % 2 == 0:
                left_halves += ((mean, squares),)
            else:
                left_mean, left_squares = left_halves[j // 2 * HEIGHT + i]
                squares += left_squares + 32.0 * (mean - left_mean) * (mean - left_mean)
                rows = row + gl.arange(0, 64, ROWS)
                pair = moments + (rows * (P.n // MOMENT_COLUMNS) + column // MOMENT_COLUMNS) * 2
                gl.store(pair, (0.5 * RESIDUAL_UNIT) * (mean + left_mean), rows < num_rows)
                gl.store(pair + 1, (RESIDUAL_UNIT * RESIDUAL_UNIT) * squares, rows < num_rows)
            _send(y * _piece_columns(vectors, 1, j), scaled_map, [row, column], staging, 1)


@gluon.jit
def first_head(off_n: tl.tensor, P: gl.constexpr) -> tuple:
    """Whether a tile of the QKV GEMM holds main parts and not tails, and its first head among q's, k's and v's."""
    MAINS: gl.constexpr = 3 * P.heads * 64
    return off_n < MAINS, gl.where(off_n < MAINS, off_n // 64, (off_n - MAINS) // 8)


@gluon.jit
def finish_qkv(
    acc: tl.tensor, tile: tl.tuple, terms: tl.tuple, vectors: Value, rotary: tl.tuple, main_map: Value,
    tails: tl.tuple, staging: tl.tuple, P: gl.constexpr,
) -> None:  # fmt: skip
    off_m, off_n, num_rows = tile
    position_ids, inv_freq = rotary
    tail, head_rows = tails
    is_main, head = first_head(off_n, P)
    for i in gl.static_range(acc.shape[0] // 64):
        row = off_m + 64 * i
        # All of a tile's heads turn by the same angles.
        down = relabel(_piece_rows(position_ids[0].to(gl.float32), i), PAIRS)
        across = relabel(_piece_rows(position_ids[1].to(gl.float32), i), PAIRS)
        cos, sin = epilogues.rope_cos_sin((down, across), (inv_freq[0][None, :], inv_freq[1][None, :]), gl.bfloat16)
        for j in gl.static_range(acc.shape[1] // 64):
            first, second = gl.split(gl.reshape(_normed(acc, terms, vectors, i, j), [64, 32, 2]))
            y = epilogues.rotate(relabel(first, PAIRS), relabel(second, PAIRS), cos, sin)
            y = relabel(y, PIECE).to(gl.bfloat16)
            if is_main:
                _send(y, main_map, [head + j, row, 0], staging, j)
            elif P.head_size > 64:
                rows, columns = row + gl.arange(0, 64, ROWS)[:, None], gl.arange(0, 64, COLUMNS)[None, :]
                where = tail + ((head + 8 * j + columns // 8) * head_rows * 16 + columns % 8) + rows * 16
                gl.store(where, y, rows < num_rows)
                gl.store(where + 8, gl.full([64, 64], 1.0, gl.bfloat16, PIECE), rows < num_rows)
