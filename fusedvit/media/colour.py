"""A decoded video frame as RGB, by the matrix and the range that it states."""

from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorRange, VideoReformatter

from fusedvit.errors import InputError
from fusedvit.media.arrays import array_pixels

OLDEST_PYAV = 17  # earlier ones convert every frame as BT.601, so most video comes out in the wrong colours
UNSPECIFIED, YCGCO = 2, 8  # matrices go by their numbers in ITU-T H.273
UNSUPPORTED = {
    10: "BT.2020 with constant luminance",
    11: "SMPTE 2085",
    12: "chromaticity-derived",
    13: "chromaticity-derived",
    14: "ICtCp",
    15: "IPT-C2",
    16: "YCgCo-Re",
    17: "YCgCo-Ro",
}


def check_pyav() -> None:
    if int(av.__version__.partition(".")[0]) < OLDEST_PYAV:
        raise InputError(f"PyAV {av.__version__} gives wrong colours: pip install 'av>={OLDEST_PYAV}'")


def rgb_pixels(frame: Any, reformatter: VideoReformatter) -> np.ndarray:
    if frame.colorspace in UNSUPPORTED:
        raise InputError(f"its colour matrix, {UNSUPPORTED[frame.colorspace]}, is not supported: convert it to BT.709")
    frame.color_trc = frame.color_primaries = UNSPECIFIED  # neither is applied, and PyAV 17 fails on some values
    if frame.colorspace == YCGCO:
        return _from_ycgco(frame, reformatter)
    form = "rgba" if any(part.is_alpha for part in frame.format.components) else "rgb24"
    return array_pixels(reformatter.reformat(frame, format=form).to_ndarray())


def _from_ycgco(frame: Any, reformatter: VideoReformatter) -> np.ndarray:
    """FFmpeg's scaler lacks this matrix, so it only brings the planes to one size and depth."""
    is_full = frame.color_range == ColorRange.JPEG
    frame.colorspace = UNSPECIFIED
    try:
        planes = reformatter.reformat(frame, format="yuv444p", dst_color_range=frame.color_range).to_ndarray()
    finally:
        frame.colorspace = YCGCO
    luma, green, orange = planes - np.array([0, 128, 128], np.float32)[:, None, None]
    rgb = np.dstack([luma - green + orange, luma + green, luma - green - orange])
    return np.rint(rgb if is_full else (rgb - 16) * (255 / 219)).clip(0, 255).astype(np.uint8)
