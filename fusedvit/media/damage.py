"""Damage that a decoder would draw without complaint: above all a download whose missing part is still zeros."""

import io
import re
import struct
import zlib
from collections.abc import Iterator

from PIL import ImageFile, JpegImagePlugin, PngImagePlugin

from fusedvit.errors import InputError

ZEROS = bytes(256)
EXIF = re.compile(rb"II\*\0|MM\0\*")
MAX_EXIF_BYTES = 1 << 16
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
PNG_METADATA = (b"tEXt", b"zTXt", b"iTXt", b"iCCP")
PNG_ORIENTATION_KEYS = (b"Raw profile type exif", b"XML:com.adobe.xmp")
SCAN_FAULTS = ("premature end", "before marker 0xd", "huffman code", "instead of rst")  # in libjpeg's words


def check_undamaged(image: ImageFile.ImageFile) -> None:
    """Look through the file of an image that is about to be decoded, unless the program accepts truncated ones."""
    check = CHECKS.get(image.format or "")
    if getattr(image.fp, "closed", False):  # some decoders take all that they need on opening
        return
    if check and image.fp and not image.tell() and not ImageFile.LOAD_TRUNCATED_IMAGES:
        place = image.fp.tell()
        image.fp.seek(0)
        is_damaged = check(image.fp.read())
        image.fp.seek(place)
        if is_damaged:
            raise InputError("it is truncated or damaged: part of its pixel data is missing or changed")


def without_large_metadata(png: bytes) -> bytes:
    """Pillow refuses a PNG for a chunk that unpacks to over a megabyte. Only an orientation in one is of use here."""
    kept, keys, end = [PNG_SIGNATURE], set(PNG_ORIENTATION_KEYS), len(PNG_SIGNATURE)
    for kind, start, end in _png_chunks(png):
        if kind in PNG_METADATA:
            key = png[start + 8 : min(start + 88, end)].partition(b"\0")[0]
            if key not in keys:
                continue
            keys.remove(key)
            try:
                PngImagePlugin.PngStream(io.BytesIO(png[start + 8 : end])).call(kind, 0, end - start - 12)
            except ValueError:
                continue
        kept.append(png[start:end])
    return b"".join([*kept, png[end:]])


def _png_chunks(png: bytes) -> Iterator[tuple[bytes, int, int]]:
    """The kind, start and end of each whole chunk."""
    start, kind = len(PNG_SIGNATURE), b""
    while start + 12 <= len(png) and kind != b"IEND":
        length, kind = struct.unpack_from(">I4s", png, start)
        end = start + 12 + length
        if end > len(png) or not kind.isalnum():
            return
        yield kind, start, end
        start = end


def _png(data: bytes) -> bool:
    """Pillow checks the sums of all chunks but the pixels' own."""
    return any(
        zlib.crc32(memoryview(data)[start + 4 : end - 4]) != int.from_bytes(data[end - 4 : end], "big")
        for kind, start, end in _png_chunks(data)
        if kind in (b"IDAT", b"fdAT")
    )


def _jpeg(data: bytes) -> bool:
    file = io.BytesIO(data)
    JpegImagePlugin.JpegImageFile(file)  # reads up to the first scan, past any thumbnail
    end = data.find(b"\xff\xd9", file.tell())
    if end < 0:
        return data.endswith(b"\0\0")
    if data.find(ZEROS, file.tell(), end) < 0:
        return False
    try:  # a blank area may be coded as zeros too, and only decoding tells
        import simplejpeg

        simplejpeg.decode_jpeg(data, strict=True)
    except (ValueError, ImportError) as error:
        return any(fault in str(error).lower() for fault in SCAN_FAULTS)
    return False


def _webp(data: bytes) -> bool:
    """It has no checksum and no end mark, but an encoder does not end its pixel data with a run of zeros."""
    start = 12
    while start + 8 <= len(data):
        kind, length = struct.unpack_from("<4sI", data, start)
        start += 8 + length + length % 2
        if kind in (b"VP8 ", b"VP8L") or not kind[0]:
            return data.endswith(ZEROS, 0, start)
    return False


def _heif(data: bytes) -> bool:
    """Likewise, though here the pixels share their box with the EXIF data, which may well end in zeros."""
    start = data.find(b"mdat") - 4
    length = int.from_bytes(data[start : start + 4], "big")
    end = start + (int.from_bytes(data[start + 8 : start + 16], "big") if length == 1 else length)  # 1: 64 bits follow
    return data.endswith(ZEROS, start, end) and not EXIF.search(data, max(start, end - MAX_EXIF_BYTES), end)


CHECKS = {"JPEG": _jpeg, "MPO": _jpeg, "PNG": _png, "WEBP": _webp, "AVIF": _heif, "HEIF": _heif}
