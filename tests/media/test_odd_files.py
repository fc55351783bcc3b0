"""Pictures that a decoder gets wrong, or refuses, when left to itself."""

import io
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFile, PngImagePlugin, features

from bench.preprocess import photograph
from fusedvit import InputError
from fusedvit.media import prefetch
from tests.media.samples import noise, saved, seen

PICTURE = noise(32, 64, 3)
GREY = PICTURE[..., :1]
SIDEWAYS = Image.Exif()
SIDEWAYS[0x0112] = 6
COMPRESSED = {
    "JPEG": ("JPEG", {"optimize": True, "quality": 100}),
    "progressive JPEG": ("JPEG", {"optimize": True, "progressive": True}),
    "sideways JPEG": ("JPEG", {"quality": 100, "exif": SIDEWAYS}),
    "PNG": ("PNG", {}),
    "WebP": ("WEBP", {}),
    "lossless WebP": ("WEBP", {"lossless": True}),
    "GIF": ("GIF", {}),
    **({"AVIF": ("AVIF", {"speed": 10})} if "avif" in features.get_supported_modules() else {}),
}


@pytest.fixture(scope="module")
def photo(tmp_path_factory):
    with Image.open(photograph(tmp_path_factory.mktemp("photo") / "a.jpg", 256, 256)) as image:
        return np.asarray(image)


def tiff(values, bits, photometric, *, planar=False, deflate=False, order="<", sample_format=1):
    """`[height, width, samples]` values, in layouts that Pillow cannot write."""
    height, width, samples = values.shape
    planes = list(values.transpose(2, 0, 1)) if planar else [values]
    if bits % 8:
        strips = [np.packbits(plane[..., None] >> np.arange(bits)[::-1] & 1).tobytes() for plane in planes]
    else:
        strips = [plane.astype(f"{order}{' uif'[sample_format]}{bits // 8}").tobytes() for plane in planes]
    strips = list(map(zlib.compress, strips)) if deflate else strips
    body, entries = b"".join(strips), b""
    tags = {
        256: [width],
        257: [height],
        258: [bits] * samples,
        259: [8 if deflate else 1],
        262: [photometric],
        273: np.cumsum([8, *map(len, strips[:-1])]).tolist(),
        277: [samples],
        279: list(map(len, strips)),
        284: [1 + planar],
        339: [sample_format],
    }
    for tag, numbers in tags.items():
        entries += struct.pack(f"{order}HHII", tag, 4, len(numbers), 8 + len(body) if numbers[1:] else numbers[0])
        body += struct.pack(f"{order}{len(numbers)}I", *numbers)
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(body))
    return header + body + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


def scaled(pixels, top):
    return np.rint(pixels * (top / 255)).astype(np.int64)


RIGHT_TIFFS = {
    "12-bit": (tiff(scaled(GREY, 4095), 12, 1), GREY),
    "white is zero, 16-bit": (tiff(scaled(255 - GREY, 65535), 16, 0), GREY),
    "white is zero, compressed": (tiff(scaled(255 - GREY, 65535), 16, 0, deflate=True), GREY),
    "white is zero, float": (tiff(1 - GREY / 255, 32, 0, sample_format=3), GREY),
    "white is zero, 8-bit": (tiff(255 - GREY, 8, 0), GREY),
    "signed 16-bit": (tiff(scaled(GREY, 32767), 16, 1, sample_format=2), GREY),
    "big-endian 16-bit": (tiff(scaled(GREY, 65535), 16, 1, order=">", deflate=True), GREY),
    "planar 8-bit": (tiff(PICTURE, 8, 2, planar=True), PICTURE),
    "planar 16-bit, compressed": (tiff(scaled(PICTURE, 65535), 16, 2, planar=True, deflate=True), PICTURE),
}
REFUSED_TIFFS = {
    "separate 16-bit planes": tiff(scaled(PICTURE, 65535), 16, 2, planar=True),
    "separate 8-bit planes": tiff(GREY, 8, 0, planar=True),
    "below zero": tiff(scaled(GREY, 2000) - 1000, 16, 1, sample_format=2),
    "big-endian": tiff(GREY // 2, 16, 1, order=">", deflate=True, sample_format=2),
}


@pytest.mark.parametrize("layout", RIGHT_TIFFS)
def test_a_tiffs_depth_and_sense_come_from_its_tags(layout):
    data, expected = RIGHT_TIFFS[layout]
    image = Image.open(io.BytesIO(data))
    for pixels in (seen(data), *prefetch(seen, iter([image])), seen(image)):
        assert (pixels == expected).all()


@pytest.mark.parametrize("cause", REFUSED_TIFFS)
def test_a_tiff_that_would_come_out_wrong_is_refused(cause):
    with pytest.raises(InputError, match=cause):
        seen(REFUSED_TIFFS[cause])


@pytest.mark.parametrize("form", COMPRESSED)
@pytest.mark.parametrize("share", [0.5, 0.9])
def test_a_download_whose_rest_is_still_zeros_is_refused(photo, form, share):
    kind, options = COMPRESSED[form]
    if kind == "JPEG":  # grainy enough that its bytes, as zeros, reach the last row
        photo = photo // 2 + noise(256, 256, 1) // 8
    data = saved(photo, kind, **options)
    padded = data[: int(share * len(data))].ljust(len(data), b"\0")
    for source in (padded, Image.open(io.BytesIO(padded))):
        with pytest.raises(InputError, match=r"truncated|broken"):
            seen(source)


def test_a_jpeg_with_a_hole_is_refused_unless_the_program_accepts_truncated_pictures(photo, monkeypatch):
    data = saved(photo, "JPEG")
    holed = data[:4000] + bytes(2000) + data[6000:]
    with pytest.raises(InputError, match="damaged"):
        seen(holed)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert np.array_equal(seen(holed)[:16], seen(data)[:16])


@pytest.mark.parametrize("form", COMPRESSED)
def test_zeros_that_code_a_blank_area_or_follow_the_end_are_no_damage(photo, form):
    kind, options = COMPRESSED[form]
    page = np.zeros((768, 768, 3), np.uint8)
    page[:64, :64] = photo[:64, :64]
    data = saved(page, kind, **options)
    for source in (data + bytes(4096), Image.open(io.BytesIO(data + bytes(4096)))):
        assert np.array_equal(seen(source), seen(data))


def test_a_webp_image_may_outlive_its_file():
    with io.BytesIO(saved(PICTURE, "WEBP", lossless=True)) as file:
        image = Image.open(file)
    assert np.array_equal(seen(image), PICTURE)


@pytest.mark.parametrize("kind", ["zTXt", "iTXt", "XMP", "iCCP", "after the pixels"])
def test_large_metadata_does_not_hide_a_png(kind):
    text, info = "x" * 2_000_000, PngImagePlugin.PngInfo()
    if kind == "zTXt":
        info.add_text("workflow", text, zip=True)
    elif kind in ("iTXt", "XMP"):
        info.add_itxt("XML:com.adobe.xmp" if kind == "XMP" else "workflow", text, zip=True)
    data = saved(PICTURE, "PNG", pnginfo=info, exif=SIDEWAYS, icc_profile=text.encode() * (kind == "iCCP"))
    if kind == "after the pixels":
        chunk = b"zTXtworkflow\0\0" + zlib.compress(text.encode())
        data = (
            data[:-12] + struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) + data[-12:]
        )
    assert np.array_equal(seen(data), np.rot90(PICTURE, -1))


def test_an_orientation_in_a_pngs_text_still_counts():
    info, raw = PngImagePlugin.PngInfo(), SIDEWAYS.tobytes()
    info.add_text("Raw profile type exif", f"\nexif\n{len(raw)}\n{raw.hex()}\n", zip=True)
    assert np.array_equal(seen(saved(PICTURE, "PNG", pnginfo=info)), np.rot90(PICTURE, -1))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_a_picture_too_large_for_memory_is_named_and_the_rest_go_on():
    script = """if True:
        import re, resource, numpy as np, torch, fusedvit
        from fusedvit import media
        from tests.support import TOY
        torch.set_num_threads(1)
        encoder, small = fusedvit.Encoder(TOY, backend="torch").requires_grad_(False), np.zeros((32, 32, 3), np.uint8)
        encoder.encode(small)
        used = int(re.search(r"VmSize:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
        resource.setrlimit(resource.RLIMIT_AS, (used + (200 << 20), -1))
        for side in (16_000, 4096):  # too large to resize, then too large to encode
            try:
                encoder.encode(small, min_pixels=side * side)
            except (fusedvit.InputError, MemoryError) as error:
                print(type(error).__name__, error)
        print(len(encoder.encode(small).grid_thw))
    """
    assert subprocess.check_output(
        [sys.executable, "-c", script], text=True, cwd=Path(__file__).parents[2]
    ).splitlines() == [
        "InputError images[0]: there is not enough free memory to decode and resize it",
        "MemoryError there is not enough free memory to encode 65,536 patches: lower max_pixels",
        "1",
    ]
