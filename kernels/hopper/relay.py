"""Which tiles, and which steps of K, each persistent program of the GEMM takes.

Tiles are dealt in rounds. When the last round would leave many SMs idle, a relay spreads the last two evenly: a program
sums a tile's first steps and hands the fp32 sums to the next program, which goes on from them. Each row is then still
summed in the order of K, and has the same bits in any batch.

A program hands on before it takes over, and takes over only from the one before it, which the GPU started no later. So
a relay cannot deadlock, even when other streams hold some SMs.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fusedvit.kernels.hopper.primitives import sync_partition


@gluon.jit
def share(num_rows: tl.tensor, P: gl.constexpr, T: gl.constexpr) -> tuple:
    """This program's jobs: how many; and how many come in whole rounds, and its steps of the tiles after those."""
    me, programs = gl.program_id(0), gl.num_programs(0)
    tiles = gl.cdiv(num_rows, T.consumers * T.consumer_rows) * ((P.n + T.columns - 1) // T.columns)
    jobs = gl.cdiv(tiles - me, programs)
    rounds, first, last = jobs + 0, 0, 0
    if T.relay > 0:
        extra = tiles % programs
        if (tiles > programs) & (extra > 0) & ((programs - extra) * P.steps > programs * T.relay):
            rounds, steps = tiles // programs - 1, (programs + extra) * P.steps
            first, last = me * steps // programs, (me + 1) * steps // programs
            jobs = rounds + (last - 1) // P.steps - first // P.steps + 1
    return jobs, (rounds, first, last)


@gluon.jit
def job(number: tl.tensor, plan: tl.tuple, P: gl.constexpr, T: gl.constexpr) -> tuple:
    """The tile's first row and column, and the steps to take."""
    rounds, first, last = plan
    ACROSS: gl.constexpr = (P.n + T.columns - 1) // T.columns
    tile, begin, end = number * gl.num_programs(0) + gl.program_id(0), 0, P.steps
    if T.relay > 0:  # noqa: SIM102 (the first test is the compiler's, the second the kernel's)
        if number >= rounds:
            late = (last - 1) // P.steps - (number - rounds)
            tile = rounds * gl.num_programs(0) + late
            begin, end = gl.maximum(first - late * P.steps, 0), gl.minimum(last - late * P.steps, P.steps)
    return tile // ACROSS * (T.consumers * T.consumer_rows), tile % ACROSS * T.columns, begin, end


@gluon.jit
def _slot(relay: tl.tuple, slot: tl.tensor, like: tl.tensor) -> tuple:
    """Where a consumer's sums wait, in the order of its registers, and the flag that says they are there."""
    sums, flags = relay
    rows = gl.arange(0, like.shape[0], gl.SliceLayout(1, like.type.layout))[:, None]
    columns = gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))
    offsets = (columns // 8 * (like.shape[0] * 8) + columns % 8)[None, :] + rows * 8
    return sums + slot * (like.shape[0] * like.shape[1]) + offsets, flags + slot


@gluon.jit
def hand_on(relay: tl.tuple, acc: tl.tensor, ME: gl.constexpr, T: gl.constexpr) -> None:
    sums, flag = _slot(relay, gl.program_id(0) * T.consumers + ME, acc)
    gl.store(sums, acc)
    sync_partition()
    gl.atomic_xchg(flag, 1, sem="release", scope="gpu")


@gluon.jit
def take_over(relay: tl.tuple, like: tl.tensor, ME: gl.constexpr, T: gl.constexpr) -> tl.tensor:
    """Leaves the flag at zero, as the next launch needs it."""
    sums, flag = _slot(relay, (gl.program_id(0) - 1) * T.consumers + ME, like)
    while gl.atomic_xchg(flag, 0, sem="acquire", scope="gpu") == 0:
        pass
    return gl.load(sums, cache_modifier=".cg")
