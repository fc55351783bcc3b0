"""`W gamma` and `W beta + b` in fp32, for every linear layer that follows a LayerNorm, in one launch."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from fusedvit.kernels import rope
from fusedvit.kernels.inputs import Geometry
from fusedvit.kernels.launch import Launcher, cdiv
from fusedvit.kernels.steps import Step

FIELDS = tl.constexpr(8)  # a layer's addresses of weight, bias, gamma, beta, row order and result; its columns; 0
ROWS, DEPTH = tl.constexpr(16), tl.constexpr(128)


@triton.jit
def _pointer(entry: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(tl.load(entry).to(tl.pointer_type(DTYPE)), 16)


@triton.jit
def fold_kernel(table: tl.tensor, like: tl.tensor, K: tl.constexpr, BLOCKS: tl.constexpr) -> None:
    DTYPE: tl.constexpr = like.dtype.element_ty
    entry = table + tl.program_id(0) // BLOCKS * FIELDS
    first, count = tl.program_id(0) % BLOCKS * ROWS, tl.load(entry + 6).to(tl.int32)
    if first < count:
        weight, gamma, beta = _pointer(entry, DTYPE), _pointer(entry + 2, DTYPE), _pointer(entry + 3, DTYPE)
        index = tl.minimum(first + tl.arange(0, ROWS), count - 1)
        rows = tl.load(_pointer(entry + 4, tl.int32) + index)
        w_gamma, w_beta = tl.zeros((ROWS, DEPTH), tl.float32), tl.zeros((ROWS, DEPTH), tl.float32)
        for k in tl.static_range(0, K, DEPTH):  # unrolled, to have many loads in flight
            columns = tl.broadcast_to(k + tl.arange(0, DEPTH)[None, :], (ROWS, DEPTH))
            w = tl.load(weight + rows[:, None] * K + columns, columns < K, 0.0).to(tl.float32)
            w_gamma += w * tl.load(gamma + columns, columns < K, 0.0).to(tl.float32)
            w_beta += w * tl.load(beta + columns, columns < K, 0.0).to(tl.float32)
        out = _pointer(entry + 5, tl.float32) + index
        tl.store(out, tl.sum(w_gamma, 1))
        tl.store(out + count, tl.sum(w_beta, 1) + tl.load(_pointer(entry + 1, DTYPE) + rows).to(tl.float32))


class Fold:
    """Gives the steps their `folded` vectors. Calling it fills them, from weights that are still where they were.

    Calls on several streams write the same values, so they can share one `Fold`.
    """

    def __init__(self, steps: Sequence[Step], geometry: Geometry, like: torch.Tensor) -> None:
        self.steps: list[Any] = list(steps)
        natural = torch.arange(max(step.spec.n for step in steps), dtype=torch.int32, device=like.device)
        table = []
        for number, step in enumerate(self.steps):
            if step.spec.op in ("qkv", "fc1"):
                order = rope.columns(geometry, like.device).order if step.spec.op == "qkv" else natural[: step.spec.n]
                self.steps[number] = step = step._replace(folded=like.new_empty((2, len(order)), dtype=torch.float32))
                tensors = step.weight, step.bias, step.gamma, step.beta, order, step.folded
                table.append([*(x.data_ptr() for x in tensors), len(order), 0])
        table.reverse()  # the first layers come last, and stay in L2
        blocks = cdiv(max(entry[6] for entry in table), ROWS.value)
        self._natural, self._arguments = natural, (torch.tensor(table, device=like.device), like.new_empty(1))
        hidden = geometry.heads * geometry.head_size
        self._launcher = Launcher("fold", fold_kernel, len(table) * blocks, K=hidden, BLOCKS=blocks, num_warps=8)

    def __call__(self) -> None:
        self._launcher(*self._arguments)
