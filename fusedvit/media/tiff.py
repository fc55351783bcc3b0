"""What a TIFF's tags say that Pillow does not act on."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import TiffImagePlugin
from PIL.ExifTags import Base as Tag

from fusedvit.errors import InputError
from fusedvit.media.arrays import to_bytes

THUMBNAIL_OR_MASK = 0b101


def is_tiff(head: bytes) -> bool:
    return head.startswith(tuple(TiffImagePlugin.PREFIXES))


def page_numbers(image: Any) -> Iterator[int]:
    """The frames that are not thumbnails or masks of another. One that cannot be read counts as a page."""
    for number in itertools.count():
        try:
            image.seek(number)
        except EOFError:
            return
        except Exception:
            if image.tell() != number:  # the way to later pages is lost
                yield number
                return
        if not image.tag_v2.get(Tag.NewSubfileType, 0) & THUMBNAIL_OR_MASK:
            yield number


def check_layout(image: Any) -> None:
    """Refuse what Pillow would scramble. Unless compressed, it reads separate planes as if of plain bytes."""
    tags = image.tag_v2
    bits, samples = _bits(image), tags.get(Tag.SamplesPerPixel, 1)
    is_compressed = tags.get(Tag.Compression, 1) != 1
    if is_compressed and tags.prefix == b"MM" and image.mode in ("I", "F"):  # their bytes would be swapped twice
        raise InputError(f"its compressed big-endian {bits}-bit samples are not supported: save it little-endian")
    if tags.get(Tag.PlanarConfiguration) != 2:
        return
    if not is_compressed:
        is_plain = bits == 8 or (bits, samples) == (1, 1)
        is_right = is_plain and not _white_is_zero(image) and tags.get(Tag.FillOrder, 1) == 1
    else:
        is_right = image.mode != "LA"
    if not is_right:
        raise InputError(f"its separate {bits}-bit planes are not supported: save it with interleaved samples")


def grey_levels(image: Any) -> np.ndarray | None:
    """uint8 grey, for the sample types whose scale or sense Pillow leaves as stored. None for all others."""
    bits, is_signed = _bits(image), image.tag_v2.get(Tag.SampleFormat, (1,))[0] == 2
    if not image.mode.startswith(("I", "F")) and not is_signed:
        return None
    values = np.asarray(image)
    if image.mode == "F":
        grey = to_bytes(values)
    elif bits == 32:  # nothing fills that range, so such files hold 8 or 16-bit values
        return None
    else:
        values = values.view(np.int8) if bits == 8 else values
        if values.min() < 0:
            raise InputError("its samples go below zero, so it is a measurement: scale it to uint8")
        grey = to_bytes(values / np.float32((1 << bits - is_signed) - 1))
    return 255 - grey if _white_is_zero(image) else grey


def _bits(image: Any) -> int:
    return image.tag_v2.get(Tag.BitsPerSample, (1,))[0]


def _white_is_zero(image: Any) -> bool:
    return image.tag_v2.get(Tag.PhotometricInterpretation) == 0
