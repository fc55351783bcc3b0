"""The memory of one pass. Every block reads and writes the same buffers, so their tensor maps are made once."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from fusedvit.kernels import schedule
from fusedvit.kernels.epilogues import MOMENT_COLUMNS
from fusedvit.kernels.heads import Heads, packed_size
from fusedvit.kernels.inputs import Geometry, Pixels
from fusedvit.kernels.launch import cdiv
from fusedvit.kernels.steps import Step, residual_dtype

ROW_ALIGNMENT = 64  # elements: the MLP's rows start on 128 bytes, so a tile's line never straddles two of L2's


class Buffers(NamedTuple):
    """What a pass takes and gives. Each has room for `capacity`; rows past the batch may be written with garbage."""

    capacity: schedule.Capacity
    plan: Tensor  # from `schedule.pack`
    pixels: Pixels
    hidden: Tensor  # holds the residual, and ends as the last hidden state
    embeds: Tensor


class Workspace:
    """Without `packed`, q, k and v are `[tokens, 3 * heads, head size]` and unscaled, as libraries take them."""

    def __init__(self, buffers: Buffers, geometry: Geometry, mlp_width: int, *, packed: bool) -> None:
        self.pixels, self.hidden, self._embeds = buffers.pixels, buffers.hidden, buffers.embeds
        self.geometry, self.packed = geometry, packed
        self.plan = schedule.Plan.of(buffers.plan, buffers.capacity)
        rows, width = self.hidden.shape
        self.residual = self.hidden.view(residual_dtype(self.hidden.dtype))
        self.scaled = torch.empty_like(self.hidden)  # residual * gamma
        self.moments = self.hidden.new_empty((rows, cdiv(width, MOMENT_COLUMNS.value), 2), dtype=torch.float32)
        self.position_ids = buffers.plan.new_empty((rows, 2))
        self._relay_sums = self.moments.new_empty(4)

        # The patches, attention, the MLP and the mergers take turns in the same scratch memory.
        self._second = _padded(rows * width)
        heads = packed_size(3 * geometry.heads, rows, geometry.head_size)
        patch_width = geometry.channels * geometry.patch_frames * geometry.patch_size**2
        self._scratch = self.hidden.new_empty(max(self._second + heads, rows * _padded(max(mlp_width, patch_width))))
        self.patches = self._matrix(0, rows, patch_width) if self.pixels.normalization else self.pixels.data
        self.branch = self._matrix(0, rows, width)  # attention's output, or a merger's LayerNorm's

    @cached_property
    def qkv(self) -> Tensor:
        rows, width = self.hidden.shape
        return self._matrix(self._second, rows, 3 * width).view(rows, -1, self.geometry.head_size)

    @cached_property
    def heads(self) -> Heads:
        if not self.packed:
            return Heads.of(self.qkv)
        heads, size = 3 * self.geometry.heads, self.geometry.head_size
        return Heads.packed(self._scratch[self._second :], heads, len(self.hidden), size)

    def relay_sums(self, size: int) -> Tensor:
        """At least so many fp32 values, for one launch at a time."""
        if size > self._relay_sums.numel():
            self._relay_sums = self.moments.new_empty(size)
        return self._relay_sums

    def operands(self, step: Step) -> tuple[Tensor, Tensor]:
        """The matrix that a GEMM reads, and the one that it writes. QKV writes `heads` instead."""
        op, n, k = step.spec[:3]
        rows = len(self.hidden) // step.spec.window
        match op:
            case "embed":
                return self.patches, self.residual
            case "qkv":
                return self.scaled, self.heads.main
            case "proj":
                return self.branch, self.residual
            case "fc1":
                return self.scaled, self._matrix(0, rows, n, _padded(n))
            case "fc2":
                return self._matrix(0, rows, k, _padded(k)), self.residual
            case "merger_fc1":
                return self._matrix(0, rows, k), self._matrix(self._second, rows, n)
            case _:
                return self._matrix(self._second, rows, k), self._embeds.narrow(1, step.feature * n, n)

    def _matrix(self, offset: int, rows: int, columns: int, stride: int | None = None) -> Tensor:
        return self._scratch.as_strided((rows, columns), (stride or columns, 1), offset)


def _padded(width: int) -> int:
    return cdiv(width, ROW_ALIGNMENT) * ROW_ALIGNMENT
