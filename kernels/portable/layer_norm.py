"""LayerNorm on its own, for the mergers: computed in fp32 from the residual, and rounded once.

A merger cannot use the split of `epilogues.py`: a tapped residual already has a reader, and the final merger's rows are
four patches with a scale each. This pass moves 4.6 kB a patch at the 8B width, beside a GEMM of 10.6 MFLOP a patch.
The final one also turns the residual, in place, into the last hidden state in the weights' dtype.
"""

from collections.abc import Callable

import triton
import triton.language as tl

from fusedvit.kernels.epilogues import row_moments
from fusedvit.kernels.heads import block_width
from fusedvit.kernels.language import Value
from fusedvit.kernels.launch import Launcher, cdiv
from fusedvit.kernels.portable.residual import unit
from fusedvit.kernels.portable.tiles import load_tile, per_column, store_tile, window
from fusedvit.kernels.schedule import NUM_TOKENS
from fusedvit.kernels.steps import Step
from fusedvit.kernels.workspace import Workspace


@triton.jit
def layer_norm_kernel(
    residual: tl.tensor, gamma: tl.tensor, beta: tl.tensor, out: tl.tensor, hidden: Value, header: tl.tensor,
    N: tl.constexpr, WINDOW: tl.constexpr, EPS: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    num_rows = tl.load(header + NUM_TOKENS) // WINDOW
    off_m = tl.program_id(0) * BM
    if off_m < num_rows:
        tile = off_m, 0, num_rows
        x = load_tile(residual, tile, N, BM, BN) * unit(out.dtype.element_ty)
        mean, squares = row_moments(x, tl.arange(0, BN)[None, :] < N, N)
        y = (x - mean[:, None]) * tl.rsqrt(squares / N + EPS)[:, None]
        where = window(tile, N, N, BM, BN)
        store_tile(out, where, y * per_column(gamma, 0, N, BN) + per_column(beta, 0, N, BN))
        if hidden is not None:
            tl.debug_barrier()  # in a narrow tower several threads load each value
            store_tile(hidden, where, x)


def prepare(step: Step, space: Workspace) -> Callable[[Step], None]:
    spec = step.spec
    block = block_width(spec.n, 1)
    rows = max(1, 4096 // block)
    launcher = Launcher(
        spec.op, layer_norm_kernel, cdiv(len(space.hidden) // spec.window, rows),
        N=spec.n, WINDOW=spec.window, EPS=spec.eps, BM=rows, BN=block, num_warps=8,
    )  # fmt: skip
    hidden = space.hidden if spec.op == "final_norm" else None
    return lambda step: launcher(space.residual, step.gamma, step.beta, space.branch, hidden, space.plan.header)
