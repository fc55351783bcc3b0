"""PDF, multi-page TIFF, HEIC and animations."""

import base64
import gc
import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from fusedvit import InputError
from fusedvit.media import count_members, members, pages, prepare_image
from tests.media.samples import NATIVE, document, noise, numbered, numbers_in, outcomes, saved, seen

# 96 x 64, black with (200, 40, 40) in its upper left quarter, and marked as turned the way a phone marks it.
HEIC = base64.b64decode(
    "AAAAHGZ0eXBoZWljAAAAAG1pZjFoZWljbWlhZgAAAaFtZXRhAAAAAAAAACFoZGxyAAAAAAAAAABwaWN0AAAAAAAAAAAAAAAAAAAAADRpbG9jAAAAAERA"
    "AAIAAQAAAAABxQABAAAAAAAAAL0AAgAAAAACggABAAAAAAAAACQAAAA4aWluZgAAAAAAAgAAABVpbmZlAgAAAAABAABodmMxAAAAABVpbmZlAgAAAQAC"
    "AABFeGlmAAAAAA5waXRtAAAAAAABAAAA4GlwcnAAAADAaXBjbwAAAHhodmNDAQNwAAAAkAAAAAAAHvAA/P34+AAADwNgAAEAGEABDAH//wNwAAADAJAA"
    "AAMAAAMAHroCQGEAAQArQgEBA3AAAAMAkAAAAwAAAwAeoDCBBZbqSSmubgIaDAgAAAMAyAAAAwAIQGIAAQAHRAHBcrAiQAAAABNjb2xybmNseAABAA0A"
    "BoAAAAAUaXNwZQAAAAAAAABgAAAAQAAAABBwaXhpAAAAAAMICAgAAAAJaXJvdAMAAAAYaXBtYQAAAAAAAAABAAEFgQIDBIUAAAAaaXJlZgAAAAAAAAAO"
    "Y2RzYwACAAEAAQAAAOltZGF0AAAAuSgBrwngxxc5dV///Gk///v6DyH7BMdJBKf/8GlQ74Ca//mFVdRwWHy026fvv6FTaVI7uBOt5HnPiHS8oqVxaeGa"
    "LMVuNfoHGm7QSp/LRsLb0bT8hsiXB+wAuOeEOoH34hff7E/yWTaxnZ6bEqL//65KID5O/r/1le1AkW10sf/H3c4dkv50q2HQYiYwS7bVW+mR+TQqnfLj"
    "K3ULI3WCZQly7l27Jb971fl+y/X/y3uMy3kUfo+7HFBgAAAABkV4aWYAAE1NACoAAAAIAAEBEgADAAAAAQAGAAAAAAAA"
)


def handmade_pdf(page="", content="", catalog="", trailer="", objects=()):
    """One page of 64 x 32 points. Further objects are numbered from 5."""
    pytest.importorskip("pypdfium2")
    bodies = [
        f"<</Type/Catalog/Pages 2 0 R{catalog}>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1/MediaBox[0 0 64 32]>>",
        f"<</Type/Page/Parent 2 0 R/Contents 4 0 R{page}>>",
        f"<</Length {len(content)}>>stream\n{content}\nendstream",
        *objects,
    ]
    text = "".join(f"{number} 0 obj{body}\nendobj\n" for number, body in enumerate(bodies, 1))
    return f"%PDF-1.4\n{text}trailer<</Root 1 0 R{trailer}>>\n%%EOF".encode()


def only_page(data, **choices):
    (page,) = members(data)
    return page.prepare(NATIVE.override(**choices)).frames[0].numpy()


@pytest.mark.parametrize("kind", ["PDF", "TIFF"])
def test_pages_come_in_order_and_may_be_drawn_later_on_any_thread(tmp_path, kind):
    (path := tmp_path / "é report").write_bytes(document(kind, 70))
    listed = list(members(path))
    assert [(page.number, page.name) for page in listed] == [(number, f"page {number + 1}") for number in range(70)]
    with ThreadPoolExecutor(8) as pool:
        drawn = list(pool.map(lambda page: numbers_in(page.prepare(NATIVE))[0], listed[::-1]))
    assert drawn == list(range(70))[::-1]
    assert count_members(path) == 70


@pytest.mark.parametrize("kind", ["PDF", "TIFF"])
def test_a_document_may_be_bytes_or_an_open_file(kind):
    data = document(kind, 2)
    for source in (data, bytearray(data), io.BytesIO(data)):
        assert outcomes(source) == [("page 1", 0), ("page 2", 1)]


@pytest.mark.parametrize("kind", ["PDF", "TIFF"])
def test_a_document_over_the_page_limit_gives_no_page(monkeypatch, kind):
    monkeypatch.setattr(pages, "MAX_PAGES", 2)
    assert outcomes(document(kind, 3)) == [(None, "image: it has more pages than the limit of 2")]


def test_a_pdf_is_open_only_for_the_pages_that_are_held(monkeypatch):
    pdfium, data, opened = pytest.importorskip("pypdfium2"), document("PDF", 9), []
    make = pdfium.PdfDocument
    monkeypatch.setattr(pdfium, "PdfDocument", lambda source: opened.append(make(source)) or opened[-1])
    monkeypatch.setattr(pages, "PAGES_PER_OPENING", 2)
    gc.disable()
    try:
        for page in members(data):
            page.prepare(NATIVE)
            assert sum(bool(pdf.raw) for pdf in opened) == 1
        del page
    finally:
        gc.enable()
    assert [bool(pdf.raw) for pdf in opened] == [False] * 5


def test_a_page_is_drawn_at_the_dpi_in_its_colours_on_white():
    data = handmade_pdf(content="1 0 0 rg 0 0 32 32 re f")
    assert only_page(data, dpi=72).shape == (32, 64, 3)
    pixels = only_page(b"Content-Type: application/pdf\r\n\r\n" + data)
    assert pixels.shape == (64, 128, 3)
    assert (pixels[:, :64] == (255, 0, 0)).all()
    assert (pixels[:, 64:] == 255).all()


def test_a_turned_page_is_upright():
    content = "0 0 32 32 re f"
    assert np.array_equal(
        only_page(handmade_pdf("/Rotate 90", content)), np.rot90(only_page(handmade_pdf("", content)), -1)
    )


def test_what_was_typed_into_a_form_shows():
    field = "<</Type/Annot/Subtype/Widget/FT/Tx/T(name)/V(WWW)/F 4/Rect[0 0 64 32]/DA(/Helv 20 Tf 0 g)>>"
    form = "/AcroForm<</Fields[5 0 R]/NeedAppearances true>>"
    assert (only_page(handmade_pdf("/Annots[5 0 R]", catalog=form, objects=[field])) < 128).mean() > 0.05


def test_a_bad_pdf_is_one_broken_member_with_its_cause():
    lock = f"/Encrypt<</Filter/Standard/V 1/R 2/P -4/O<{'ab' * 32}>/U<{'cd' * 32}>>>/ID[<00><00>]"
    for data, cause in [
        (handmade_pdf(trailer=lock), "image: it needs a password"),
        (handmade_pdf()[:30], "image: not a complete PDF"),
        (handmade_pdf("/MediaBox[0 0 14400 14400]"), "image: page 1: its 28800 x 28800 pixels at dpi=144 are over"),
    ]:
        ((_, message),) = outcomes(data)
        assert message.startswith(cause)


def test_a_picture_that_quotes_a_pdf_is_a_picture():
    assert outcomes(saved(numbered(5), "JPEG", comment="made from %PDF-1.7")) == [(None, 5)]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_with_a_scanned_pdf(tmp_path):
    pytest.importorskip("pypdfium2")
    scan = Image.fromarray(noise(512, 512, 3))
    scan.save(tmp_path / "scan.pdf", save_all=True, append_images=[scan] * 499, quality=95, resolution=144)
    script = """if True:
        import re, sys, pypdfium2
        from fusedvit import media
        peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
        before = peak()
        for page in media.members(sys.argv[1]):
            page.prepare(media.Preprocessing())
        print(peak() - before)
    """
    growth = int(subprocess.check_output([sys.executable, "-c", script, tmp_path / "scan.pdf"]))
    assert growth < (tmp_path / "scan.pdf").stat().st_size / 3


def test_tiff_pages_may_differ_and_thumbnails_are_not_pages():
    thumbnail = Image.new("RGB", (8, 8))
    thumbnail.encoderinfo = {"tiffinfo": {254: 1}}
    rest = [thumbnail, Image.fromarray(numbered(2, 96, 256)).convert("1"), Image.fromarray(numbered(3)).convert("P")]
    data = saved(numbered(1), "TIFF", save_all=True, append_images=rest)
    assert outcomes(data) == [("page 1", 1), ("page 2", 2), ("page 3", 3)]
    assert outcomes(saved(numbered(1), "TIFF", save_all=True, append_images=[thumbnail])) == [(None, 1)]


@pytest.mark.filterwarnings("ignore:.*EXIF")
def test_a_bad_tiff_page_is_named_and_the_rest_go_on():
    data = document("TIFF", 4)
    colour = b"\x06\x01\x03\0\x01\0\0\0\x02\0"  # the photometric tag
    first, second, *rest = data.split(colour)
    found = outcomes(colour.join([first, second + colour[:-2] + b"\x63\0" + rest[0], *rest[1:]]))
    assert found == [("page 1", 0), ("page 2", "image: page 2: unknown pixel mode"), ("page 3", 2), ("page 4", 3)]
    *whole, (name, message) = outcomes(data[: len(data) // 2])
    assert (whole[0], name) == (("page 1", 0), "page 3")
    assert message.startswith("image: page 3: ")


def test_a_phones_heic_is_upright_and_leaves_pillow_unchanged():
    pytest.importorskip("pillow_heif")
    pixels = seen(HEIC)
    assert pixels.shape == (96, 64, 3)
    assert pixels[16, 48].tolist() == pytest.approx([200, 40, 40], abs=3)
    assert pixels[16, 16].max() < 4
    assert "HEIF" not in Image.OPEN
    with pytest.raises(InputError, match=r"^image: "):
        seen(HEIC[:-100])
    start = HEIC.index(b"mdat") - 4
    with pytest.raises(InputError, match="truncated"):  # a longer file, of which the first 150 bytes of pixels came
        seen(HEIC[:start] + (1000).to_bytes(4, "big") + HEIC[start + 4 : start + 150] + bytes(850))


@pytest.mark.parametrize(
    ("module", "data", "advice"),
    [
        ("pypdfium2", b"%PDF-1.7", "pdf extra: pip install pypdfium2"),
        ("pillow_heif", HEIC, "heic extra: pip install pillow-heif"),
        ("pyarrow.parquet", b"PAR1", "parquet extra: pip install pyarrow"),
    ],
    ids=["pdf", "heic", "parquet"],
)
def test_a_missing_extra_is_named_with_its_install_command(monkeypatch, module, data, advice):
    monkeypatch.setitem(sys.modules, module, None)
    ((_, message),) = outcomes(data)
    assert message.endswith(advice)


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG"])
def test_an_animation_is_marked_as_cut_to_one_frame_or_taken_as_video(kind):
    as_video, data = NATIVE.override(animations_as_video=True), document(kind, 4, duration=500)
    first, whole = prepare_image(data, NATIVE), prepare_image(data, as_video)
    assert (numbers_in(first), first.is_first_frame, first.timestamps) == ([0], True, None)
    assert (numbers_in(whole), whole.is_first_frame, whole.timestamps) == ([0, 1, 2, 3], False, (0.25, 1.25))
    for settings in (NATIVE, as_video):
        still = prepare_image(document(kind, 1), settings)
        assert (still.is_first_frame, still.timestamps) == (False, None)
