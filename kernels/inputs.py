"""What the ops take, on either backend: segments of patches, and their pixels."""

from collections.abc import Iterable, Iterator
from itertools import accumulate
from operator import mul
from typing import Literal, NamedTuple

import torch
from torch import Tensor

Activation = Literal["gelu_tanh", "gelu", "silu"]


class Geometry(NamedTuple):
    """The constants that shape patches and heads."""

    heads: int
    head_size: int
    rope_theta: float
    merge: int  # patches are ordered in merge x merge windows
    channels: int
    patch_frames: int
    patch_size: int


class Segments:
    """Runs of patches that attend only to themselves, in row order. Each field has one entry per segment.

    The device idles until a batch is planned. So these are lists, on which a few segments take a fraction of NumPy's
    time, and every loop over them runs in C.
    """

    def __init__(self, height: list[int], width: list[int], frames: list[int]) -> None:
        """Sides are in patches. `frames` are those stored for a segment, when pixels come as frames: 1 for a still."""
        self.shapes = self.height, self.width, self.frames = height, width, frames
        self.lengths = list(map(mul, height, width))
        self.cu_seqlens = running_total(self.lengths)  # each segment's first row, then the number of rows

    def stored(self, values: int) -> Iterator[int]:
        """The size of each segment's frames, at so many values for one frame of one patch."""
        return map(values.__mul__, map(mul, self.lengths, self.frames))

    def __len__(self) -> int:
        return len(self.height)

    def __getitem__(self, part: slice) -> "Segments":
        return Segments(self.height[part], self.width[part], self.frames[part])


class Normalization(NamedTuple):
    """Per channel, on the 0..255 scale: a byte becomes `(byte - mean) / std`."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


class Pixels(NamedTuple):
    """Pixels in one of three forms.

    - Floating point `[patches, channels * frames * size * size]`, already normalised.
    - The same in uint8, with a normalisation.
    - Flat uint8, with a normalisation: each segment's `[frames, height, width, channels]`, one after another.
    """

    data: Tensor
    normalization: Normalization | None = None

    @classmethod
    def form(cls, normalization: Normalization | None = None, *, frames: bool = False) -> "Pixels":
        """No pixels, to stand for one of the forms."""
        return cls(torch.empty((0,) if frames else (0, 0)), normalization)

    @property
    def are_frames(self) -> bool:
        return self.data.dim() == 1

    def to(self, device: torch.device, dtype: torch.dtype | None = None) -> "Pixels":
        """Floats become `dtype`. An upload does not wait for the device."""
        data = self.data
        dtype = dtype if dtype and self.normalization is None else data.dtype
        if data.is_cpu and device.type == "cuda":  # always a copy: a caller's pinned tensor may change once we return
            data = torch.empty(data.shape, dtype=dtype, device="cpu", pin_memory=True).copy_(data)
        return Pixels(data.to(device, dtype, non_blocking=device.type == "cuda"), self.normalization)


def running_total(counts: Iterable[int]) -> list[int]:
    """Zero, then the cumulative sums."""
    return [0, *accumulate(counts)]
