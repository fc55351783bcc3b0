"""One video, from any source, as the frames to encode and their times."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import Image, ImageSequence

from fusedvit.errors import InputError
from fusedvit.media.arrays import ARRAYS
from fusedvit.media.limits import MAX_FRAMES, check_count, check_size
from fusedvit.media.pictures import image_pixels, open_image, read_picture
from fusedvit.media.settings import VideoSettings
from fusedvit.media.sizing import sample
from fusedvit.media.sources import FILES, blame, open_file, require
from fusedvit.media.tiff import page_numbers

VIDEO_SUFFIXES = frozenset({
    ".3g2", ".3gp", ".asf", ".avi", ".flv", ".h264", ".h265", ".hevc", ".m2ts", ".m4v", ".mkv", ".mov",
    ".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".ts", ".vob", ".webm", ".wmv", ".y4m",
})  # fmt: skip


class Clip(NamedTuple):
    frames: Iterator[np.ndarray]  # upright uint8 [height, width, 3], each decoded when it is asked for
    times: list[float]  # in seconds, one per frame
    pixel_aspect: Callable[[], float] = lambda: 1.0  # a pixel's width over its height; ask after the first frame


@contextmanager
def read_video(source: Any, settings: VideoSettings) -> Iterator[Clip]:
    if not isinstance(source, FILES):
        yield _already_sampled(source, settings)
        return
    with open_file(source) as file:
        image = open_image(file)
        yield _footage(file, settings) if image is None else animation(image, settings)


def _already_sampled(frames: Any, settings: VideoSettings) -> Clip:
    if isinstance(frames, ARRAYS):
        if frames.ndim != 4:
            raise InputError(f"shape {list(frames.shape)} is not [frames, H, W, C] or [frames, C, H, W]")
    elif not isinstance(frames, Sequence):
        raise InputError(f"expected a path, bytes, list of frames, array or tensor, not {type(frames).__name__}")
    check_count(len(frames))
    return Clip(_of_one_size(frames), [number / settings.fps for number in range(len(frames))])


def _of_one_size(frames: Any) -> Iterator[np.ndarray]:
    first = None
    for number, source in enumerate(frames):
        with blame(source, f"frame {number}"):
            frame = read_picture(source)
            first = first or frame.shape
            if frame.shape != first:
                raise InputError(f"it is {frame.shape[1]} x {frame.shape[0]}, but frame 0 is {first[1]} x {first[0]}")
        yield frame


def animation(image: Image.Image, settings: VideoSettings) -> Clip:
    """Pillow reads these: FFmpeg knows no animated WebP, and sees one page of a TIFF."""
    check_size(image.height, image.width)
    if image.format == "TIFF":
        numbers = list(islice(page_numbers(image), MAX_FRAMES + 1)) or [0]
        check_count(len(numbers))
        times = [place / settings.fps for place in range(len(numbers))]
    else:
        check_count(getattr(image, "n_frames", 1))
        starts = np.cumsum([0, *map(_milliseconds, ImageSequence.Iterator(image))]) / 1000
        numbers = sample(len(starts) - 1, (len(starts) - 1) / starts[-1], settings)
        times = starts[numbers].tolist()
    return Clip((image_pixels(ImageSequence.Iterator(image)[number]) for number in numbers), times)


def _milliseconds(frame: Image.Image) -> float:
    frame.load()  # WebP gives a frame's duration only then
    return frame.info.get("duration") or 100  # what browsers make of none


def _footage(file: BinaryIO, settings: VideoSettings) -> Clip:
    footage = require("fusedvit.media.footage", "video files", "video", "av").Footage(file)
    numbers = sample(len(footage.times), footage.rate, settings)
    repeats = Counter(numbers)  # `num_frames` may ask for more than there are
    distinct = zip(footage.frames(list(repeats)), repeats.values(), strict=True)
    frames = (frame for frame, count in distinct for _ in range(count))
    return Clip(frames, footage.times[numbers].tolist(), lambda: footage.pixel_aspect)
