"""The host's whole share of the work: decode, and resize once in uint8. The device normalises and cuts patches."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fusedvit.kernels.inputs import Normalization
from fusedvit.media.limits import check_resized
from fusedvit.media.pictures import read_picture
from fusedvit.media.settings import FILTERS, ImageSettings, Preprocessing
from fusedvit.media.sizing import image_size, padded_count, video_size
from fusedvit.media.sources import blame
from fusedvit.media.videos import read_video
from fusedvit.vit.output import Timestamps


@dataclass(frozen=True, eq=False)
class Prepared:
    """One image or video, ready to upload."""

    frames: Tensor
    """uint8 `[frames, height, width, 3]` on the CPU. An image is one frame, and may be a view of the caller's array."""
    settings: ImageSettings
    timestamps: Timestamps | None = None
    """Of each temporal slice, in seconds. None for an image."""

    @property
    def grid(self) -> tuple[int, int, int]:
        count, height, width, _ = self.frames.shape
        size = self.settings.patch_size
        return math.ceil(count / self.settings.temporal_patch_size), height // size, width // size

    @property
    def patches(self) -> int:
        return math.prod(self.grid)

    @property
    def normalization(self) -> Normalization:
        return self.settings.normalization


def prepare_image(source: Any, preprocessing: Preprocessing, label: str = "image") -> Prepared:
    """From a path, bytes, binary file, PIL image, array or tensor. Errors call a source with no name `label`."""
    settings = preprocessing.image
    with blame(source, label):
        pixels = read_picture(source)
        size = image_size(pixels.shape[0], pixels.shape[1], settings)
        check_resized(1, *size)
    return Prepared(_resize(pixels, size, settings), settings)


def prepare_video(source: Any, preprocessing: Preprocessing, label: str = "video") -> Prepared:
    """From a path, bytes or binary file, which is sampled, or from a list, array or tensor of sampled frames."""
    settings = preprocessing.video
    with blame(source, label), read_video(source, settings) as clip:
        count, padded = len(clip.times), padded_count(len(clip.times), settings)
        for number, pixels in zip(range(count), clip.frames, strict=True):
            if number == 0:
                size = video_size(count, *_displayed(pixels, clip.pixel_aspect()), settings)
                check_resized(padded, *size)
                frames = np.empty((padded, *size, 3), np.uint8)
            frames[number] = _resize(pixels, size, settings).numpy()
    frames[count:] = frames[count - 1]
    slices = np.pad(clip.times, (0, padded - count), mode="edge").reshape(-1, settings.temporal_patch_size)
    return Prepared(torch.from_numpy(frames), settings, tuple(((slices[:, 0] + slices[:, -1]) / 2).tolist()))


def _displayed(pixels: np.ndarray, pixel_aspect: float) -> tuple[int, int]:
    """Height and width in square pixels, stretching one side so that no detail is lost."""
    height, width, _ = pixels.shape
    return round(height / min(pixel_aspect, 1)), round(width * max(pixel_aspect, 1))


def _resize(pixels: np.ndarray, size: tuple[int, int], settings: ImageSettings) -> Tensor:
    """`[1, height, width, 3]`. Channels stay last in memory, which is the layout of PyTorch's vectorised kernel."""
    frame = torch.from_numpy(np.require(pixels, requirements=["C", "W"]))[None]
    if pixels.shape[:2] == size:
        return frame
    resized = F.interpolate(frame.permute(0, 3, 1, 2), size, mode=FILTERS[settings.resample], antialias=True)
    return resized.permute(0, 2, 3, 1).contiguous()
