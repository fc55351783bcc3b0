"""Block-diagonal attention: each program takes one tile of one head's queries over the keys of their segment.

q, k and v are `Heads`; the output is `[tokens, heads, head size]`. Scores and sums are fp32. Probabilities are rounded
to the input's dtype, and the row sum is taken from the rounded ones.

- **No running maximum.** bf16 and fp32 have range to spare, so a row keeps one reference: its first block's maximum
  plus HEADROOM. The loop has no max, no shuffle and no rescaling. With carrying heads (see `heads.py`) the tensor cores
  subtract the reference and sum the row too, which leaves an exponential and half a conversion for each score.
- **Exact, always.** A tile with a row that overflowed or underflowed is redone with the online softmax, which fp16
  always takes. Both are `_sweep`.
- **No mask in the loop.** The ragged block of keys comes first, and the rest are whole. Nothing outside the segment
  reaches a sum or the decision to redo, and tiles start at the segment's start: a result is the same in any batch.
"""

import math

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from fusedvit.kernels.heads import Heads, Split, block_width
from fusedvit.kernels.language import Value, dot, reciprocal, rounded, span
from fusedvit.kernels.launch import launch
from fusedvit.kernels.schedule import WORK_FIELDS
from fusedvit.kernels.tiles import Tile

# In log2. Later keys may then score about 180 above the first block's best, and the best key still weighs 2^-60.
HEADROOM = tl.constexpr(60.0)
SMALLEST = tl.constexpr(2.0**-100)  # above this, what was flushed to zero is below fp32's rounding
LARGEST = tl.constexpr(2.0**120)


@triton.jit
def _load(
    part: Value, head: tl.tensor, first: tl.tensor, count: Value, ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """`[ROWS, BLOCK]` of one head. Zero past the part's channels, and past `count` rows if that is given."""
    if isinstance(part, tl.tensor_descriptor):
        return part.load([head, first, 0]).reshape(ROWS, BLOCK)
    else:
        pointer, head_stride, token_stride, width, _ = part
        pointer += tl.multiple_of(head.to(tl.int64) * head_stride, part[4]) + tl.cast(first, tl.int64) * token_stride
        rows, channels = tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
        mask = channels < width
        if count is not None:
            mask &= rows < count
        return tl.load(pointer + (rows * token_stride + channels), mask, 0.0)


@triton.jit
def _load_head(
    parts: tl.tuple,
    head: tl.tensor,
    first: tl.tensor,
    count: Value,
    ROWS: tl.constexpr,
    MAIN: tl.constexpr,
    TAIL: tl.constexpr,
) -> tuple:
    """(main, tail). Without a tail the second is a stand-in that nothing reads."""
    main = _load(parts[0], head, first, count, ROWS, MAIN)
    if TAIL > 0:
        return main, _load(parts[1], head, first, count, ROWS, TAIL)
    else:
        return main, main


@triton.jit
def _scores(q: tl.tuple, k: tl.tuple, TAIL: tl.constexpr) -> tl.tensor:
    scores = dot(q[0], k[0].T, tl.zeros((q[0].shape[0], k[0].shape[0]), tl.float32))
    if TAIL > 0:
        scores = dot(q[1], k[1].T, scores)
    return scores


@triton.jit
def _accumulate(sums: tl.tuple, weights: tl.tensor, v: tl.tuple, TAIL: tl.constexpr, CARRIED: tl.constexpr) -> tuple:
    main, tail, total = sums
    weights = rounded(weights, v[0].dtype)
    if not CARRIED:
        total += tl.sum(weights.to(tl.float32), 1)
    main = dot(weights, v[0], main)
    if TAIL > 0:
        tail = dot(weights, v[1], tail)
    return main, tail, total


@triton.jit
def _sweep(
    qkv: tl.tuple, keys: tl.tuple, values: tl.tuple, head: tl.tensor, top: tl.tensor, start: tl.tensor, end: tl.tensor,
    SCALE: tl.constexpr, FIXED: tl.constexpr, CARRIED: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, MAIN: tl.constexpr, TAIL: tl.constexpr,
) -> tuple:  # fmt: skip
    """The weighted sums of v's main part and tail, and the sum of the weights, for the queries from `top`.

    The first block goes through the pointers in `qkv`, whose loads are masked and all in flight at once; outside a
    loop Triton waits for each descriptor load in turn. The loop reads `keys` and `values`.
    """
    # The first block counts only the keys that whole blocks leave over, but all of its keys inform the reference.
    ragged = (end - start - 1) % BN + 1
    q = _load_head(qkv[0], head, top, end - top, BM, MAIN, TAIL)
    k = _load_head(qkv[1], head, start, end - start, BN, MAIN, TAIL)
    v = _load_head(qkv[2], head, start, ragged, BN, MAIN, TAIL)
    key = tl.arange(0, BN)[None, :]
    scores = _scores(q, k, TAIL) * SCALE
    reference = tl.max(tl.where(key < end - start, scores, -float("inf")), 1)
    if FIXED:
        reference += HEADROOM
        if CARRIED:
            carried = rounded(-reference, q[0].dtype)
            reference = -carried.to(tl.float32)
            q = q[0], tl.where(tl.arange(0, TAIL)[None, :] == TAIL - 1, carried[:, None], q[1])
    weights = tl.where(key < ragged, tl.exp2(scores - reference[:, None]), 0.0)
    sums = tl.zeros((BM, MAIN), tl.float32), tl.zeros((BM, v[1].shape[1]), tl.float32), tl.zeros((BM,), tl.float32)
    main, tail, total = _accumulate(sums, weights, v, TAIL, CARRIED)

    for first in span(start + ragged, end, BN):
        scores = _scores(q, _load_head(keys, head, first, None, BN, MAIN, TAIL), TAIL)
        if not FIXED:
            highest = tl.maximum(reference, tl.max(scores, 1) * SCALE)
            shrink = tl.exp2(reference - highest)
            main, tail, total, reference = main * shrink[:, None], tail * shrink[:, None], total * shrink, highest
        if not (FIXED and CARRIED):
            scores = scores * SCALE - reference[:, None]
        v = _load_head(values, head, first, None, BN, MAIN, TAIL)
        main, tail, total = _accumulate((main, tail, total), tl.exp2(scores), v, TAIL, CARRIED)

    if CARRIED:
        total = tl.sum(tl.where(tl.arange(0, TAIL)[None, :] == TAIL - 1, tail, 0.0), 1)
    return main, tail, total


@triton.jit
def _store(rows: tl.tensor, live: tl.tensor, values: tl.tensor, CHANNELS: tl.constexpr) -> None:
    channels = tl.arange(0, values.shape[1])[None, :]
    tl.store(rows[:, None] + channels, rounded(values, rows.dtype.element_ty), live[:, None] & (channels < CHANNELS))


@triton.jit
def attention_kernel(
    qkv: tl.tuple, k: Value, k_tail: Value, v: Value, v_tail: Value, out: tl.tensor, work: tl.tensor, redone: Value,
    HEADS: tl.constexpr, SIZE: tl.constexpr, SCALE: tl.constexpr, CARRIED: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, MAIN: tl.constexpr, TAIL: tl.constexpr,
) -> None:  # fmt: skip
    entry = work + tl.program_id(0) // HEADS * WORK_FIELDS
    start, length, first_entry = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    if length > 0:
        # A segment's programs go head by head, so those that run together read the same keys from L2.
        index, tiles = tl.program_id(0) - first_entry * HEADS, (length + BM - 1) // BM
        head, top, end = index // tiles, start + index % tiles * BM, start + length
        rows = top + tl.arange(0, BM)
        ks, vs = (k, k_tail), (v, v_tail)

        FIXED: tl.constexpr = out.dtype.element_ty != tl.float16
        main, tail, total = _sweep(qkv, ks, vs, head, top, start, end, SCALE, FIXED, CARRIED, BM, BN, MAIN, TAIL)
        if FIXED:
            size = tl.sum(tl.abs(main), 1)
            # Comparisons with NaN are false, so NaN is not sound.
            sound = (size > SMALLEST) & (total > SMALLEST) & (size + tl.sum(tl.abs(tail), 1) + total < LARGEST)
            if tl.max(tl.where(sound | (rows >= end), 0, 1)) > 0:
                main, tail, total = _sweep(
                    qkv, ks, vs, head, top, start, end, SCALE, False, CARRIED, BM, BN, MAIN, TAIL
                )
                if redone is not None:
                    tl.atomic_add(redone, 1)

        scale = reciprocal(total)[:, None]
        pointers = out + (rows.to(tl.int64) * HEADS + head) * SIZE
        _store(pointers, rows < end, main * scale, SIZE)
        if TAIL > 0:
            _store(pointers + MAIN, rows < end, tail * scale, SIZE - MAIN)


def softmax_scale(head_size: int) -> float:
    """What takes `q . k` to the exponent of 2."""
    return math.log2(math.e) / math.sqrt(head_size)


def _pointer(part: Tensor | None, width: int) -> tuple | None:
    """The first `width` channels of a part, as `_load` takes them."""
    if part is None:
        return None
    # Triton knows only of multiples of 16. Without the hint, a stride of 72 makes the loads scalar.
    alignment = 16 // part.element_size() if _is_aligned(part) else 1
    return part, part.stride(0), *map(tl.constexpr, (part.stride(1), width, alignment))


def _streamed(part: Tensor | None, tile: Tile) -> TensorDescriptor | tuple | None:
    if part is None:
        return None
    if tile.tma and _is_aligned(part) and all(part.stride()):
        return TensorDescriptor(
            part, list(part.shape), list(part.stride()), [1, tile.columns, block_width(part.shape[2])]
        )
    return _pointer(part, part.shape[2])


def _is_aligned(part: Tensor) -> bool:
    size = part.element_size()
    return not (part.data_ptr() % 16 or part.stride(0) * size % 16 or part.stride(1) * size % 16)


def attend(
    q: Heads, k: Heads, v: Heads, out: Tensor, work: Tensor, tile: Tile, *, scale: float, redone: Tensor | None = None
) -> Tensor:
    """Fill `out` for a work list made for `tile.rows`. Heads with padded tails carry, and need a `scale` of 1.

    `redone`, an int32 scalar, counts the tiles that took the online softmax after all.
    """
    _, heads, size = out.shape
    split = Split.of(size)
    carried = q.tail is not None and q.tail.shape[2] > split.tail
    assert scale == 1 or not carried
    padded = split.tail * (1 + carried)  # q's padding is read as zeros, until it takes the reference
    qkv = tuple(
        (_pointer(x.main, split.main), _pointer(x.tail, tail))
        for x, tail in [(q, split.tail), (k, padded), (v, padded)]
    )
    streamed = [_streamed(part, tile) for part in (*k, *v)]
    launch(
        attention_kernel, work.shape[0] // WORK_FIELDS.value * heads, tile, qkv, *streamed, out, work, redone,
        HEADS=heads, SIZE=size, SCALE=scale, CARRIED=carried,
        BM=tile.rows, BN=tile.columns, MAIN=block_width(split.main), TAIL=block_width(split.tail),
    )  # fmt: skip
    return out
