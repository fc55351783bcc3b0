"""Arrays and tensors of any usual layout and depth as uint8 `[height, width, 3]`."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fusedvit.errors import InputError
from fusedvit.media.limits import check_size

ARRAYS = (np.ndarray, Tensor)
CHANNELS = range(1, 5)  # grey, grey and alpha, RGB, RGBA


def array_pixels(source: np.ndarray | Tensor) -> np.ndarray:
    """The result may share memory with `source`."""
    source = _channels_last(source)
    check_size(*source.shape[:2])
    if isinstance(source, Tensor):
        source = (source.float() if source.dtype == torch.bfloat16 else source).numpy(force=True)
    pixels = to_bytes(source)
    if pixels.shape[2] == 1:
        return pixels.repeat(3, axis=2)
    return pixels if pixels.shape[2] == 3 else np.asarray(on_white(Image.fromarray(pixels)))


def on_white(image: Image.Image) -> Image.Image:
    layer = image if image.mode == "RGBA" else image.convert("RGBA")
    canvas = Image.new("RGB", image.size, "white")
    canvas.paste(layer, mask=layer)
    return canvas


def to_bytes(values: np.ndarray) -> np.ndarray:
    """The type sets the scale, never the values: a dark frame must not be read differently from a bright one."""
    kind = values.dtype.kind
    if values.dtype == np.uint8:
        return values
    if kind == "b":
        return values.astype(np.uint8) * np.uint8(255)
    if kind == "u" and values.itemsize == 2:
        return ((values.astype(np.uint32) + 128) // 257).astype(np.uint8)
    if kind not in "fiu":
        raise InputError(f"pixels cannot be of type {values.dtype}")
    scale = 255 if kind == "f" else 1
    low, high = float(values.min()), float(values.max())
    if not (low * scale > -0.5 and high * scale < 255.5):
        raise InputError(
            f"{values.dtype} pixels must lie in 0..{255 // scale}, but these span {low:g}..{high:g}: "
            "pass uint8, uint16 or floats in 0..1"
        )
    return np.rint(np.multiply(values, scale, dtype=np.float32)).astype(np.uint8)


def _channels_last(source: np.ndarray | Tensor) -> np.ndarray | Tensor:
    if source.ndim == 2:
        return source[:, :, None]
    first, last = (source.ndim == 3 and source.shape[axis] in CHANNELS for axis in (0, 2))
    if first and (not last or isinstance(source, Tensor)):  # where both fit, each library's own habit decides
        return source.swapaxes(0, 1).swapaxes(1, 2)
    if last:
        return source
    raise InputError(f"shape {list(source.shape)} is not [H, W], [H, W, C] or [C, H, W] with 1 to 4 channels")
