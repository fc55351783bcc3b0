"""What a TIFF's tags say that Pillow does not act on."""

import itertools
from collections.abc import Iterator
from typing import Any

from PIL import TiffImagePlugin
from PIL.ExifTags import Base as Tag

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
