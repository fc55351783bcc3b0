import io
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms, ImageFile, ImageOps

from fusedvit import InputError
from fusedvit.media import prepare_image
from fusedvit.media.pictures import read_picture
from tests.media.samples import RELEASED, noise, saved, seen

PICTURE = noise(64, 96, 3)
GREY = PICTURE[..., 0]


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def png_header(width, height):
    """A PNG that states a size and holds no pixels."""
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n\0\0\0\x0d" + header + struct.pack(">I", zlib.crc32(header)) + b"\0\0\0\0IDAT"


def jpeg_header(width, height):
    data = saved(PICTURE, "JPEG")
    place = data.index(b"\xff\xc0") + 5
    return data[:place] + struct.pack(">HH", height, width) + data[place + 4 : 1000]


@pytest.mark.parametrize(
    ("width", "height", "max_pixels", "grid"),
    [
        (1, 1, None, (1, 16, 16)),
        (305, 30, None, (1, 6, 52)),
        (1000, 700, None, (1, 44, 62)),
        (2000, 2000, 200_000, (1, 26, 26)),
    ],
)
def test_sizes_give_their_known_grids(width, height, max_pixels, grid):
    assert prepare_image(Image.new("RGB", (width, height)), RELEASED.override(max_pixels=max_pixels)).grid == grid


def test_a_sideways_photograph_is_upright_from_any_source(tmp_path):
    data = saved(noise(480, 640, 3), "JPEG", exif=exif(6))
    (path := tmp_path / "phone.jpg").write_bytes(data)
    upright = np.rot90(Image.open(io.BytesIO(data)), -1)
    with Image.open(path) as image, path.open("rb") as file:
        for source in (path, str(path), data, bytearray(data), file, image, image, image.convert("RGB")):
            prepared = prepare_image(source, RELEASED)
            assert prepared.grid == (1, 40, 30)
            assert np.array_equal(prepared.frames[0], upright)


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_applied_once(kind, orientation):
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(saved(PICTURE, "PNG", exif=exif(orientation)))))
    assert np.array_equal(seen(saved(PICTURE, kind, exif=exif(orientation), lossless=True)), upright)


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_damaged_exif_does_not_hide_the_picture(kind):
    assert np.array_equal(seen(saved(PICTURE, kind, exif=b"Exif\0\0not a header")), seen(saved(PICTURE, kind)))


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
@pytest.mark.parametrize(("value", "level"), [(0x8080, 128), (200, 1), (0xFFFF, 255)])
def test_16_bit_grey_keeps_its_brightness(kind, value, level):
    assert (seen(saved(np.full((32, 32), value, np.uint16), kind)) == level).all()


def transparent_strokes():
    """Black strokes in the top half. The bottom half is black too, but transparent."""
    alpha = np.repeat(np.array([255, 0], np.uint8), 32 * 64).reshape(64, 64)
    rgba = np.dstack([0 * alpha] * 3 + [alpha])
    palette = Image.fromarray(alpha // 255).convert("P")
    palette.putpalette([0, 0, 0, 0, 0, 0])
    return {
        "RGBA": saved(rgba, "PNG"),
        "WebP": saved(rgba, "WEBP", lossless=True),
        "grey and alpha": saved(rgba[..., 2:], "PNG"),
        "palette": saved(palette, "PNG", transparency=0),
        "GIF": saved(palette, "GIF", transparency=0, optimize=False),
        "colour key": saved(np.dstack([alpha == 0] * 3).astype(np.uint8), "PNG", transparency=(1, 1, 1)),
        "16-bit key": saved((alpha == 0).astype(np.uint16), "PNG", transparency=1),
        "array": rgba,
        "grey array": rgba[..., 2:],
        "tensor": torch.from_numpy(rgba).permute(2, 0, 1) / 255,
    }


@pytest.mark.parametrize("form", transparent_strokes())
def test_strokes_on_transparency_are_strokes_on_white(form):
    pixels = seen(transparent_strokes()[form])
    assert (pixels[:32] == 0).all()
    assert (pixels[32:] == 255).all()


def test_partial_transparency_blends_with_white():
    assert seen(Image.new("RGBA", (32, 32), (255, 0, 0, 102)))[0, 0].tolist() == [255, 153, 153]


@pytest.mark.parametrize("mode", ["1", "L", "P", "CMYK", "YCbCr", "HSV", "RGBX", "I", "LAB"])
def test_every_mode_keeps_black_and_white(mode):
    stripes = np.dstack([(GREY > 127) * np.uint8(255)] * 3)
    assert np.abs(seen(Image.fromarray(stripes).convert(mode)).astype(int) - stripes).max() <= 1


def grey_ink_profile():
    """An ICC printer profile under which paper is white, black is black and any other solid ink is mid-grey."""
    ramp = bytes(range(256))
    corners = b"".join(bytes([lightness, 128, 128]) for lightness in [255, 0] + [128, 0] * 7)
    table = b"mft1\0\0\0\0\4\3\2\0" + (np.eye(3) * 65536).astype(">i4").tobytes() + ramp * 4 + corners + ramp * 3
    header = struct.pack(">I4xI12s12x4s", 144 + len(table), 0x02100000, b"prtrCMYKLab ", b"acsp").ljust(128, b"\0")
    return header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


@pytest.mark.parametrize(
    ("profile", "colour"),
    [
        (None, [0, 255, 255]),
        (grey_ink_profile(), [119, 119, 119]),
        (ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), [0, 255, 255]),
        (b"damaged", [0, 255, 255]),
    ],
    ids=["none", "printer", "mismatched", "damaged"],
)
def test_cmyk_inks_look_as_their_profile_says(profile, colour):
    data = saved(Image.new("CMYK", (32, 32), (255, 0, 0, 0)), "JPEG", icc_profile=profile)
    assert seen(data)[0, 0].tolist() == pytest.approx(colour, abs=2)


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG", "MPO"])
def test_an_animation_or_stereo_pair_as_an_image_is_its_first_frame(kind):
    first, second = (Image.new("RGB", (32, 32), colour) for colour in ("black", "white"))
    assert seen(saved(first, kind, save_all=True, append_images=[second])).max() <= 1


def test_a_scan_of_several_pages_is_refused_rather_than_cut_to_one():
    page = Image.fromarray(PICTURE)
    with pytest.raises(InputError, match=r"several pages.*media.members"):
        seen(saved(page, "TIFF", save_all=True, append_images=[page, page]))


def test_a_tiffs_thumbnail_is_not_a_page():
    thumbnail = Image.new("RGB", (8, 8))
    thumbnail.encoderinfo = {"tiffinfo": {254: 1}}
    assert np.array_equal(seen(saved(PICTURE, "TIFF", save_all=True, append_images=[thumbnail])), PICTURE)


ARRAYS = {
    "HWC": PICTURE,
    "CHW": PICTURE.transpose(2, 0, 1).copy(),
    "reversed from BGR": PICTURE[..., ::-1].copy()[..., ::-1],
    "read-only": np.asarray(Image.fromarray(PICTURE)),
    "int64": PICTURE.astype(np.int64),
    "uint16": PICTURE.astype(np.uint16) * 257,
    "big-endian": (PICTURE.astype(np.uint16) * 257).astype(">u2"),
    "float in 0..1": PICTURE / 255,
    "float16": (PICTURE / 255).astype(np.float16),
    "HWC tensor": torch.from_numpy(PICTURE),
    "CHW tensor": torch.from_numpy(PICTURE).permute(2, 0, 1).contiguous(),
    "tensor with gradients": (torch.from_numpy(PICTURE).permute(2, 0, 1) / 255).requires_grad_(),
    "bfloat16": (torch.from_numpy(PICTURE) / 255).bfloat16(),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", ARRAYS)
def test_arrays_of_any_layout_and_type_give_the_same_picture(form):
    assert np.array_equal(seen(ARRAYS[form]), PICTURE)


@pytest.mark.parametrize("source", [GREY, GREY[..., None], torch.tensor(GREY)[None], saved(GREY / 255, "TIFF")])
def test_grey_fills_all_three_channels(source):
    assert np.array_equal(seen(source), np.dstack([GREY] * 3))


def test_a_mask_is_black_and_white():
    assert np.array_equal(seen(GREY > 127)[..., 1], (GREY > 127) * 255)


BAD = {
    "aspect ratio of 6432 x 32": Image.new("RGB", (6432, 32)),
    "holds no pixels": np.zeros((0, 8, 3), np.uint8),
    "must lie in 0..1, but these span 0..255": PICTURE.astype(np.float32),
    "must lie in 0..1, but these span -1..1": PICTURE / 127.5 - 1,
    "span nan": np.full((8, 8), np.nan),
    "must lie in 0..255": PICTURE.astype(np.int32) * 4,
    "complex": PICTURE.astype(complex),
    r"shape \[1, 64, 96, 3\]": PICTURE[None],
    r"shape \[8, 8, 8\]": noise(8, 8, 8),
    "not NoneType": None,
    "not a picture": b"",
    "supported format": saved(PICTURE, "EPS"),
    "truncated": saved(PICTURE, "PNG")[:5000],
    "exceeds limit": png_header(20_000, 20_000),
    "30000 x 30000 pixels are over the limit": jpeg_header(30_000, 30_000),
    "20000 x 20000 pixels are over the limit": np.broadcast_to(np.float32(0), (20_000, 20_000, 3)),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_picture_is_refused_with_its_cause(cause):
    with pytest.raises(InputError, match=f"^image: .*{cause}"):
        seen(BAD[cause])


def test_a_file_that_cannot_be_read_is_refused_by_name(tmp_path):
    (cut := tmp_path / "cut.jpg").write_bytes(saved(PICTURE, "JPEG")[:2000])
    with Image.open(cut) as lazy:
        for source, message in [
            (cut, r"cut\.jpg: .*truncated"),
            (lazy, r"cut\.jpg: .*truncated"),
            (tmp_path / "absent.png", r"absent\.png: No such file"),
            (tmp_path, tmp_path.name),
            (cut.as_uri(), r"cut\.jpg: URLs are not fetched"),
        ]:
            with pytest.raises(InputError, match=message):
                seen(source)


@pytest.mark.filterwarnings("error")
def test_a_200_megapixel_photograph_is_within_the_limits():
    with pytest.raises(InputError, match="truncated"):  # it got as far as decoding
        seen(jpeg_header(16_320, 12_240))


def test_the_callers_image_and_pillows_settings_are_left_alone():
    def state():
        pillow = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES
        return image.mode, image.size, image.tobytes(), dict(image.info), dict(image.getexif()), pillow

    image = Image.open(io.BytesIO(saved(noise(40, 50, 4), "PNG", exif=exif(6))))
    before = state()
    seen(image)
    assert state() == before


@pytest.mark.parametrize(
    "options",
    [{"subsampling": 0}, {"subsampling": 1}, {"subsampling": 2}, {"progressive": True}, {"keep_rgb": True}],
    ids=str,
)
@pytest.mark.parametrize("stray", [b"", b"\x01\x02"], ids=["clean", "stray bytes"])
def test_a_jpeg_file_gives_pillows_very_pixels(options, stray):
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (67, 93, 3), np.uint8)).save(file, "JPEG", **options)
    flawed = file.getvalue().replace(b"\xff\xdb", stray + b"\xff\xdb", 1)
    assert np.array_equal(read_picture(flawed), np.asarray(Image.open(file)))
