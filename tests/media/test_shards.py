"""tar, WebDataset and Parquet."""

import bz2
import gzip
import io
import json
import lzma
import os
import re
import sys
import tarfile
import tracemalloc
from pathlib import Path

import pytest
import torch

import fusedvit
from fusedvit import InputError
from fusedvit.media import containers, count_members, members, prepare_image, shards
from fusedvit.vit.synthetic import randomize
from tests.media.samples import NATIVE, THREE, document, numbered, numbers_in, outcomes, png, tar, write_video
from tests.support import TOY


def parquet(columns, metadata=None, **options):
    arrow, writer = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    file = io.BytesIO()
    writer.write_table(arrow.table(columns, metadata=metadata), file, **options)
    return file.getvalue()


def cell(number, path=None):
    return {"bytes": png(number), "path": path}


class Pipe(io.RawIOBase):
    """Cannot seek, and gives little at a time."""

    def __init__(self, data):
        self.data = io.BytesIO(data)

    def readable(self):
        return True

    def readinto(self, buffer):
        return self.data.readinto(memoryview(buffer)[:200])


class Counted(io.BytesIO):
    given = 0

    def read(self, size=-1):
        data = super().read(size)
        self.given += len(data)
        return data


@pytest.mark.parametrize("compress", [bytes, gzip.compress, bz2.compress, lzma.compress])
def test_a_webdataset_shard_gives_its_pictures_in_order_from_any_source(tmp_path, compress):
    long = "é/" + "x" * 200 + ".PNG"
    files = [("b.png", png(1)), ("b.json", b"{}"), ("._b.png", b"junk"), (long, png(2)), ("../../b.png", png(3))]
    (path := tmp_path / "shard").write_bytes(data := compress(tar(files)))
    for source in (path, data, io.BytesIO(data), Pipe(data)):
        assert outcomes(source) == [("b.png", 1), (long, 2), ("../../b.png", 3)]
    assert count_members(path) == 3
    assert os.listdir(tmp_path) == ["shard"]


def test_archives_joined_end_to_end_are_read_whole():
    parts = [tar([file]) for file in THREE]
    for data in (b"".join(parts), b"".join(map(gzip.compress, parts))):
        assert [number for _, number in outcomes(Pipe(data))] == [0, 1, 2]


def test_a_broken_member_is_named_and_the_rest_go_on(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "MAX_MEMBER_BYTES", 5000)
    files = [("a.jpg", b"text"), ("b.jpg", "0.png"), ("c.png", bytes(5001)), ("d.tif", b"II*\0"), *THREE]
    (path := tmp_path / "s.tar").write_bytes(tar(files))
    found = outcomes(path)
    assert [number for _, number in found[4:]] == [0, 1, 2]
    for (name, message), cause in zip(found, ["not a picture", "it is a link", "its 5,001 bytes", ""], strict=False):
        assert message.startswith(f"{path}: {name}: {cause}")


@pytest.mark.parametrize("wrap", [bytes, Pipe])
def test_a_damaged_header_is_reported_and_the_rest_go_on(wrap):
    data = tar(THREE)
    place = data.index(b"1.png")
    found = outcomes(wrap(data.replace(b"1.png", b"?.png")))
    assert found == [("0.png", 0), (f"byte {place}", f"image: byte {place}: its header is damaged"), ("2.png", 2)]


@pytest.mark.parametrize("wrap", [bytes, Pipe, gzip.compress])
@pytest.mark.parametrize("into", [0, 100, 600], ids=["between members", "in a header", "in a picture"])
def test_a_cut_shard_gives_what_it_has_and_then_a_fault(wrap, into):
    data = tar(THREE)
    found = outcomes(wrap(data[: data.index(b"2.png") + into]))
    assert found[:2] == [("0.png", 0), ("1.png", 1)]
    assert found[-1][0] == "the rest"


def test_a_shard_with_no_pictures_or_too_many_says_so(monkeypatch):
    assert outcomes(tar([("a.txt", b"text")])) == [(None, "image: it holds no pictures")]
    monkeypatch.setattr(containers, "MAX_MEMBERS", 2)
    assert outcomes(tar(THREE))[2:] == [("the rest", "image: the rest: it has more members than the limit of 2")]


def test_documents_in_a_shard_give_their_pages(monkeypatch):
    data = tar([("a.pdf", document("PDF", 2)), ("b.tif", document("TIFF", 1)), ("c.tif", document("TIFF", 2))])
    names = ["a.pdf page 1", "a.pdf page 2", "b.tif", "c.tif page 1", "c.tif page 2"]
    assert outcomes(data) == list(zip(names, [0, 1, 0, 0, 1], strict=True))
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    assert outcomes(data) == [(None, "image: reading PDF needs the pdf extra: pip install pypdfium2")]


def test_a_video_in_a_shard_is_a_video(tmp_path):
    (member,) = members(tar([("a.mp4", write_video(tmp_path / "a.mp4", 4).read_bytes())]))
    assert member.is_video
    assert numbers_in(member.prepare(NATIVE)) == [0, 1, 2, 3]


def test_a_member_of_the_callers_own_streamed_tar_is_a_picture():
    with tarfile.open(fileobj=Pipe(tar(THREE)), mode="r|") as archive:
        files = map(archive.extractfile, archive)
        assert numbers_in(prepare_image(next(files), NATIVE)) == [0]
        assert [outcomes(file) for file in files] == [[(None, 1)], [(None, 2)]]


@pytest.mark.parametrize("kind", ["tar", "parquet"])
def test_skipped_members_keep_their_numbers_and_are_not_read(kind):
    files = [png(number) + os.urandom(100_000) for number in range(40)]
    if kind == "tar":
        file = Counted(tar((f"{number}.png", data) for number, data in enumerate(files)))
    else:
        file = Counted(parquet({"image": [{"bytes": data, "path": None} for data in files]}, row_group_size=4))
    left = list(members(file, skip=lambda number, name: number < 37))
    assert [(member.number, *numbers_in(member.prepare(NATIVE))) for member in left] == [(37, 37), (38, 38), (39, 39)]
    assert file.given < 8 * 100_000


def test_memory_does_not_grow_with_a_tar():
    def peak(count):
        file = io.BytesIO(tar((f"{number}.png", b"x") for number in range(count)))
        tracemalloc.start()
        try:
            assert sum(1 for _ in members(file)) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(1000) < 2 * peak(100)


def test_memory_does_not_grow_with_a_row_group(tmp_path):
    arrow = pytest.importorskip("pyarrow")
    cells = [{"bytes": os.urandom(50_000), "path": None} for _ in range(1000)]
    (path := tmp_path / "a.parquet").write_bytes(parquet({"image": cells}, write_batch_size=10))
    before = arrow.total_allocated_bytes()
    tracemalloc.start()
    try:
        peak = max(arrow.total_allocated_bytes() - before + tracemalloc.get_traced_memory()[0] for _ in members(path))
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 4


def test_parquet_gives_each_picture_of_each_image_column_row_by_row():
    columns = {
        "text": ["a", "b", "c"],
        "image.png": [cell(0, "cat.png"), None, {"bytes": None, "path": "dog.png"}],
        "audio": [{"bytes": b"RIFF", "path": "a.wav"}] * 3,
        "pages": [[cell(1), None, cell(2)], [], [cell(3)]],
    }
    features = {"audio": {"_type": "Audio"}, "pages": {"feature": {"_type": "Image"}, "_type": "List"}}
    data = parquet(columns, {"huggingface": json.dumps({"info": {"features": features}})}, row_group_size=2)
    missing = "row 2 image.png dog.png"
    for source in (data, Pipe(data)):
        assert outcomes(source) == [
            ("row 0 image.png cat.png", 0),
            ("row 0 pages[0]", 1),
            ("row 0 pages[2]", 2),
            (missing, f"image: {missing}: it holds no bytes, and a path in a table is not followed"),
            ("row 2 pages[0]", 3),
        ]


def test_a_parquet_column_of_plain_bytes_counts_by_its_name():
    data = parquet({"hash": [b"1"] * 40, "jpg": [png(number) for number in range(40)]})
    assert outcomes(data) == [(f"row {number} jpg", number) for number in range(40)]
    assert outcomes(parquet({"hash": [b"1"]})) == [(None, "image: it has no image column among hash")]


def test_a_damaged_row_group_loses_only_its_own_pictures():
    cells = [cell(number) for number in range(6)]
    data = parquet({"image": cells}, row_group_size=2, compression="none", write_page_checksum=True)
    found = [number for _, number in outcomes(data.replace(png(2), bytes(len(png(2)))))]
    assert found[:2] + found[4:] == [0, 1, 4, 5]
    assert [message[:20] for message in found[2:4]] == ["image: row 2 image: ", "image: row 3 image: "]
    assert [name for name, _ in outcomes(data[:-10])] == [None]


def test_the_examples_of_the_manual_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, data in {"photo.jpg": png(0), "report.pdf": document("PDF", 2), "shard-000.tar": tar(THREE)}.items():
        Path(name).write_bytes(data)
    write_video("clip.mp4", 4)
    encoder = fusedvit.Encoder(TOY, NATIVE, backend="torch")
    names = {"encoder": encoder, "pil_image": numbered(1), "paths": ["photo.jpg"]}
    manual = (Path(__file__).parents[2] / "docs/media.md").read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)), names)
    assert (len(names["pages"]), names["errors"], names["name"]) == (2, [], "2.png")


def test_encode_takes_containers_among_pictures_and_can_go_on_past_a_broken_member():
    encoder = fusedvit.Encoder(TOY, NATIVE, backend="torch").requires_grad_(False)
    randomize(encoder)
    images = [document("TIFF", 2), png(7), tar([THREE[0], ("bad.jpg", b""), THREE[2]])]
    with pytest.raises(InputError, match=r"^images\[2\]: bad\.jpg: not a picture"):
        encoder.encode(images)
    errors = []
    output = encoder.encode(images, on_error=errors.append)
    assert torch.equal(output.embeds, encoder.encode([numbered(number) for number in (0, 1, 7, 0, 2)]).embeds)
    assert [str(error)[:18] for error in errors] == ["images[2]: bad.jpg"]
    assert encoder.encode(document("GIF", 4), animations_as_video=True).grid_thw.tolist() == [[2, 4, 8]]
    assert encoder.encode(document("PDF", 2), dpi=72).grid_thw.tolist() == [[1, 2, 4]] * 2
