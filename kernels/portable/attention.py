"""Block-diagonal attention: each program takes one tile of one head's queries over the keys of their segment.

q, k and v are `Heads`; the output is `[tokens, heads, head size]`. Scores and sums are fp32. Weights are rounded to
the input's dtype, and the row sum is taken from the rounded ones.

- **No running maximum.** bf16 and fp32 have range to spare, so a row keeps one reference: its first block's maximum
  plus HEADROOM. The loop has no max and no rescaling. With carrying heads (see `heads.py`) the tensor cores subtract
  the reference and sum the row too, which leaves an exponential and half a conversion for each score.
- **Exact, always.** A tile with a row that overflowed or underflowed is redone with the online softmax, which fp16
  always takes. Both are `_sweep`.
- **No mask in the loop.** The ragged block of keys comes first, and the rest are whole. Nothing outside the segment
  reaches a sum or the decision to redo, and tiles start at the segment's start: a result is the same in any batch.
"""

import functools
from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from fusedvit.kernels.configs import PortableTile
from fusedvit.kernels.epilogues import HEADROOM, in_range
from fusedvit.kernels.heads import Heads, Split, block_width, softmax_scale
from fusedvit.kernels.language import Value, dot, reciprocal, rounded, span
from fusedvit.kernels.launch import Launcher
from fusedvit.kernels.schedule import NUM_ENTRIES, WorkList, work_item


@triton.jit
def _first_rows(x: tl.tensor, count: tl.tensor) -> tl.tensor:
    return tl.where(tl.arange(0, x.shape[0])[:, None] < count, x, tl.zeros_like(x))


@triton.jit
def _load_part(
    part: Value, head: tl.tensor, first: tl.tensor, count: Value, ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """`[ROWS, BLOCK]` of one head. Zero past the part's channels, and past `count` rows if that is given."""
    if isinstance(part, tl.tensor_descriptor):
        x = part.load([head, first, 0]).reshape(ROWS, BLOCK)
        if count is not None:
            x = _first_rows(x, count)
    else:
        pointer, head_stride, token_stride, width, unit = part
        # Triton knows only of multiples of 16. Unless it sees the unit, a stride of 72 makes the loads scalar.
        pointer += head.to(tl.int64) * (head_stride // unit) * unit + tl.cast(first, tl.int64) * token_stride
        rows, channels = tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
        mask = channels < width
        if count is not None:
            mask &= rows < count
        x = tl.load(pointer + (rows * token_stride + channels), mask, 0.0)
    return x


@triton.jit
def _load(
    parts: tl.tuple, head: tl.tensor, first: tl.tensor, count: Value,
    ROWS: tl.constexpr, MAIN: tl.constexpr, TAIL: tl.constexpr,
) -> tuple:  # fmt: skip
    """(main, tail). Without a tail the second is a stand-in, whose sums are never stored."""
    main = _load_part(parts[0], head, first, count, ROWS, MAIN)
    if TAIL > 0:
        return main, _load_part(parts[1], head, first, count, ROWS, TAIL)
    else:
        return main, main


@triton.jit
def _scores(q: tl.tuple, k: tl.tuple, TAIL: tl.constexpr) -> tl.tensor:
    scores = dot(q[0], k[0].T, tl.zeros((q[0].shape[0], k[0].shape[0]), tl.float32))
    if TAIL > 0:
        scores = dot(q[1], k[1].T, scores)
    return scores


@triton.jit
def _accumulate(sums: tl.tuple, weights: tl.tensor, v: tl.tuple, TAIL: tl.constexpr, V_CARRIES: tl.constexpr) -> tuple:
    main, tail, total = sums
    weights = rounded(weights, v[0].dtype)
    if not V_CARRIES:
        # Under a fixed reference the largest weight is not exactly 1, so the sum must be of the rounded weights.
        # A product with ones gives that in 8 instructions, where widening and adding would take 128.
        total = dot(weights, rounded(tl.full((weights.shape[1], 16), 1.0, tl.float32), v[0].dtype), total)
    main = dot(weights, v[0], main)
    if TAIL > 0:
        tail = dot(weights, v[1], tail)
    return main, tail, total


@triton.jit
def _sweep(
    opening: tl.tuple, streamed: tl.tuple, head: tl.tensor, off_m: tl.tensor, start: tl.tensor, end: tl.tensor,
    SOFTMAX_SCALE: tl.constexpr, FIXED: tl.constexpr, K_CARRIES: tl.constexpr, V_CARRIES: tl.constexpr,
    HOLD_QUERIES: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, MAIN: tl.constexpr, TAIL: tl.constexpr,
) -> tuple:  # fmt: skip
    """The weighted sums of v's main part and tail, and the sum of the weights, for the queries from `off_m`.

    `opening` and `streamed` are two ways to reach (q, k, v): for the first block, and for the loop.
    """
    # The first block counts only the keys that whole blocks leave over, but all of its keys inform the reference.
    ragged = (end - start - 1) % BN + 1
    q = _load(opening[0], head, off_m, end - off_m, BM, MAIN, TAIL)
    k = _load(opening[1], head, start, end - start, BN, MAIN, TAIL)
    v = _load(opening[2], head, start, ragged, BN, MAIN, TAIL)  # a weight of zero would not stop a neighbour's NaN
    # `score * SCALE - reference` becomes an FMA, which leaves the best key's weight a rounding away from 1. Only fp32
    # would show that, and there q can take the scale at no loss.
    SCALE: tl.constexpr = 1.0 if q[0].dtype == tl.float32 else SOFTMAX_SCALE
    if SCALE != SOFTMAX_SCALE:
        q = q[0] * SOFTMAX_SCALE, q[1] * SOFTMAX_SCALE
    if HOLD_QUERIES:
        q = (
            _first_rows(q[0], end - off_m),
            q[1],
        )  # wgmma takes a computed operand from registers, a loaded one from smem
    key = tl.arange(0, BN)[None, :]
    scores = _scores(q, k, TAIL) * SCALE
    reference = tl.max(tl.where(key < end - start, scores, -float("inf")), 1)
    if FIXED:
        reference += HEADROOM
        if K_CARRIES:
            carried = rounded(-reference, q[0].dtype)
            reference = -carried.to(tl.float32)
            q = q[0], tl.where(tl.arange(0, TAIL)[None, :] == TAIL - 1, carried[:, None], q[1])
    weights = tl.where(key < ragged, tl.exp2(scores - reference[:, None]), 0.0)
    sums = tl.zeros((BM, MAIN), tl.float32), tl.zeros((BM, v[1].shape[1]), tl.float32), tl.zeros((BM, 16), tl.float32)
    main, tail, total = _accumulate(sums, weights, v, TAIL, V_CARRIES)

    for first in span(start + ragged, end, BN):
        # Loaded together, k and v share one barrier. A second wait makes Triton 3.9's ptxas serialise head size 64.
        k = _load(streamed[1], head, first, None, BN, MAIN, TAIL)
        v = _load(streamed[2], head, first, None, BN, MAIN, TAIL)
        scores = _scores(q, k, TAIL)
        if not FIXED:
            highest = tl.maximum(reference, tl.max(scores, 1) * SCALE)
            shrink = tl.exp2(reference - highest)[:, None]
            main, tail, total, reference = main * shrink, tail * shrink, total * shrink, highest
        if not (FIXED and K_CARRIES):
            scores = scores * SCALE - reference[:, None]
        main, tail, total = _accumulate((main, tail, total), tl.exp2(scores), v, TAIL, V_CARRIES)

    if V_CARRIES:
        return main, tail, tl.sum(tl.where(tl.arange(0, TAIL)[None, :] == TAIL - 1, tail, 0.0), 1)
    else:
        return main, tail, tl.max(total, 1)  # its columns are equal


@triton.jit
def _out_of_range(sums: tl.tuple, count: tl.tensor) -> tl.tensor:
    """Whether any of the first `count` rows overflowed or underflowed."""
    main, tail, total = sums
    sound = in_range(tl.sum(tl.abs(main), 1), tl.sum(tl.abs(tail), 1), total)
    return tl.max(tl.where(sound | (tl.arange(0, main.shape[0]) >= count), 0, 1)) > 0


@triton.jit
def _store(
    out: tl.tensor, sums: tl.tuple, head: tl.tensor, off_m: tl.tensor, end: tl.tensor,
    HEADS: tl.constexpr, SIZE: tl.constexpr, MAIN: tl.constexpr, TAIL: tl.constexpr,
) -> None:  # fmt: skip
    scale = reciprocal(sums[2])[:, None]
    out += (tl.cast(off_m, tl.int64) * HEADS + head) * SIZE
    for part in tl.static_range(2 if TAIL > 0 else 1):
        values = rounded(sums[part] * scale, out.dtype.element_ty)
        rows, channels = tl.arange(0, values.shape[0])[:, None], part * MAIN + tl.arange(0, values.shape[1])[None, :]
        tl.store(out + (rows * (HEADS * SIZE) + channels), values, (rows < end - off_m) & (channels < SIZE))


@triton.jit
def attention_kernel(
    pointers: tl.tuple, q: Value, q_tail: Value, k: Value, k_tail: Value, v: Value, v_tail: Value,
    out: tl.tensor, header: tl.tensor, work: tl.tensor, redone: Value,
    HEADS: tl.constexpr, SIZE: tl.constexpr, SCALE: tl.constexpr,
    K_CARRIES: tl.constexpr, V_CARRIES: tl.constexpr, HOLD_QUERIES: tl.constexpr,
    BM: tl.constexpr, REDO_BM: tl.constexpr, BN: tl.constexpr, MAIN: tl.constexpr, TAIL: tl.constexpr,
) -> None:  # fmt: skip
    """Opens through `pointers`, whose loads are all in flight at once: outside a loop Triton awaits each TMA in turn.

    The redo opens through the descriptors, with fewer rows. If it shared address arithmetic with the first sweep, the
    compiler would keep those addresses in registers across the hot loop, and spill.
    """
    FIXED: tl.constexpr = out.dtype.element_ty != tl.float16
    if tl.program_id(0) < tl.load(header + NUM_ENTRIES) * HEADS:
        head, start, length, first_query = work_item(work, tl.program_id(0), HEADS, BM)
        off_m, end = start + first_query, start + length
        streamed = (q, q_tail), (k, k_tail), (v, v_tail)
        sums = _sweep(
            pointers, streamed, head, off_m, start, end,
            SCALE, FIXED, K_CARRIES, V_CARRIES, HOLD_QUERIES, BM, BN, MAIN, TAIL,
        )  # fmt: skip
        if FIXED and _out_of_range(sums, end - off_m):
            for row in span(off_m, tl.minimum(off_m + BM, end), REDO_BM):
                exact = _sweep(
                    streamed, streamed, head, row, start, end,
                    SCALE, False, K_CARRIES, V_CARRIES, False, REDO_BM, BN, MAIN, TAIL,
                )  # fmt: skip
                _store(out, exact, head, row, end, HEADS, SIZE, MAIN, TAIL)
            if redone is not None:
                tl.atomic_add(redone, 1)
        else:
            _store(out, sums, head, off_m, end, HEADS, SIZE, MAIN, TAIL)


def _operand(part: Tensor | None, rows: int, *, tma: bool) -> TensorDescriptor | tuple | None:
    """A part as `_load_part` takes it."""
    if part is None:
        return None
    (head_stride, token_stride, _), width, unit = part.stride(), part.shape[2], 16 // part.element_size()
    aligned = not (part.data_ptr() % 16 or head_stride % unit or token_stride % unit)
    if tma and aligned and head_stride and token_stride:
        return TensorDescriptor(part, list(part.shape), [head_stride, token_stride, 1], [1, rows, block_width(width)])
    return part, head_stride, tl.constexpr(token_stride), tl.constexpr(width), tl.constexpr(unit if aligned else 1)


def prepare(
    q: Heads, k: Heads, v: Heads, out: Tensor, work: WorkList, tile: PortableTile, sms: int,
    *, packed: bool, redone: Tensor | None = None,
) -> Callable[[], None]:  # fmt: skip
    """A launch that fills `out`, for a work list made for `tile.rows`. `packed` heads have the scale in q.

    `redone`, an int32 scalar, counts the tiles that took the online softmax after all.
    """
    _, heads, size = out.shape
    split = Split.of(size)
    if q.tail is not None:
        q = Heads(q.main, q.tail[..., : split.tail])  # any padding of its own reads as zeros
    redo_rows = min(tile.rows, 16 * tile.warps)
    pointers = tuple(tuple(_operand(part, 0, tma=False) for part in x) for x in (q, k, v))
    streamed = [_operand(part, redo_rows, tma=tile.tma) for part in q]
    streamed += [_operand(part, tile.columns, tma=tile.tma) for part in (*k, *v)]
    launcher = Launcher(
        "attention", attention_kernel, work.capacity * heads,
        HEADS=heads, SIZE=size, SCALE=1.0 if packed else softmax_scale(size),
        K_CARRIES=packed and k.carries(split), V_CARRIES=v.carries(split), HOLD_QUERIES=tile.hold_queries,
        BM=tile.rows, REDO_BM=redo_rows, BN=tile.columns, MAIN=block_width(split.main), TAIL=block_width(split.tail),
        **tile.options,
    )  # fmt: skip
    return functools.partial(launcher, pointers, *streamed, out, *work, redone)
