"""Documents and shards: one output for each page or member."""

import gzip
import os
import shutil
import sys
import tracemalloc

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fusedvit
from fusedvit import media
from fusedvit.corpus import naming, store
from fusedvit.corpus.job import Job, Worker
from fusedvit.corpus.sources import Sources
from tests.corpus.tools import RELEASED, contents, counts, picture, refusal, save_fixed_model
from tests.media.samples import document, write_video
from tests.media.test_shards import cell, parquet, png, tar

KINDS = {
    "a.pdf": lambda count: document("PDF", count),
    "a.tiff": lambda count: document("TIFF", count),
    "a.tar": lambda count: tar((f"{count - n}.png", png(n)) for n in range(count)),
    "a.tar.gz": lambda count: gzip.compress(KINDS["a.tar"](count), mtime=0),
    "a.parquet": lambda count: parquet({"image": [cell(n, f"{count - n}.png") for n in range(count)]}),
}


def put(path, data):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(data)
    return path


def outputs(folder):
    return sorted(folder.rglob("*.safetensors"))


@pytest.mark.parametrize("name", KINDS)
def test_outputs_sort_in_the_order_of_their_items(tmp_path, encode, model, out, name):
    source = put(tmp_path / "in" / name, KINDS[name](11))
    result = encode(source.parent, "--device", "cpu")
    assert (counts(result), result.stderr) == ((11, 0, 0), "")
    stored = [fusedvit.read_embeddings(path) for path in outputs(out)]
    assert [item.metadata["member"] for item in stored] == [member.name for member in media.members(source)]
    expected = fusedvit.load(model, "cpu").encode(source)
    torch.testing.assert_close(fusedvit.VisionOutput.join(stored).embeds, expected.embeds, rtol=1e-4, atol=1e-4)


def test_outputs_are_named_for_their_pages_and_members_even_beside_their_sources(tmp_path, encode):
    put(tmp_path / "a.pdf", document("PDF", 1))
    put(tmp_path / "one.tif", document("TIFF", 1))
    clip = write_video(tmp_path / "clip.mp4", 4).read_bytes()
    os.unlink(tmp_path / "clip.mp4")
    put(tmp_path / "s.tar", tar([("x/0.png", png(0)), ("x/0.txt", b"label"), ("x/0.png", png(1)), ("1.mp4", clip)]))
    put(tmp_path / "t.parquet", parquet({"image": [cell(0, "cat.png")]}))
    assert counts(encode(tmp_path, "-o", tmp_path)) == (6, 0, 0)
    assert [str(path.relative_to(tmp_path)).removesuffix(".safetensors") for path in outputs(tmp_path)] == [
        "a.pdf.items/page-00001",
        "one.tif",
        "s.tar.items/00000000-x_0.png",
        "s.tar.items/00000001-x_0.png",
        "s.tar.items/00000002-1.mp4",
        "t.parquet.items/00000000-row_0_image_cat.png",
    ]
    assert counts(encode(tmp_path, "-o", tmp_path)) == (0, 6, 0)


def test_a_document_without_a_suffix_is_read_when_named(tmp_path, encode):
    assert counts(encode(put(tmp_path / "download", document("PDF", 2)))) == (2, 0, 0)


def test_no_members_name_leads_out_of_its_folder(tmp_path, encode, out):
    names = ["../../up.png", f"{tmp_path}/root.png", "..\\..\\a.png", "写" * 300 + ".png", os.fsdecode(b"\xe9\n.png")]
    assert counts(encode(put(tmp_path / "s.tar", tar((name, png(0)) for name in names)))) == (5, 0, 0)
    assert {path.parent for path in outputs(tmp_path)} == {out / "s.tar.items"}
    assert [fusedvit.read_metadata(path)["member"] for path in outputs(out)] == [*names[:4], "\\xe9\n.png"]


@settings(derandomize=True, database=None, deadline=None)
@given(st.text(), st.integers(1, 100))
def test_a_members_output_is_one_short_file_name(text, repeats):
    name = naming.member_name(7, text * repeats)
    assert naming.MEMBER.fullmatch(name)
    assert not {*"/\\:\0"} & {*name}
    assert len(os.fsencode(name)) <= 255


def test_a_broken_member_is_named_and_the_rest_go_on(tmp_path, encode, out):
    shard = put(tmp_path / "s.tar", tar([("a.png", png(0)), ("bad.png", b"text"), ("c.png", png(2))]))
    result = encode(shard, put(tmp_path / "cut.pdf", document("PDF", 2)[:99]))
    assert (result.exit_code, counts(result)) == (1, (2, 0, 2))
    assert f"Failed: {shard}: bad.png: not a picture" in result.stderr
    assert f"Failed: {tmp_path}/cut.pdf: not a complete PDF" in result.stderr
    assert counts(encode(shard)) == (0, 2, 1)


def test_a_missing_extra_is_named(tmp_path, encode, monkeypatch):
    source = put(tmp_path / "a.pdf", document("PDF", 1))
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    assert "pip install pypdfium2" in encode(source).stderr


def test_a_shard_without_pictures_is_a_failure_only_when_named(tmp_path, encode):
    others = put(tmp_path / "in/labels.parquet", parquet({"y": [1]})), put(tmp_path / "in/a.tar", tar([("a.txt", b"")]))
    assert "found no pictures" in refusal(encode(tmp_path / "in"))
    result = encode(picture(tmp_path / "in/a.png").parent)
    assert (result.exit_code, counts(result)) == (0, (1, 0, 0))
    assert "2 other files ignored" in result.stdout
    assert counts(encode(*others)) == (0, 0, 2)


@pytest.mark.parametrize("name", KINDS)
def test_a_run_goes_on_inside_a_file_without_hashing_it_again(tmp_path, encode, out, monkeypatch, name):
    encode(source := put(tmp_path / name, KINDS[name](5)))
    whole = contents(out)
    outputs(out)[4].unlink(), outputs(out)[1].write_bytes(b"cut")
    monkeypatch.delattr(store, "_file_sha256")
    assert counts(encode(source)) == (2, 3, 0)
    assert contents(out) == whole


@pytest.mark.parametrize(
    ("name", "before", "after"), [("a.pdf", 3, 2), ("a.tar", 3, 2), ("a.tiff", 3, 1), ("a.tiff", 1, 2)]
)
def test_a_changed_file_leaves_no_output_of_its_earlier_content(tmp_path, encode, out, name, before, after):
    encode(put(tmp_path / name, KINDS[name](before)))
    put(out / f"{name}.items/notes.txt", b"mine")
    assert counts(encode(put(tmp_path / name, KINDS[name](after)))) == (after, 0, 0)
    encode(tmp_path / name, "-o", tmp_path / "clean")
    assert contents(out) == contents(tmp_path / "clean") | {f"{name}.items/notes.txt": b"mine"}


def test_pages_outlive_a_source_that_is_moved_ruined_or_mistaken_for_another(tmp_path, encode, out):
    encode(source := put(tmp_path / "in/a.pdf", document("PDF", 3)))
    whole = contents(out)
    assert counts(encode(shutil.copytree(source.parent, tmp_path / "moved"))) == (0, 3, 0)
    assert counts(encode(put(source, b"%PDF-"))) == (0, 0, 1)
    assert "a different file" in encode(other := put(tmp_path / "other/a.pdf", document("PDF", 2))).stderr
    assert contents(out) == whole
    assert (counts(encode(other, "--overwrite")), len(outputs(out))) == ((2, 0, 0), 2)


def test_pages_that_another_run_writes_meanwhile_are_not_deleted(tmp_path, encode, out, monkeypatch):
    encode(put(tmp_path / "a/x.pdf", document("PDF", 3)), "-o", tmp_path / "rival")

    def sha256(path, original=store._file_sha256):
        shutil.copytree(tmp_path / "rival", out, dirs_exist_ok=True)
        return original(path)

    monkeypatch.setattr(store, "_file_sha256", sha256)
    assert "a different file" in encode(put(tmp_path / "b/x.pdf", document("PDF", 2))).stderr
    assert contents(out) == contents(tmp_path / "rival")


def test_dpi_bears_on_pdf_pages_alone(tmp_path, encode, out):
    pdf, tiff = document("PDF", 1), document("TIFF", 2)
    put(tmp_path / "in/a.pdf", pdf), put(tmp_path / "in/b.tif", tiff)
    encode(put(tmp_path / "in/c.tar", tar([("a.PDF", pdf), ("b.tif", tiff)])).parent)
    assert "dpi=144.0 (not 288.0)" in refusal(encode(tmp_path / "in", "--dpi", 288))
    assert counts(encode(tmp_path / "in", "--dpi", 288, "--overwrite")) == (2, 4, 0)
    assert fusedvit.read_embeddings(outputs(out)[0]).grid_thw.tolist() == [[1, 8, 16]]


def test_an_animation_is_counted_as_one_frame_or_taken_as_video(tmp_path, encode, out):
    gif = put(tmp_path / "in/a.gif", document("GIF", 8))
    put(tmp_path / "in/b.tar", tar([("a.gif", gif.read_bytes())])), picture(tmp_path / "in/still.gif")
    assert "2 animations read as one frame" in encode(gif.parent).stdout
    assert "animations_as_video=False" in refusal(encode(gif.parent, "--animations-as-video"))
    result = encode(gif.parent, "--animations-as-video", "--overwrite")
    assert (counts(result), "one frame" in result.stdout) == ((2, 1, 0), False)
    assert [fusedvit.read_embeddings(path).grid_thw[0, 0] for path in outputs(out)] == [2, 2, 1]
    assert counts(encode(gif.parent, "--animations-as-video")) == (0, 3, 0)
    assert counts(encode(gif.parent, "--overwrite")) == (2, 1, 0)


def test_an_output_of_version_0_1_may_be_an_animations_first_frame(tmp_path, encode, out):
    released = (RELEASED / "out/photos/cat.jpg.safetensors").read_bytes()
    put(out / "cat.gif.safetensors", released.replace(b"cat.jpg", b"cat.gif"))
    same = [picture(tmp_path / "a.png"), "--model", save_fixed_model(tmp_path / "fixed"), "--device", "cpu"]
    assert "cat.gif.safetensors was made with animations_as" in refusal(encode(*same, "--animations-as-video"))
    assert counts(encode(*same)) == (1, 0, 0)


def test_memory_does_not_grow_with_a_shards_length(tmp_path, model, out, monkeypatch):
    def peak(count):
        shard = put(tmp_path / f"{count}.tar", tar((f"{n}.png", png(0) + bytes(200_000)) for n in range(count)))
        tracemalloc.start()
        worker.run(Sources([str(shard)]), lambda _: None)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert len(outputs(out / f"{count}.tar.items")) == count
        return most

    monkeypatch.setattr("fusedvit.media.pipeline.MAX_WORKERS", 1)
    worker = Worker(Job(str(model), str(out), device="cpu"))
    assert peak(20) + 20 * 200_000 > peak(100)
