"""One picture, from any source, as the uint8 `[height, width, 3]` that a person sees."""

import contextlib
import io
import struct
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, JpegImagePlugin, UnidentifiedImageError

from fusedvit.errors import InputError
from fusedvit.media.arrays import ARRAYS, array_pixels, on_white, to_bytes
from fusedvit.media.damage import PNG_SIGNATURE, check_undamaged, without_large_metadata
from fusedvit.media.limits import check_size
from fusedvit.media.sources import FILES, lock_for, open_file, require
from fusedvit.media.tiff import check_layout, grey_levels, page_numbers

IMAGE_SUFFIXES = frozenset({
    ".apng", ".avif", ".bmp", ".gif", ".heic", ".heif", ".hif", ".ico", ".j2k", ".jfif", ".jp2", ".jpe",
    ".jpeg", ".jpg", ".jxl", ".mpo", ".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp",
})  # fmt: skip
# Not all that Pillow knows: for EPS it would run Ghostscript. HEIF and JXL are there once a plugin registers them.
FORMATS = ("PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "JPEG2000", "PPM", "ICO", "HEIF", "JXL")
ANIMATED = ("GIF", "WEBP", "PNG", "AVIF")  # the further pictures of an MPO or HEIF file are views and depth maps
HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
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
Allocate = Callable[[int, int], np.ndarray]  # from a height and a width to uninitialised pixels


class Picture(NamedTuple):
    """A picture whose header has been read."""

    decode: Callable[[Allocate], np.ndarray]  # a decoder that can write into given memory asks the argument for it
    animation: Image.Image | None = None  # the file, if it has further frames


def read_picture(source: Any) -> np.ndarray:
    """The result may share memory with an array or tensor `source`, and may be read-only."""
    with open_picture(source) as picture:
        return picture.decode(new_pixels)


def new_pixels(height: int, width: int) -> np.ndarray:
    return np.empty((height, width, 3), np.uint8)


@contextlib.contextmanager
def open_picture(source: Any) -> Iterator[Picture]:
    if isinstance(source, ARRAYS):
        yield Picture(lambda _: array_pixels(source))
    elif isinstance(source, Image.Image):
        yield Picture(partial(image_pixels, source))
    elif isinstance(source, FILES):
        with open_file(source) as file:
            yield _from_file(file)
    else:
        raise InputError(f"expected a path, bytes, PIL image, array or tensor, not {type(source).__name__}")


def _from_file(file: BinaryIO) -> Picture:
    image = open_image(file)
    if image is None:
        raise InputError("not a picture in a supported format (JPEG XL needs its Pillow plugin)")
    if image.format == "JPEG":
        return Picture(partial(_jpeg_pixels, image, file))
    if image.format == "TIFF":
        first, *others = list(islice(page_numbers(image), 2)) or [0]
        if others:
            raise InputError("it has several pages: pass it by itself to encode(images=...) or media.members")
        image.seek(first)
    is_animated = image.format in ANIMATED and getattr(image, "is_animated", False)
    return Picture(partial(image_pixels, image), image if is_animated else None)


def _jpeg_pixels(image: Image.Image, file: BinaryIO, allocate: Allocate) -> np.ndarray:
    if image.mode == "RGB" and _exif_turn(image) is None:
        check_size(image.height, image.width)
        # The same libjpeg-turbo pixels, decoded straight into the array: a third less host time for a photograph.
        # It refuses any flaw, so Pillow judges those files, and serves a bare checkout that lacks the package.
        with contextlib.suppress(ValueError, ImportError):
            import simplejpeg

            file.seek(0)
            pixels = allocate(image.height, image.width)
            simplejpeg.decode_jpeg(file.read(), buffer=pixels, strict=True)
            return pixels
    return image_pixels(image, allocate)


def open_image(file: BinaryIO) -> Image.Image | None:
    """Read a picture's header. None if the file is something else."""
    head = file.read(12)
    file.seek(0)
    if head.startswith(b"\xff\xd8\xff"):
        # `Image.open` would refuse a 200-megapixel photograph, by a global limit that is not ours to move.
        return JpegImagePlugin.JpegImageFile(file)
    if head.startswith(PNG_SIGNATURE):
        file = io.BytesIO(without_large_metadata(file.read()))
    Image.init()
    try:
        return Image.open(file, formats=[name for name in FORMATS if name in Image.OPEN])
    except UnidentifiedImageError:
        if head[4:8] != b"ftyp" or head[8:] not in HEIC_BRANDS:
            return None
    file.seek(0)
    return require("pillow_heif", "HEIC", "heic", "pillow-heif").HeifImageFile(file)  # registering it would be global


def image_pixels(image: Image.Image, allocate: Allocate = new_pixels) -> np.ndarray:
    """The current frame of a PIL image, which is left as it is."""
    with lock_for(image):
        loaded = _load(image)  # first, since loading a TIFF applies its orientation and drops the tag
        turn = _exif_turn(image)
    image = _to_rgb(loaded)
    return _export(image if turn is None else image.transpose(turn), allocate)


def copy_image(image: Image.Image) -> Image.Image:
    """The current frame, with what only its file knows already applied."""
    with lock_for(image):
        return _load(image).copy()


def _load(image: Image.Image) -> Image.Image:
    """The image itself, decoded, or else its grey in 8 bits."""
    check_size(image.height, image.width)
    if image.format == "TIFF":
        check_layout(image)
    elif isinstance(image, ImageFile.ImageFile):
        check_undamaged(image)
    image.load()
    if image.format == "TIFF" and (grey := grey_levels(image)) is not None:
        return Image.fromarray(grey)
    return _deep_grey(image) if image.format == "PPM" and image.mode == "I" else image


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


def _export(image: Image.Image, allocate: Allocate) -> np.ndarray:
    """`np.asarray`, by strips that stay in cache. On a whole image it makes two full-size copies."""
    width, height = image.size
    pixels = allocate(height, width)
    rows = max(1, STRIP_PIXELS // width)
    for top in range(0, height, rows):
        pixels[top : top + rows] = np.asarray(image.crop((0, top, width, min(top + rows, height))))
    return pixels
