"""The host's whole share of the work: decode, and resize once in uint8. The device normalises and cuts patches."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusedvit.kernels.inputs import Normalization
from fusedvit.media.limits import check_resized
from fusedvit.media.pictures import Picture, open_picture
from fusedvit.media.settings import ImageSettings, Preprocessing, VideoSettings
from fusedvit.media.sizing import image_size, padded_count, video_size
from fusedvit.media.sources import blame
from fusedvit.media.videos import Clip, animation, read_video
from fusedvit.vit.output import Timestamps

MAX_PINNED_BYTES = 1 << 27  # PyTorch keeps pinned blocks for reuse, so a rare huge one would be held for ever
# What `interpolate(antialias=True)` runs, by Pillow's number for the filter, in the form that writes into given memory.
RESIZES = {2: torch.ops.aten._upsample_bilinear2d_aa.out, 3: torch.ops.aten._upsample_bicubic2d_aa.out}


@dataclass(frozen=True, eq=False)
class Prepared:
    """One image or video, ready to upload."""

    frames: Tensor
    """uint8 `[frames, height, width, 3]` on the CPU. An image is one frame."""
    settings: ImageSettings
    timestamps: Timestamps | None = None
    """Of each temporal slice, in seconds. None for an image."""
    is_first_frame: bool = False
    """The file is an animation, and its other frames were left out. See `Preprocessing.animations_as_video`."""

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


def prepare_image(source: Any, preprocessing: Preprocessing, label: str = "image", *, pin: bool = False) -> Prepared:
    """From a path, bytes, binary file, PIL image, array or tensor. Errors call a source with no name `label`.

    With `pin`, for a tower on CUDA, the frames are left in pinned memory, from which they upload without a copy.
    """
    settings = preprocessing.image
    with blame(source, label), open_picture(source) as picture:
        if picture.animation and preprocessing.animations_as_video:
            return _from_clip(animation(picture.animation, preprocessing.video), preprocessing.video, pin)
        return Prepared(_still(picture, settings, pin), settings, is_first_frame=picture.animation is not None)


def prepare_video(source: Any, preprocessing: Preprocessing, label: str = "video", *, pin: bool = False) -> Prepared:
    """From a path, bytes or binary file, which is sampled, or from a list, array or tensor of sampled frames."""
    with blame(source, label), read_video(source, preprocessing.video) as clip:
        return _from_clip(clip, preprocessing.video, pin)


def _still(picture: Picture, settings: ImageSettings, pin: bool) -> Tensor:
    decoded: Tensor | None = None

    def allocate(height: int, width: int) -> np.ndarray:
        """Pinned even if it will be resized: a reused block costs no page faults."""
        nonlocal decoded
        decoded = _empty(1, height, width, pin)
        return decoded.numpy()[0]

    pixels = picture.decode(allocate)
    size = image_size(pixels.shape[0], pixels.shape[1], settings)
    if decoded is not None and pixels.shape[:2] == size:
        return decoded
    frames = _empty(1, *size, pin)
    _resize(pixels, frames.numpy()[0], settings)
    return frames


def _from_clip(clip: Clip, settings: VideoSettings, pin: bool) -> Prepared:
    count, padded = len(clip.times), padded_count(len(clip.times), settings)
    for number, pixels in zip(range(count), clip.frames, strict=True):
        if number == 0:
            frames = _empty(padded, *video_size(count, *_displayed(pixels, clip.pixel_aspect()), settings), pin)
            array = frames.numpy()
        _resize(pixels, array[number], settings)
    array[count:] = array[count - 1]
    slices = np.pad(clip.times, (0, padded - count), mode="edge").reshape(-1, settings.temporal_patch_size)
    return Prepared(frames, settings, tuple(((slices[:, 0] + slices[:, -1]) / 2).tolist()))


def _empty(count: int, height: int, width: int, pin: bool) -> Tensor:
    check_resized(count, height, width)
    shape = count, height, width, 3
    if pin and math.prod(shape) <= MAX_PINNED_BYTES:
        return torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=True)
    return torch.from_numpy(np.empty(shape, np.uint8))  # NumPy asks for huge pages, which are quicker to touch


def _resize(pixels: np.ndarray, out: np.ndarray, settings: ImageSettings) -> None:
    """Channels stay last in memory, which is the layout of PyTorch's vectorised kernel."""
    if pixels.shape == out.shape:
        out[...] = pixels  # PyTorch's copy would start a team of threads in each worker
        return
    source, target = (
        torch.from_numpy(np.require(x, None, ["C", "W"]))[None].permute(0, 3, 1, 2) for x in (pixels, out)
    )
    RESIZES[settings.resample](source, out.shape[:2], align_corners=False, out=target)


def _displayed(pixels: np.ndarray, pixel_aspect: float) -> tuple[int, int]:
    """Height and width in square pixels, stretching one side so that no detail is lost."""
    height, width, _ = pixels.shape
    return round(height / min(pixel_aspect, 1)), round(width * max(pixel_aspect, 1))
