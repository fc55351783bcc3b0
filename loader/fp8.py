"""FP8 weights with a scale per tensor, per row or per block, back to floating point."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedvit.loader.ledger import FLOATS, Header

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
WEIGHT_SCALES = ("weight_scale", "weight_scale_inv")  # despite its name, the second is also a multiplier
INPUT_SCALE = "input_scale"  # for quantised activations; ours are not


class Scaling(NamedTuple):
    scale: str  # the name of the tensor of multipliers
    block: tuple[int, int]  # the rows and columns that share one

    def dequantize(self, weight: Tensor, scale: Tensor) -> Tensor:
        rows, columns = (torch.arange(size) // step for size, step in zip(weight.shape, self.block, strict=True))
        grid = scale.float().reshape(int(rows[-1]) + 1, -1)
        return weight.float().mul_(grid[:, columns][rows])


def is_scale(name: str) -> bool:
    return name.rpartition(".")[2] in (*WEIGHT_SCALES, INPUT_SCALE)


def find_scaling(
    name: str, weight: Header, headers: Mapping[str, Header | None], config: Mapping[str, Any]
) -> Scaling | None:
    """How to dequantise a tensor. None unless it is an FP8 matrix with one scale whose layout is certain."""
    if weight.dtype not in FP8 or len(weight.shape) != 2 or not name.endswith(".weight"):
        return None
    scales = [other for suffix in WEIGHT_SCALES if (other := name.removesuffix("weight") + suffix) in headers]
    scale = headers[scales[0]] if len(scales) == 1 else None
    if scale is None or scale.dtype not in FLOATS:
        return None
    rows, columns = weight.shape
    whole, row = (rows, columns), (1, columns)
    layouts: dict[tuple[int, ...], tuple[int, int]] = {(): whole, (1,): whole, (rows,): row, (rows, 1): row}
    if block := _block_size(config):
        layouts[-(-rows // block[0]), -(-columns // block[1])] = block
    return Scaling(scales[0], layouts[scale.shape]) if scale.shape in layouts else None


def _block_size(config: Mapping[str, Any]) -> tuple[int, int] | None:
    """The last block of a row may be short, so the shapes alone do not give the size."""
    match config.get("quantization_config"):
        case {"weight_block_size": [int(rows), int(columns)]} | {
            "config_groups": {"group_0": {"weights": {"block_structure": [int(rows), int(columns)]}}}
        } if rows > 0 and columns > 0:
            return rows, columns
    return None
