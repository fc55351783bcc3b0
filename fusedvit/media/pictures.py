"""One picture, from any source, as the uint8 `[height, width, 3]` that a person sees."""

import contextlib
import io
import struct
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin, UnidentifiedImageError

from fusedvit.errors import InputError
from fusedvit.media.arrays import ARRAYS, array_pixels, on_white, to_bytes
from fusedvit.media.limits import check_count, check_size
from fusedvit.media.sources import FILES, lock_for, open_file

IMAGE_SUFFIXES = frozenset({
    ".apng", ".avif", ".bmp", ".gif", ".heic", ".heif", ".ico", ".j2k", ".jfif", ".jp2", ".jpe", ".jpeg",
    ".jpg", ".jxl", ".mpo", ".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp",
})  # fmt: skip
# Not all that Pillow knows: for EPS it would run Ghostscript. HEIF and JXL are there once a plugin registers them.
FORMATS = ("PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "JPEG2000", "PPM", "ICO", "HEIF", "JXL")
EXIF_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
STRIP_PIXELS = 1 << 16


def read_picture(source: Any) -> np.ndarray:
    """The result may share memory with an array or tensor `source`, and may be read-only."""
    if isinstance(source, ARRAYS):
        return array_pixels(source)
    if isinstance(source, Image.Image):
        return image_pixels(source)
    if not isinstance(source, FILES):
        raise InputError(f"expected a path, bytes, PIL image, array or tensor, not {type(source).__name__}")
    with open_file(source) as file:
        image = open_image(file)
        if image is None:
            raise InputError("not a picture in a supported format (HEIC and JPEG XL need their Pillow plugins)")
        if image.format == "TIFF" and len(pages := tiff_pages(image)) > 1:
            raise InputError(f"it has {len(pages)} pages: pass images=ImageSequence.Iterator(Image.open(file))")
        if image.format == "JPEG" and image.mode == "RGB" and _exif_turn(image) is None:
            check_size(image.height, image.width)
            # The same libjpeg-turbo pixels, decoded straight into the array: a third less host time for a photograph.
            # It refuses any flaw, so Pillow judges those files, and serves a bare checkout that lacks the package.
            with contextlib.suppress(ValueError, ImportError):
                import simplejpeg

                file.seek(0)
                return simplejpeg.decode_jpeg(file.read(), strict=True)
        return image_pixels(image)


def open_image(file: BinaryIO) -> Image.Image | None:
    """Read a picture's header. None if the file is something else."""
    is_jpeg = file.read(3) == b"\xff\xd8\xff"
    file.seek(0)
    if is_jpeg:  # `Image.open` would refuse a 200-megapixel photograph, by a global limit that is not ours to move
        return JpegImagePlugin.JpegImageFile(file)
    Image.init()
    try:
        return Image.open(file, formats=[name for name in FORMATS if name in Image.OPEN])
    except UnidentifiedImageError:
        return None


def tiff_pages(image: Any) -> list[int]:
    """Seek to the first page, and number those that are not thumbnails or masks of another."""
    check_count(image.n_frames)
    pages = []
    for number in range(image.n_frames):
        image.seek(number)
        if not image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & 0b101:
            pages.append(number)
    pages = pages or [0]
    image.seek(pages[0])
    return pages


def image_pixels(image: Image.Image) -> np.ndarray:
    """The current frame of a PIL image, which is left as it is."""
    check_size(image.height, image.width)
    with lock_for(image):
        image.load()  # first, since loading a TIFF applies its orientation and drops the tag
        turn = _exif_turn(image)
    image = _to_rgb(image)
    return _export(image if turn is None else image.transpose(turn))


def _exif_turn(image: Image.Image) -> Image.Transpose | None:
    try:
        return EXIF_TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, struct.error):  # viewers show a picture whose metadata is damaged
        return None


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _deep_grey(image)
    if image.has_transparency_data:
        return on_white(image)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        return _printed(image, profile)
    return image if image.mode == "RGB" else image.convert("RGB")


def _deep_grey(image: Image.Image) -> Image.Image:
    """Scale 16 and 32-bit grey down to 8 bits, where Pillow's own conversion clips it to white."""
    values = np.asarray(image)
    if image.mode == "I" and values.min() >= 0 and (-1 if image.format == "PPM" else 255) < values.max() < 1 << 16:
        values = values.astype(np.uint16)  # Pillow widens some 16-bit files to 32 bits
    grey = to_bytes(values)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _printed(image: Image.Image, profile: bytes) -> Image.Image:
    """Inks as their profile says they look. Without it, cyan would be the screen's (0, 255, 255)."""
    from PIL import ImageCms

    try:
        inks = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), "CMYK", "RGB")
    except ImageCms.PyCMSError:  # damaged, or an RGB profile that outlived a conversion
        return image.convert("RGB")
    return inks.apply(image)


def _export(image: Image.Image) -> np.ndarray:
    """`np.asarray`, by strips that stay in cache. On a whole image it makes two full-size copies."""
    width, height = image.size
    pixels = np.empty((height, width, 3), np.uint8)
    rows = max(1, STRIP_PIXELS // width)
    for top in range(0, height, rows):
        pixels[top : top + rows] = np.asarray(image.crop((0, top, width, min(top + rows, height))))
    return pixels
