"""Which frames to take, and at what size. The arithmetic is the Hugging Face processor's, rounding included."""

import math

import numpy as np
import torch

from fusedvit.media.settings import ImageSettings, VideoSettings


def image_size(height: int, width: int, settings: ImageSettings) -> tuple[int, int]:
    return _fit(1, height, width, settings.factor, settings.min_pixels, settings.max_pixels)


def video_size(frames: int, height: int, width: int, settings: VideoSettings) -> tuple[int, int]:
    factor, low, high = settings.factor, settings.min_pixels, settings.max_pixels
    padded = padded_count(frames, settings)
    if settings.qwen2_rules:
        high = min(high, max(1, (settings.max_total_pixels or padded * high) // padded))
        return _fit(1, height, width, factor, min(low, high), high)
    if settings.cap_pixels_per_frame:
        high = frames * max(min(settings.max_video_tokens * factor**2, high // frames), int(low * 1.05))
    if settings.min_frame_pixels:
        low = min(padded * settings.min_frame_pixels, high)
    if settings.max_frame_pixels:
        high = min(padded * settings.max_frame_pixels, high)
        low = min(low, high)
    if min(height, width) < factor:
        scale = factor / min(height, width)
        height, width = int(height * scale), int(width * scale)
    return _fit(padded, height, width, factor, low, high)


def padded_count(frames: int, settings: ImageSettings) -> int:
    """The number of frames once the last is repeated to fill its temporal patch."""
    return frames + -frames % settings.temporal_patch_size


def sample(total: int, rate: float, settings: VideoSettings) -> list[int]:
    """Evenly spaced indexes into a clip of `total` frames that plays at `rate` frames a second."""
    count = min(max(int(total / rate * settings.fps), settings.min_frames), settings.max_frames, total)
    count = settings.num_frames or count
    if settings.qwen2_rules:  # whole temporal patches, stepping from the first frame in float32
        if settings.num_frames:
            count = min(max(1, round(count / settings.temporal_patch_size) * settings.temporal_patch_size), total)
        count = count - count % settings.temporal_patch_size or count
        return torch.arange(0, total, total / count, dtype=torch.float32, device="cpu").int().tolist()[:count]
    return np.linspace(0, total - 1, count).round().astype(int).tolist()


def _fit(frames: int, height: int, width: int, factor: int, low: int, high: int) -> tuple[int, int]:
    """The nearest multiples of `factor`, scaled if need be to bring the area of all frames within bounds."""
    rows, columns = round(height / factor), round(width / factor)
    area = frames * rows * columns * factor**2
    if area > high:
        shrink = math.sqrt(frames * height * width / high)
        rows, columns = (max(1, math.floor(side / shrink / factor)) for side in (height, width))
    elif area < low:
        grow = math.sqrt(low / (frames * height * width))
        rows, columns = (math.ceil(side * grow / factor) for side in (height, width))
    return rows * factor, columns * factor
