"""What one consumer warpgroup of the Hopper attention does for 64 queries of one head."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from fusedvit.kernels.epilogues import HEADROOM, in_range
from fusedvit.kernels.hopper.primitives import (
    advance,
    await_turn,
    bounded,
    give_turn,
    mma_layout,
    relabel,
    sync_partition,
    tma_store,
)
from fusedvit.kernels.language import Value, reciprocal
from fusedvit.kernels.schedule import work_item

BN = gl.constexpr(64)  # keys in a block. Three consumers of 128 would spill and serialise at head size 72
SCORES = gl.constexpr(mma_layout(BN.value))
OPERAND = gl.constexpr(gl.DotOperandLayout(0, SCORES.value, 2))
NEAR_ZERO = gl.constexpr(40.0)  # in log2: first scores within this need no reference at all

# How the hot loop subtracts the reference. From FMA on, it takes an instruction for each score.
CARRIED = gl.constexpr(0)  # the tensor cores do, from q's padding
NONE = gl.constexpr(1)  # it is zero
FMA = gl.constexpr(2)  # along with the scale
ONLINE = gl.constexpr(3)  # it is the running maximum


@gluon.jit
def _start_scores(q: tl.tuple, k_smem: tl.tuple, stage: tl.tensor, CARRIES: gl.constexpr, P: gl.constexpr) -> Value:
    s = gl.zeros([64, BN], gl.float32, SCORES)
    s = warpgroup_mma(q[0], k_smem[0].index(stage).permute((1, 0)), s, use_acc=False, is_async=True)
    if P.tail or CARRIES:
        s = warpgroup_mma(q[1], k_smem[1].index(stage if P.tail else 0).permute((1, 0)), s, is_async=True)
    return s


@gluon.jit
def _start_values(
    p: tl.tensor, v_smem: tl.tuple, stage: tl.tensor, o: tl.tensor, o_tail: tl.tensor, P: gl.constexpr
) -> tuple:
    """The tail's last column meets ones, so it sums the row."""
    o = warpgroup_mma(p, v_smem[0].index(stage), o, is_async=True)
    v_tail = v_smem[1].index(stage) if P.tail else v_smem[1].index(0).permute((1, 0))
    narrow = relabel(p, gl.DotOperandLayout(0, o_tail.type.layout, 2))
    return o, warpgroup_mma(narrow, v_tail, o_tail, is_async=True)


@gluon.jit
def _by_row(vector: tl.tensor, like: tl.tensor) -> tl.tensor:
    return relabel(vector, gl.SliceLayout(1, like.type.layout))[:, None]


@gluon.jit
def _scaled(s: tl.tensor, P: gl.constexpr) -> tl.tensor:
    return s if P.packed else s * P.scale


@gluon.jit
def _sweep(
    shared: tl.tuple, state: tl.tuple, q: tl.tuple, reference: tl.tensor, ragged: tl.tensor, length: tl.tensor,
    MODE: gl.constexpr, ME: gl.constexpr, P: gl.constexpr, T: gl.constexpr,
) -> tuple:  # fmt: skip
    """The hot loop: each step multiplies by a block's keys and by the values of the block before."""
    p, o, o_tail, stage, phase = state
    k_smem, v_smem, full, free = shared[1][1], shared[1][2], shared[2][2], shared[2][3]
    OVERLAP: gl.constexpr = T.overlap and MODE != ONLINE
    mbarrier.wait(full.index(stage), phase)
    for _row in range(ragged, length, BN):
        await_turn(ME)
        scores = _start_scores(q, k_smem, stage, MODE == CARRIED, P)
        sums, sums_tail = _start_values(p, v_smem, stage, o, o_tail, P)
        give_turn((ME + 1) % T.consumers)
        used = stage
        stage, phase = advance(stage, phase, T.stages)
        if OVERLAP:
            s = warpgroup_mma_wait(2, deps=[scores])
        else:
            s, o, o_tail, p = warpgroup_mma_wait(0, deps=[scores, sums, sums_tail, p])
            mbarrier.arrive(free.index(used))
        if MODE == ONLINE:
            highest = gl.maximum(reference, _scaled(gl.max(s, 1), P))
            shrink, reference = gl.exp2(reference - highest), highest
            o, o_tail = o * _by_row(shrink, o), o_tail * _by_row(shrink, o_tail)
        if MODE >= FMA:
            s = _scaled(s, P) - reference[:, None]
        weights = gl.exp2(s)
        if OVERLAP:
            mbarrier.wait(full.index(stage), phase)  # here, it also stops ptxas lifting the wait below
            o, o_tail, p = warpgroup_mma_wait(0, deps=[sums, sums_tail, p])
            mbarrier.arrive(free.index(used))
            p = relabel(weights.to(gl.bfloat16), OPERAND)
        else:
            p = relabel(weights.to(gl.bfloat16), OPERAND)
            mbarrier.wait(full.index(stage), phase)
    return p, o, o_tail, stage, phase


@gluon.jit
def _store(
    shared: tl.tuple, item: tl.tuple, o: tl.tensor, o_tail: tl.tensor, row_sum: tl.tensor,
    ME: gl.constexpr, P: gl.constexpr,
) -> None:  # fmt: skip
    out_map, staging, out = shared[0][3], shared[1][3].index(ME), shared[3][4]
    head, start, length, off_m = item
    scale = reciprocal(row_sum)
    if P.tail:
        row = gl.arange(0, 64, gl.SliceLayout(1, o_tail.type.layout))[:, None]
        column = gl.arange(0, 16, gl.SliceLayout(0, o_tail.type.layout))[None, :]
        out += ((start + off_m).to(gl.int64) * P.heads + head) * P.head_size + 64
        values = (o_tail * scale[:, None]).to(gl.bfloat16)
        gl.store(out + (row * (P.heads * P.head_size) + column), values, (row < length - off_m) & (column < 8))
    result = (o * _by_row(scale, o)).to(gl.bfloat16)
    tma.store_wait(0)
    sync_partition()
    staging.store(result)
    fence_async_shared()
    sync_partition()
    tma_store(out_map, bounded(start, length, off_m, head * P.head_size), staging)


@gluon.jit
def consume(
    shared: tl.tuple, ring: tl.tuple, index: tl.tensor, keep: Value,
    REDO: gl.constexpr, ME: gl.constexpr, P: gl.constexpr, T: gl.constexpr,
) -> tuple:  # fmt: skip
    """Stores the result if `keep`. Returns the ring's new position, and for each warp whether a row left the range."""
    q_smem, k_smem, v_smem, _staging = shared[1]
    q_full, q_free, full, free, _judged = shared[2]
    stage, phase, q_stage, q_phase = ring
    NARROW: gl.constexpr = 16 if P.tail else 8
    TAIL: gl.constexpr = mma_layout(NARROW)
    NEXT: gl.constexpr = (ME + 1) % T.consumers
    MODE: gl.constexpr = ONLINE if REDO else (CARRIED if P.packed else FMA)
    MAY_SKIP: gl.constexpr = MODE == CARRIED and not P.tail  # without a tail, carrying costs a product of its own
    head, start, length, off_m = work_item(shared[3][0], index, P.heads, 64 * T.consumers)
    off_m += 64 * ME
    ragged = (length - 1) % BN + 1
    mbarrier.wait(q_full.index(q_stage), q_phase)
    q = q_smem[0].index(q_stage * T.consumers + ME).load(OPERAND)
    channel = gl.arange(0, 16, gl.SliceLayout(0, OPERAND))[None, :]
    q_tail = gl.zeros([64, 16], gl.bfloat16, OPERAND)
    if P.tail:
        q_tail = gl.where(channel < 8, q_smem[1].index(q_stage * T.consumers + ME).load(OPERAND), q_tail)

    # The first block sets the reference. It counts only the keys that whole blocks leave over.
    mbarrier.wait(full.index(stage), phase)
    await_turn(ME)
    s = _start_scores((q, q_tail), k_smem, stage, False, P)
    give_turn(NEXT)
    s = _scaled(warpgroup_mma_wait(0, deps=[s]), P)
    mbarrier.arrive(free.index(stage))
    stage, phase = advance(stage, phase, T.stages)
    key = gl.arange(0, BN, gl.SliceLayout(0, SCORES))[None, :]
    reference = gl.max(gl.where(key < length, s, -float("inf")), 1)
    near_zero = False
    if MAY_SKIP:
        near_zero = gl.max(gl.abs(reference), 0) < NEAR_ZERO
    if not REDO:
        reference = gl.where(near_zero, 0.0, reference + HEADROOM)
    if MODE == CARRIED:
        carried = (-reference).to(gl.bfloat16)
        reference = -carried.to(gl.float32)
        q_tail = gl.where(channel == 15, _by_row(carried, q_tail), q_tail)
    p = relabel(gl.where(key < ragged, gl.exp2(s - reference[:, None]), 0.0).to(gl.bfloat16), OPERAND)

    state = p, gl.zeros([64, 64], gl.float32, mma_layout(64)), gl.zeros([64, NARROW], gl.float32, TAIL), stage, phase
    if MAY_SKIP and near_zero:
        state = _sweep(shared, state, (q, q_tail), reference, ragged, length, NONE, ME, P, T)
    else:
        state = _sweep(shared, state, (q, q_tail), reference, ragged, length, MODE, ME, P, T)
    p, o, o_tail, stage, phase = state

    await_turn(ME)
    sums, sums_tail = _start_values(p, v_smem, stage, o, o_tail, P)
    give_turn(NEXT)
    o, o_tail, p = warpgroup_mma_wait(0, deps=[sums, sums_tail, p])
    mbarrier.arrive(free.index(stage))
    mbarrier.arrive(q_free.index(q_stage))
    stage, phase = advance(stage, phase, T.stages)
    q_stage, q_phase = advance(q_stage, q_phase, 2)

    row_sum = gl.sum(gl.where(gl.arange(0, NARROW, gl.SliceLayout(0, TAIL))[None, :] == NARROW - 1, o_tail, 0.0), 1)
    sound = in_range(relabel(gl.sum(gl.abs(o), 1), gl.SliceLayout(1, TAIL)), gl.sum(gl.abs(o_tail), 1), row_sum)
    padding = off_m + gl.arange(0, 64, gl.SliceLayout(1, TAIL)) >= length
    out_of_range = gl.max(gl.reshape(gl.where(sound | padding, 0, 1), [4, 16]), 1)
    if keep:
        _store(shared, (head, start, length, off_m), o, o_tail, row_sum, ME, P)
    return (stage, phase, q_stage, q_phase), out_of_range
