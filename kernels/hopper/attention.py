"""Block-diagonal attention in bf16 at head sizes 64 and 72: persistent and warp-specialised.

The arithmetic is that of `portable/attention.py`: a fixed reference, the ragged block of keys first, and an exact redo.
One producer warp feeds two or three consumers of 64 queries, which share blocks of 64 keys.

- A stage holds a block's keys and the values of the block before, which is what one batch of products reads.
- Consumers issue their products in turn, so that one's exponentials run under another's products.
- Tensor maps are bounded by the segment, so no load or store reaches a neighbour.
- The redo is a second sweep in the same launch, decided for each 64 rows, so every tile gives the same bits.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from fusedvit.kernels.configs import HopperAttention
from fusedvit.kernels.heads import Heads, softmax_scale
from fusedvit.kernels.hopper import primitives
from fusedvit.kernels.hopper.attention_consumer import BN, consume
from fusedvit.kernels.hopper.primitives import advance, barriers, bounded, bounded_map, buffers, tma_load
from fusedvit.kernels.language import Value
from fusedvit.kernels.launch import Launcher
from fusedvit.kernels.schedule import NUM_ENTRIES, WorkList, work_item


class Problem(NamedTuple):
    heads: int
    head_size: int
    tail: int  # its stored channels: 16 or 0
    packed: bool  # main parts lie head by head, with the scale in q; else they are a caller's [tokens, heads * size]
    scale: float


@gluon.jit
def _flagged(flags: tl.tensor, first: tl.tensor, COUNT: gl.constexpr) -> tl.tensor:
    """Whether any of so many runs of 64 rows is flagged. Every warp reads them all, so none waits for another."""
    EVERY_WARP: gl.constexpr = gl.SliceLayout(0, gl.BlockedLayout([1, 1], [1, 32], [gl.num_warps(), 1], [1, 0]))
    warp = gl.arange(0, 32, EVERY_WARP)
    return gl.max(gl.load(flags + first * 4 + warp, warp < 4 * COUNT, 0, cache_modifier=".cg"), 0) > 0


@gluon.jit
def _any_redo(judged: Value, flags: tl.tensor, T: gl.constexpr) -> tl.tensor:
    """Once every consumer has finished its first sweep: whether this program flagged anything."""
    mbarrier.wait(judged.index(0), 0)
    return _flagged(flags, gl.program_id(0) * T.consumers, T.consumers)


@gluon.jit
def _fetch(
    maps: tl.tuple, into: tl.tuple, slot: tl.tensor, bar: Value, segment: tl.tuple, row: tl.tensor, P: gl.constexpr
) -> None:
    """64 rows of one head of q, k or v."""
    head, start, packed_start, length = segment
    at = bounded(packed_start, length, row, 0)
    tma_load(maps[0], at if P.packed else bounded(start, length, row, head * P.head_size), bar, into[0].index(slot))
    if P.tail:
        tma_load(maps[1], at, bar, into[1].index(slot))


@gluon.jit
def _produce(shared: tl.tuple, ring: tl.tuple, index: tl.tensor, P: gl.constexpr, T: gl.constexpr) -> tuple:
    maps, smem, bars, data = shared
    q_maps, k_maps, v_maps, _out_map = maps
    q_smem, k_smem, v_smem, _staging = smem
    q_full, q_free, full, free, _judged = bars
    work, _items, _flags, head_rows, _out = data
    stage, phase, q_stage, q_phase = ring
    BLOCK_BYTES: gl.constexpr = BN * 2 * (64 + P.tail)
    head, start, length, off_m = work_item(work, index, P.heads, 64 * T.consumers)
    segment = head, start, head * head_rows + start, length
    mbarrier.wait(q_free.index(q_stage), q_phase)
    mbarrier.expect(q_full.index(q_stage), T.consumers * BLOCK_BYTES)
    for c in gl.static_range(gl.constexpr(T.consumers)):
        _fetch(q_maps, q_smem, q_stage * T.consumers + c, q_full.index(q_stage), segment, off_m + 64 * c, P)
    q_stage, q_phase = advance(q_stage, q_phase, 2)

    behind = 0
    mbarrier.wait(free.index(stage), phase)
    mbarrier.expect(full.index(stage), BLOCK_BYTES)
    _fetch(k_maps, k_smem, stage, full.index(stage), segment, behind, P)
    stage, phase = advance(stage, phase, T.stages)
    for row in range((length - 1) % BN + 1, length, BN):
        mbarrier.wait(free.index(stage), phase)
        mbarrier.expect(full.index(stage), 2 * BLOCK_BYTES)
        _fetch(k_maps, k_smem, stage, full.index(stage), segment, row, P)
        _fetch(v_maps, v_smem, stage, full.index(stage), segment, behind, P)
        stage, phase = advance(stage, phase, T.stages)
        behind = row
    mbarrier.wait(free.index(stage), phase)
    mbarrier.expect(full.index(stage), BLOCK_BYTES)
    _fetch(v_maps, v_smem, stage, full.index(stage), segment, behind, P)
    stage, phase = advance(stage, phase, T.stages)
    return stage, phase, q_stage, q_phase


@gluon.jit
def _producer(shared: tl.tuple, P: gl.constexpr, T: gl.constexpr) -> None:
    _work, items, flags, _head_rows, _out = shared[3]
    ring = gl.to_tensor(0), gl.to_tensor(1), gl.to_tensor(0), gl.to_tensor(1)
    for index in range(gl.program_id(0), items, gl.num_programs(0)):
        ring = _produce(shared, ring, index, P, T)
    if _any_redo(shared[2][4], flags, T):
        for index in range(gl.program_id(0), items, gl.num_programs(0)):
            if _flagged(flags, (gl.num_programs(0) + index) * T.consumers, T.consumers):
                ring = _produce(shared, ring, index, P, T)


@gluon.jit
def _consumer(shared: tl.tuple, ME: gl.constexpr, P: gl.constexpr, T: gl.constexpr) -> None:
    """`flags` is `[programs + items, consumers, warps]`: whether anything of a program, or an item, left the range."""
    _work, items, flags, _head_rows, _out = shared[3]
    judged = shared[2][4]
    if T.consumers - 1 == ME:
        primitives.give_turn(0)
    ring = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    WARP: gl.constexpr = gl.SliceLayout(1, gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0]))
    warp = gl.arange(0, 4, WARP)
    ever = 0 * warp
    for index in range(gl.program_id(0), items, gl.num_programs(0)):
        ring, out_of_range = consume(shared, ring, index, True, False, ME, P, T)
        flag = primitives.relabel(out_of_range, WARP)
        gl.store(flags + ((gl.num_programs(0) + index) * T.consumers + ME) * 4 + warp, flag)
        ever |= flag
    gl.store(flags + (gl.program_id(0) * T.consumers + ME) * 4 + warp, ever)
    primitives.sync_partition()
    mbarrier.arrive(judged.index(0))
    if _any_redo(judged, flags, T):
        # `store_wait` says only that shared memory was read. A redo must land after the first result has.
        primitives.ptx("cp.async.bulk.wait_group 0")
        for index in range(gl.program_id(0), items, gl.num_programs(0)):
            first = (gl.num_programs(0) + index) * T.consumers
            if _flagged(flags, first, T.consumers):
                ring, _out_of_range = consume(shared, ring, index, _flagged(flags, first + ME, 1), True, ME, P, T)
    if ME == 0:
        primitives.await_turn(0)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["head_rows"])
def attention_kernel(
    q: Value, q_tail: Value, k: Value, k_tail: Value, v: Value, v_tail: Value, out_map: Value,
    out: tl.tensor, header: tl.tensor, work: tl.tensor, flags: tl.tensor, head_rows: tl.int32,
    P: gl.constexpr, T: gl.constexpr,
) -> None:  # fmt: skip
    if P.tail:
        tails = buffers(2 * T.consumers, 64, 16), buffers(T.stages, BN, 16), buffers(T.stages, BN, 16)
    else:  # tiles of ones stand in for the padding that head size 72 has
        PLAIN: gl.constexpr = gl.BlockedLayout([1, 1], [4, 8], [4, 1], [1, 0])
        k_ones, v_ones = buffers(1, BN, 16), buffers(1, 8, BN)
        k_ones.index(0).store(gl.full([BN, 16], 1.0, gl.bfloat16, PLAIN))
        v_ones.index(0).store(gl.full([8, BN], 1.0, gl.bfloat16, PLAIN))
        tails = k_ones, k_ones, v_ones
    smem = (
        (buffers(2 * T.consumers, 64, 64), tails[0]), (buffers(T.stages, BN, 64), tails[1]),
        (buffers(T.stages, BN, 64), tails[2]), buffers(T.consumers, 64, 64),
    )  # fmt: skip
    bars = (
        barriers(2, 1), barriers(2, T.consumers), barriers(T.stages, 1), barriers(T.stages, T.consumers),
        barriers(1, T.consumers),
    )  # fmt: skip
    maps = (q, q_tail), (k, k_tail), (v, v_tail), out_map
    fence_async_shared()
    items = primitives.read_then_await_previous_kernel(header + NUM_ENTRIES) * P.heads
    shared = maps, smem, bars, (work, items, flags, head_rows, out)
    if T.consumers == 2:
        gl.warp_specialize([
            (_consumer, (shared, 0, P, T)), (_consumer, (shared, 1, P, T)), (_producer, (shared, P, T)),
        ], [4, 1], [232, 40])  # fmt: skip
    else:
        gl.warp_specialize([
            (_consumer, (shared, 0, P, T)), (_consumer, (shared, 1, P, T)), (_consumer, (shared, 2, P, T)),
            (_producer, (shared, P, T)),
        ], [4, 4, 1], [160, 160, 32])  # fmt: skip


def prepare(
    q: Heads, k: Heads, v: Heads, out: Tensor, work: WorkList, tile: HopperAttention, sms: int,
    *, packed: bool, redone: Tensor | None = None,
) -> Callable[[], None]:  # fmt: skip
    """As the portable kernel's. Tails are always packed, and carry. A `packed` launch's work list is an upload."""
    tokens, heads, size = out.shape
    maps: list[Any] = []
    for main, tail in (q, k, v):
        matrix = main.flatten(0, 1) if packed else main.as_strided((tokens, heads * size), (main.stride(1), 1))
        maps += bounded_map(matrix, [64, 64]), 0 if tail is None else bounded_map(tail.flatten(0, 1), [64, 16])
    items = work.capacity * heads
    programs = min(sms, items)
    flags = out.new_empty((programs + items, tile.consumers * 4), dtype=torch.int32)
    head_rows = (q.main if q.tail is None else q.tail).shape[1]
    arguments = *maps, bounded_map(out.flatten(1), [64, 64]), out, *work, flags, head_rows
    problem = Problem(heads, size, 0 if q.tail is None else 16, packed, 1.0 if packed else softmax_scale(size))
    options = primitives.options(tile.consumers, dependent=packed)
    launcher = Launcher("attention", attention_kernel, programs, P=problem, T=tile, **options)

    def launch() -> None:
        if redone is not None:
            flags.zero_()
        launcher(*arguments)
        if redone is not None:
            redone.add_(flags[programs:].any(1).sum())

    return launch
