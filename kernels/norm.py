"""LayerNorm on its own, for the mergers: `[rows, width]` in and out, computed in fp32 and rounded once.

A merger cannot use the handoff of `stream.py`: a tapped stream already has a reader, and the final merger's rows are
four patches with a scale each. This pass moves 4.6 kB a patch at the 8B width, beside a GEMM of 10.6 MFLOP a patch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from fusedvit.kernels.gemm import per_column, store_tile, window
from fusedvit.kernels.heads import block_width
from fusedvit.kernels.launch import cdiv, dense, launch


@triton.jit
def layer_norm_kernel(
    x: tl.tensor, gamma: tl.tensor, beta: tl.tensor, out: tl.tensor, live: tl.tensor,
    N: tl.constexpr, JOINED: tl.constexpr, EPS: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    count = tl.load(live) // JOINED
    top = tl.program_id(0) * BM
    if top < count:
        origin, offsets, mask = window(top, 0, count, N, N, BM, BN)
        y = tl.load(x + origin + offsets, mask, 0.0).to(tl.float32)
        y = tl.where(mask, y - tl.sum(y, 1)[:, None] / N, 0.0)
        y *= tl.rsqrt(tl.sum(y * y, 1) / N + EPS)[:, None]
        store_tile(out, (origin, offsets, mask), y * per_column(gamma, 0, N, BN) + per_column(beta, 0, N, BN))


def layer_norm(x: Tensor, norm: nn.LayerNorm, live: Tensor) -> Tensor:
    """Normalise `[patches, hidden]`, with as many patches joined as the norm is wide."""
    width = norm.weight.shape[0]
    block = block_width(width, 1)
    rows = max(1, 4096 // block)
    out = torch.empty_like(x)
    launch(
        layer_norm_kernel, cdiv(x.numel() // width, rows), None, x, dense(norm.weight), dense(norm.bias), out, live,
        N=width, JOINED=width // x.shape[1], EPS=norm.eps, BM=rows, BN=block, num_warps=8,
    )  # fmt: skip
    return out
