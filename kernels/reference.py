"""Each op in PyTorch: the CPU path, the differentiable path and the tests' reference.

These call the layers that they are given, so adapters and hooks work here.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from einops import repeat
from torch import Tensor, nn

from fusedvit.kernels.inputs import Activation, Geometry, Pixels, Segments
from fusedvit.kernels.libraries import Attend, SeqLens

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "gelu": F.gelu,
    "silu": F.silu,
}


def locate(segments: Segments, merge: int) -> Tensor:
    """`[patches, 2, 2]`: each patch's (row, column), then its segment's (height, width)."""
    start, height, width = np.repeat(
        [segments.cu_seqlens[:-1], segments.height, segments.width], segments.lengths, axis=1
    )
    window, inside = np.divmod(np.arange(len(start)) - start, merge * merge)
    row = window // (width // merge) * merge + inside // merge
    column = window % (width // merge) * merge + inside % merge
    return torch.from_numpy(np.stack([row, column, height, width], axis=1)).view(-1, 2, 2)


def inv_freq(head_size: int, theta: float) -> Tensor:
    """The `head_size / 4` rotary frequencies of one axis, in fp32 on the CPU."""
    half = head_size // 2
    return 1.0 / theta ** (torch.arange(0, half, 2, dtype=torch.float32, device="cpu") / half)


def patches(pixels: Pixels, segments: Segments, geometry: Geometry) -> Tensor:
    """Pixels in any form as normalised patch rows, as the Hugging Face processor makes them."""
    data, size, merge = pixels.data, geometry.patch_size, geometry.merge
    if pixels.are_frames:
        pieces = data.split(list(segments.stored(size * size * geometry.channels)))
        pattern = "(t h hm y w wm x c) -> (h w hm wm) (c t copies y x)"
        sizes = {"hm": merge, "wm": merge, "y": size, "x": size, "c": geometry.channels}
        shapes = zip(pieces, segments.frames, [width // merge for width in segments.width], strict=True)
        data = torch.cat(
            [repeat(p, pattern, t=t, w=w, copies=geometry.patch_frames // t, **sizes) for p, t, w in shapes]
        )
    if pixels.normalization is None:
        return data
    mean, std = torch.tensor(pixels.normalization, dtype=torch.float32, device=data.device)[..., None]
    return data.unflatten(1, (geometry.channels, -1)).float().sub_(mean).div_(std).flatten(1)


def resample(table: nn.Embedding, positions: Tensor) -> Tensor:
    """The square position table at each position: bilinear, corners aligned, in fp32."""
    side = round(table.weight.shape[0] ** 0.5)
    source = positions[:, 0].float() * (side - 1) / (positions[:, 1] - 1).clamp(min=1)
    low = source.floor()
    (top, left), (bottom, right) = low.long().T, (low.long() + 1).clamp(max=side - 1).T
    down, across = (source - low).T[..., None]
    total = table(top * side + left) * ((1 - down) * (1 - across))
    total.addcmul_(table(top * side + right), (1 - down) * across)
    total.addcmul_(table(bottom * side + left), down * (1 - across))
    return total.addcmul_(table(bottom * side + right), down * across)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate-half rotary, in the angles' precision."""
    first, second = x.chunk(2, dim=-1)
    halves = (first * cos).addcmul_(second, -sin), (second * cos).addcmul_(first, sin)
    return torch.cat(halves, dim=-1).to(x.dtype)


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether calling the module does exactly what `kind` does with its weight and bias."""
    return type(module) is kind and not is_intercepted(module)


def is_intercepted(module: nn.Module) -> bool:
    """Whether a hook or a per-instance `forward` stands between a call and the module's own code."""
    state = module.__dict__
    return bool(state["_forward_hooks"] or state["_forward_pre_hooks"] or "forward" in state)


class ReferenceOps:
    """The ops of one pass over some segments. The residual is a plain `[patches, hidden]` tensor."""

    def __init__(self, pixels: Pixels, segments: Segments, geometry: Geometry, attend: Attend) -> None:
        device = pixels.data.device
        self._pixels, self._segments, self._geometry, self._attend = pixels, segments, geometry, attend
        self._seqlens = SeqLens.of(segments.cu_seqlens, device)
        self._positions = locate(segments, geometry.merge).to(device, non_blocking=True)
        frequencies = inv_freq(geometry.head_size, geometry.rope_theta).to(device, non_blocking=True)
        angles = (self._positions[:, 0, :, None] * frequencies).flatten(1)[:, None, None]
        self._cos, self._sin = angles.cos(), angles.sin()

    def apply(self, layer: nn.Module, x: Tensor) -> Tensor:
        return layer(x)

    def embed(self, projection: nn.Conv3d, table: nn.Embedding) -> Tensor:
        x = self._project(projection, patches(self._pixels, self._segments, self._geometry).to(projection.weight.dtype))
        return x + resample(table, self._positions).to(x.dtype)

    def _project(self, projection: nn.Conv3d, x: Tensor) -> Tensor:
        if is_plain(projection, nn.Conv3d):
            return F.linear(x, projection.weight.flatten(1), projection.bias)
        return projection(x.unflatten(1, projection.weight.shape[1:])).flatten(1)

    def norm_qkv_rope(self, x: Tensor, norm: nn.LayerNorm, linear: nn.Linear) -> tuple[Tensor, ...]:
        qkv = self.apply(linear, self.apply(norm, x)).unflatten(1, (3, self._geometry.heads, -1))
        return *rotate(qkv[:, :2], self._cos, self._sin).unbind(1), qkv[:, 2]

    def attention(self, qkv: tuple[Tensor, ...]) -> Tensor:
        q, k, v = qkv
        return self._attend(q, k, v, self._seqlens).flatten(1)

    def norm_fc1(self, x: Tensor, norm: nn.LayerNorm, linear: nn.Linear, activation: Activation) -> Tensor:
        return ACTIVATIONS[activation](self.apply(linear, self.apply(norm, x)))

    def linear_residual(self, branch: Tensor, linear: nn.Linear, x: Tensor) -> Tensor:
        return x + self.apply(linear, branch)

    def merge(self, x: Tensor, norm: nn.LayerNorm, fc1: nn.Linear, fc2: nn.Linear) -> Tensor:
        normed = self.apply(norm, x.reshape(-1, norm.weight.shape[0]))
        return self.apply(fc2, F.gelu(self.apply(fc1, normed.reshape(-1, fc1.in_features))))


class Float32Ops(ReferenceOps):
    """The same in fp32 on plain layers of any dtype, widening one weight at a time."""

    def apply(self, layer: Any, x: Tensor) -> Tensor:
        weight, bias = layer.weight.float(), layer.bias.float()
        if isinstance(layer, nn.LayerNorm):
            return F.layer_norm(x, weight.shape, weight, bias, layer.eps)
        return F.linear(x, weight.flatten(1), bias)

    def _project(self, projection: nn.Conv3d, x: Tensor) -> Tensor:
        return self.apply(projection, x.float())
