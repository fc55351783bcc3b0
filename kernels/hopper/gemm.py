"""The one GEMM: `x @ weight.T` in bf16, persistent and warp-specialised, with the epilogues of `steps.py`.

One producer warp fills a ring of stages by TMA, 64 of K in each. One to three consumer warpgroups share a tile, and so
its weight. Sums are fp32 and in order of K with every tile, and each output is rounded once. The number of rows is read
from the device; rows between it and the buffers' capacity are written with garbage.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from fusedvit.kernels import rope
from fusedvit.kernels.configs import HopperGemm
from fusedvit.kernels.epilogues import MOMENT_COLUMNS, RESIDUAL_UNIT, norm_terms
from fusedvit.kernels.heads import softmax_scale
from fusedvit.kernels.hopper import gemm_epilogues, primitives, relay
from fusedvit.kernels.hopper.gemm_epilogues import PAIRS, ROWS, first_head
from fusedvit.kernels.hopper.primitives import advance, as_box, barriers, buffers, mma_layout, tensor_map, tma_load
from fusedvit.kernels.language import Value
from fusedvit.kernels.launch import Launcher, cdiv
from fusedvit.kernels.schedule import NUM_TOKENS
from fusedvit.kernels.steps import Step
from fusedvit.kernels.workspace import Workspace

BK = gl.constexpr(64)
FLAT = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Problem(NamedTuple):
    epilogue: str
    n: int
    k: int
    steps: int  # of BK
    activation: str
    eps: float
    window: int
    heads: int
    head_size: int
    q_scale: float


@gluon.jit
def _load_weight(w_maps: tl.tuple, off_n: tl.tensor, k: tl.tensor, bar: Value, into: Value, P: gl.constexpr) -> None:
    if P.epilogue != "qkv":
        tma_load(w_maps[0], [off_n, k], bar, into)
    else:  # four-dimensional maps take the rows in the order of `rope.py`, with no gather
        is_main, head = first_head(off_n, P)
        if off_n < 2 * P.heads * 64:
            tma_load(w_maps[0], [head, 0, 0, k], bar, as_box(into, w_maps[0]))
        elif is_main:
            tma_load(w_maps[1], [head, 0, 0, k], bar, as_box(into, w_maps[1]))
        elif P.head_size > 64:
            if head < 2 * P.heads:
                tma_load(w_maps[2], [head, 32, 0, k], bar, as_box(into, w_maps[2]))
            else:
                tma_load(w_maps[3], [head, 32, 0, k], bar, as_box(into, w_maps[3]))


@gluon.jit
def _producer(shared: tl.tuple, P: gl.constexpr, T: gl.constexpr) -> None:
    maps, smem, bars, num_rows, _data = shared
    x_map, w_maps, out_maps = maps
    x_smem, w_smem, _staging, _vectors = smem
    full, free = bars
    BM: gl.constexpr = T.consumer_rows
    stage, phase = 0, 1
    jobs, plan = relay.share(num_rows, P, T)
    for number in range(jobs):
        off_m, off_n, begin, end = relay.job(number, plan, P, T)
        for step in range(begin, end):
            mbarrier.wait(free.index(stage), phase)
            mbarrier.expect(full.index(stage), (T.consumers * BM + T.columns) * BK * 2)
            for c in gl.static_range(gl.constexpr(T.consumers)):
                tma_load(x_map, [off_m + c * BM, step * BK], full.index(stage), x_smem.index(stage * T.consumers + c))
            _load_weight(w_maps, off_n, step * BK, full.index(stage), w_smem.index(stage), P)
            stage, phase = advance(stage, phase, T.stages)
        if P.epilogue == "residual":  # the residual follows through the same ring, 64 columns a stage
            for column in range(off_n, gl.where(end == P.steps, off_n + T.columns, off_n), 64):
                mbarrier.wait(free.index(stage), phase)
                mbarrier.expect(full.index(stage), T.consumers * BM * 64 * 2)
                for c in gl.static_range(gl.constexpr(T.consumers)):
                    into = as_box(x_smem.index(stage * T.consumers + c), out_maps[2])
                    tma_load(out_maps[2], [off_m + c * BM, column], full.index(stage), into)
                stage, phase = advance(stage, phase, T.stages)


@gluon.jit
def _consumer(shared: tl.tuple, ME: gl.constexpr, P: gl.constexpr, T: gl.constexpr) -> None:
    maps, smem, bars, num_rows, data = shared
    out_maps = maps[2]
    x_smem, w_smem, all_staging, all_vectors = smem
    full, free = bars
    by_column, moments, position_ids, frequencies, tails, baton = data
    BM: gl.constexpr = T.consumer_rows
    BN: gl.constexpr = T.columns
    RESIDUAL_STAGES: gl.constexpr = BN // 64 if P.epilogue == "residual" else 0
    NORMED: gl.constexpr = P.epilogue == "norm" or P.epilogue == "qkv"
    staging = all_staging.index(2 * ME), all_staging.index(2 * ME + 1)
    # On whole tiles all consumers write the same values. K outlasts the ring, so none gets a tile ahead.
    vectors = all_vectors[ME if T.relay > 0 else 0]
    stages_used = 0
    jobs, plan = relay.share(num_rows, P, T)
    for number in range(jobs):
        off_m, off_n, begin, end = relay.job(number, plan, P, T)
        off_m += ME * BM
        stage, phase = stages_used % T.stages, stages_used // T.stages & 1
        stages_used += end - begin + gl.where(end == P.steps, RESIDUAL_STAGES, 0)

        # What the epilogue reads is fetched now, and first used after the products.
        rows = gl.minimum(off_m + gl.arange(0, BM, ROWS), num_rows - 1)
        columns = gl.minimum(off_n + gl.arange(0, BN, FLAT), P.n - 1)
        first, second = gl.load(by_column[0] + columns), gl.load(by_column[1] + (P.n if NORMED else 0) + columns)
        if NORMED:
            means, squares = gemm_epilogues.load_moments(moments, rows, P.k // MOMENT_COLUMNS)
        if P.epilogue == "qkv":
            position = position_ids + 2 * rows
            pairs = frequencies + off_n // 2 + gl.arange(0, 32, gl.SliceLayout(0, PAIRS))
            rotary = (gl.load(position), gl.load(position + 1)), (gl.load(pairs), gl.load(pairs + P.n // 2))

        acc = gl.zeros([BM, BN], gl.float32, mma_layout(BN))
        if T.relay > 0:  # noqa: SIM102 (the first test is the compiler's, the second the kernel's)
            if begin > 0:
                acc = relay.take_over(baton, acc, ME, T)
        used = 0  # not `stage`: Triton would then see no change in the loop, and not carry it
        gl.assume(begin < end)  # a path around the loop makes ptxas serialise the products
        for step in range(begin, end):
            mbarrier.wait(full.index(stage), phase)
            x, w = x_smem.index(stage * T.consumers + ME), w_smem.index(stage).permute((1, 0))
            acc = warpgroup_mma_wait(1, deps=[warpgroup_mma(x, w, acc, use_acc=step > 0, is_async=True)])
            mbarrier.arrive(free.index(used), pred=step > begin)
            used = stage
            stage, phase = advance(stage, phase, T.stages)

        first, second = first.to(gl.float32), second.to(gl.float32)
        if NORMED:
            rstd, shift = norm_terms(means, squares, gl.arange(0, 16, gl.SliceLayout(0, means.type.layout)), P.k, P.eps)
        if P.epilogue == "qkv":  # the softmax scale goes into q's LayerNorm terms
            scale = gl.where(first_head(off_n, P)[1] < P.heads, P.q_scale, 1.0)
            rstd, shift, second = rstd * scale, shift * scale, second * scale
        if P.epilogue == "residual":
            first, second = first * (1 / RESIDUAL_UNIT), second * RESIDUAL_UNIT
        vectors.index(0).store(first)
        vectors.index(1).store(second)
        acc = warpgroup_mma_wait(0, deps=[acc])
        mbarrier.arrive(free.index(used))

        tile = off_m, off_n, num_rows
        if T.relay > 0 and end < P.steps:
            relay.hand_on(baton, acc, ME, T)
        elif P.epilogue == "residual":
            ring = x_smem, full, free, stage, phase
            gemm_epilogues.finish_residual(acc, tile, vectors, moments, out_maps, staging, ring, ME, P, T)
        elif P.epilogue == "qkv":
            gemm_epilogues.finish_qkv(acc, tile, (rstd, shift), vectors, rotary, out_maps[0], tails, staging, P)
        else:
            gemm_epilogues.finish_plain(acc, tile, (rstd, shift) if NORMED else None, vectors, out_maps[0], staging, P)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["head_rows"])
def gemm_kernel(
    w0: Value, w1: Value, w2: Value, w3: Value, first: tl.tensor, second: tl.tensor,
    x_map: Value, out0: Value, out1: Value, out2: Value, header: tl.tensor, moments: tl.tensor,
    position_ids: tl.tensor, frequencies: tl.tensor, tail: tl.tensor, head_rows: tl.int32,
    relay_sums: tl.tensor, relay_flags: tl.tensor, P: gl.constexpr, T: gl.constexpr,
) -> None:  # fmt: skip
    """`first` and `second` are the bias and the next gamma; after a LayerNorm both are the folded vectors."""
    vectors: tl.tuple = ()
    for _ in gl.static_range(gl.constexpr(T.consumers if T.relay > 0 else 1)):
        vectors += (gl.allocate_shared_memory(gl.float32, [2, T.columns], UNSWIZZLED),)
    x_smem, w_smem = buffers(T.stages * T.consumers, T.consumer_rows, BK), buffers(T.stages, T.columns, BK)
    smem = x_smem, w_smem, buffers(2 * T.consumers, 64, 64), vectors
    bars = barriers(T.stages, 1), barriers(T.stages, T.consumers)
    maps = x_map, (w0, w1, w2, w3), (out0, out1, out2)
    data = (first, second), moments, position_ids, frequencies, (tail, head_rows), (relay_sums, relay_flags)
    fence_async_shared()
    num_rows = primitives.read_then_await_previous_kernel(header + NUM_TOKENS) // P.window
    shared = maps, smem, bars, num_rows, data
    if T.consumers == 1:
        gl.warp_specialize([(_consumer, (shared, 0, P, T)), (_producer, (shared, P, T))], [1], [40])
    elif T.consumers == 2:
        gl.warp_specialize([
            (_consumer, (shared, 0, P, T)), (_consumer, (shared, 1, P, T)), (_producer, (shared, P, T)),
        ], [4, 1], [232, 40])  # fmt: skip
    else:
        gl.warp_specialize([
            (_consumer, (shared, 0, P, T)), (_consumer, (shared, 1, P, T)), (_consumer, (shared, 2, P, T)),
            (_producer, (shared, P, T)),
        ], [4, 4, 1], [160, 160, 32])  # fmt: skip


def _weight_maps(weight: Tensor, problem: Problem, columns: int) -> list:
    """Four, of which 0 stands for one that is not used."""
    n, k, size = problem.n, problem.k, problem.head_size
    if problem.epilogue != "qkv":
        return [tensor_map(weight, [columns, BK.value], [n, k], [k, 1]), 0, 0, 0]
    shape = [3 * problem.heads, size // 2, 2, k]
    paired, natural = [size * k, k, size // 2 * k, 1], [size * k, 2 * k, k, 1]  # q and k; v
    boxes = [[columns // 64, 32, 2, BK.value], [columns // 8, 4, 2, BK.value]][: 1 + (size > 64)]
    return [*(tensor_map(weight, box, shape, strides) for box in boxes for strides in (paired, natural)), 0, 0][:4]


def prepare(step: Step, space: Workspace, tile: HopperGemm, sms: int) -> Callable[[Step], None]:
    """The launcher for every step of this one's spec, which `configs.hopper_serves`."""
    spec, geometry, plan, (x, out) = step.spec, space.geometry, space.plan, space.operands(step)
    problem = Problem(
        spec.epilogue, spec.n, spec.k, cdiv(spec.k, BK.value), spec.activation or "", spec.eps, spec.window,
        geometry.heads, geometry.head_size, softmax_scale(geometry.head_size),
    )  # fmt: skip
    tiles = cdiv(len(x), tile.rows) * cdiv(spec.n, tile.columns)
    out_maps: list = [tensor_map(out, [1, 64, 64][-out.dim() :]), 0, 0]
    if spec.epilogue == "residual":
        out_maps[1:] = tensor_map(space.scaled, [64, 64]), tensor_map(out, [tile.consumer_rows, 64])
    tail = space.scaled if spec.epilogue != "qkv" or space.heads.tail is None else space.heads.tail
    # The sums and flags belong to this pass, so passes on other streams cannot meet them.
    relay_size = sms * tile.rows * tile.columns if tile.relay and tiles > sms else 0
    shared = (
        tensor_map(x, [tile.consumer_rows, BK.value]), *out_maps, plan.header, space.moments,
        space.position_ids, rope.columns(geometry, x.device).inv_freq, tail, out.shape[1],
        space.relay_sums(relay_size), plan.relay_flags,
    )  # fmt: skip
    options = primitives.options(tile.consumers, dependent=True)
    launcher = Launcher(spec.op, gemm_kernel, min(sms, tiles), P=problem, T=tile, **options)

    def launch(step: Any) -> None:
        if step.folded is not None:
            vectors = step.folded, step.folded
        else:
            vectors = step.bias, step.bias if step.gamma is None else step.gamma
        if tile.columns not in step.tensor_maps:
            step.tensor_maps[tile.columns] = _weight_maps(step.weight, problem, tile.columns)
        launcher(*step.tensor_maps[tile.columns], *vectors, *shared)

    return launch
