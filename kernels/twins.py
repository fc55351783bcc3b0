"""The PyTorch twin of every fused op: the CPU path, the differentiable path and the tests' reference.

Twins call the layers that they are given, so adapters and hooks work here.
"""

import functools
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from einops import repeat
from torch import Tensor, nn

from fusedvit.kernels.inputs import Activation, Geometry, NormLinear, Pixels, Segments
from fusedvit.kernels.libraries import Attend, Bounds

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "gelu": F.gelu,
    "silu": F.silu,
}


def locate(segments: Segments, merge: int) -> Tensor:
    """`[patches, 2, 2]`: each patch's (row, column), then its segment's (height, width)."""
    start, height, width = np.repeat([segments.bounds[:-1], segments.height, segments.width], segments.lengths, axis=1)
    window, inside = np.divmod(np.arange(len(start)) - start, merge * merge)
    row = window // (width // merge) * merge + inside // merge
    column = window % (width // merge) * merge + inside % merge
    return torch.from_numpy(np.stack([row, column, height, width], axis=1)).view(-1, 2, 2)


def frequencies(head_size: int, theta: float) -> Tensor:
    """The `head_size / 4` rotary frequencies of one axis, in fp32 on the CPU."""
    half = head_size // 2
    return 1.0 / theta ** (torch.arange(0, half, 2, dtype=torch.float32, device="cpu") / half)


def patches(pixels: Pixels, segments: Segments, geometry: Geometry) -> Tensor:
    """Pixels in any form as normalised patch rows, as the Hugging Face processor makes them."""
    data, size, merge = pixels.data, geometry.patch_size, geometry.merge
    if pixels.are_frames:
        pieces = data.split((segments.frames * segments.lengths * size * size * geometry.channels).tolist())
        pattern = "(t h hm y w wm x c) -> (h w hm wm) (c t copies y x)"
        sizes = {"hm": merge, "wm": merge, "y": size, "x": size, "c": geometry.channels}
        shapes = zip(pieces, segments.frames.tolist(), (segments.width // merge).tolist(), strict=True)
        data = torch.cat(
            [repeat(p, pattern, t=t, w=w, copies=geometry.patch_frames // t, **sizes) for p, t, w in shapes]
        )
    if pixels.normalization is None:
        return data
    mean, std = torch.tensor(pixels.normalization, dtype=torch.float32, device=data.device)[..., None]
    return data.unflatten(1, (geometry.channels, -1)).float().sub_(mean).div_(std).flatten(1)


def resample(table: nn.Embedding, places: Tensor) -> Tensor:
    """The square position table at each place: bilinear, corners aligned, in fp32."""
    side = round(table.weight.shape[0] ** 0.5)
    source = places[:, 0].float() * (side - 1) / (places[:, 1] - 1).clamp(min=1)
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


class TorchOps:
    """The ops of one pass over some segments. The residual stream is a plain `[patches, hidden]` tensor."""

    def __init__(self, pixels: Pixels, segments: Segments, geometry: Geometry, attend: Attend) -> None:
        device = pixels.data.device
        self._pixels, self._segments, self._geometry, self._attend = pixels, segments, geometry, attend
        self._bounds = Bounds.of(segments.bounds, device)
        self._places = locate(segments, geometry.merge).to(device, non_blocking=True)
        speeds = frequencies(geometry.head_size, geometry.rope_theta).to(device, non_blocking=True)
        angles = (self._places[:, 0, :, None] * speeds).flatten(1)[:, None, None]
        self._cos, self._sin = angles.cos(), angles.sin()

    def embed(self, projection: nn.Conv3d, table: nn.Embedding, reader: NormLinear) -> Tensor:
        weight = projection.weight
        x = patches(self._pixels, self._segments, self._geometry).to(weight.dtype)
        if is_plain(projection, nn.Conv3d):
            x = F.linear(x, weight.flatten(1), projection.bias)
        else:
            x = projection(x.unflatten(1, weight.shape[1:])).flatten(1)
        return x + resample(table, self._places).to(x.dtype)

    def project(self, x: Tensor, layers: NormLinear) -> tuple[Tensor, ...]:
        qkv = layers.linear(layers.norm(x)).unflatten(1, (3, self._geometry.heads, -1))
        return *rotate(qkv[:, :2], self._cos, self._sin).unbind(1), qkv[:, 2]

    def attend(self, qkv: tuple[Tensor, ...]) -> Tensor:
        q, k, v = qkv
        return self._attend(q, k, v, self._bounds).flatten(1)

    def expand(self, x: Tensor, layers: NormLinear, activation: Activation) -> Tensor:
        return ACTIVATIONS[activation](layers.linear(layers.norm(x)))

    def add(self, x: Tensor, branch: Tensor, linear: nn.Linear, reader: NormLinear | None) -> Tensor:
        return x + linear(branch)

    def merge(self, x: Tensor, layers: NormLinear, output: nn.Linear, slot: int) -> Tensor:
        normed = layers.norm(x.reshape(-1, layers.norm.weight.shape[0]))
        return output(F.gelu(layers.linear(normed.reshape(-1, layers.linear.in_features))))
