"""The order of the QKV GEMM's columns, and their rotary frequencies.

The columns are every head's main part, then every head's tail, so tiles stay aligned with heads. Within a head of q or
k, rotary partners i and i + size / 2 become neighbours, which one thread holds. That leaves `q . k` unchanged, and
costs no copy: the loads take the weight's rows in that order.
"""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedvit.kernels.configs import COLUMNS
from fusedvit.kernels.heads import Split, block_width
from fusedvit.kernels.inputs import Geometry
from fusedvit.kernels.reference import inv_freq


class Columns(NamedTuple):
    order: Tensor  # [columns] int32: the weight's row behind each
    inv_freq: Tensor  # [2, columns / 2] fp32: each pair's angle for one row of patches, and for one column


@functools.cache
def columns(geometry: Geometry, device: torch.device) -> Columns:
    """These follow from the config alone, and stay in fp32 whatever the module is cast to. v turns by zero."""
    heads, size = geometry.heads, geometry.head_size
    with torch.device("cpu"):
        rows = torch.arange(3 * heads * size).view(3, heads, size)
        rows[:2] = rows[:2].unflatten(2, (2, -1)).transpose(2, 3).flatten(2).clone()
        angles = torch.zeros(2, 3, heads, size, dtype=torch.float32)
        frequencies = inv_freq(size, geometry.rope_theta).repeat_interleave(2)
        angles[0, :2, :, : size // 2] = angles[1, :2, :, size // 2 :] = frequencies

    def arrange(values: Tensor) -> Tensor:
        parts = []
        for part in values.split_with_sizes(Split.of(size), dim=-1):
            part = F.pad(part, (0, block_width(part.shape[-1], 2) - part.shape[-1])).flatten(-3)
            parts.append(F.pad(part, (0, -part.shape[-1] % COLUMNS)))  # to whole tiles
        return torch.cat(parts, dim=-1)

    return Columns(arrange(rows).to(device, torch.int32), arrange(angles)[:, ::2].contiguous().to(device))
