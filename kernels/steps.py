"""A forward pass as the kernels see it: a flat list of steps, one for each launch."""

from typing import NamedTuple

import torch
from torch import Tensor

from fusedvit.kernels.inputs import Activation

EPILOGUES = {
    "embed": "residual",  # + bias + residual; writes the residual
    "qkv": "qkv",  # LayerNorm, bias, rotary and the softmax scale; writes heads
    "proj": "residual",
    "fc1": "norm",  # LayerNorm, bias and the activation
    "fc2": "residual",
    "merger_fc1": "bias",  # bias and the activation
    "merger_fc2": "bias",
}
"""The ops that are GEMMs, `x @ weight.T`. The others are "patchify", "attention", "tap_norm" and "final_norm"."""


class Spec(NamedTuple):
    """What a step's kernel is compiled for. Steps of equal specs differ only in their weights."""

    op: str
    n: int = 0  # output columns
    k: int = 0
    activation: Activation | None = None
    eps: float = 0.0
    window: int = 1  # patches in one row

    @property
    def epilogue(self) -> str:
        return EPILOGUES[self.op]


class Step(NamedTuple):
    """Tensors are contiguous and 16-byte aligned."""

    spec: Spec
    weight: Tensor | None = None
    bias: Tensor | None = None
    gamma: Tensor | None = None
    """Of the LayerNorm that this step applies; or, if it writes the residual, of the next to read it."""
    beta: Tensor | None = None
    folded: Tensor | None = None
    """After a LayerNorm: `W gamma` and `W beta + b`, as fp32 `[2, columns]`."""
    feature: int = 0
    """Of a merger's last layer: which of the concatenated features it writes."""
    tensor_maps: dict[int, list] | None = None
    """Of a GEMM's weight, by the tile's columns. The Hopper launcher fills it, so that no later pass makes them."""


def residual_dtype(dtype: torch.dtype) -> torch.dtype:
    """For 16-bit weights the residual is fp16, in units of `epilogues.RESIDUAL_UNIT`."""
    return torch.float16 if dtype.itemsize == 2 else dtype


def is_dense(x: Tensor) -> bool:
    return x.is_contiguous() and x.data_ptr() % 16 == 0


def dense(x: Tensor) -> Tensor:
    """Contiguous and 16-byte aligned, copied only if it is not. Triton would compile anew for another alignment."""
    return x if is_dense(x) else x.clone(memory_format=torch.contiguous_format)
