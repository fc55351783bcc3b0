import os
import shutil
import tracemalloc

import pytest
import torch
from safetensors.torch import save_file

from fusedvit import media
from fusedvit.corpus.job import Job, Worker
from fusedvit.corpus.outcome import Skipped
from fusedvit.corpus.sources import Sources
from tests.corpus.tools import contents, counts, picture, pictures


def test_a_second_run_reads_no_source_and_writes_nothing(tmp_path, encode, out, monkeypatch):
    encode(pictures(tmp_path / "in", 5))
    before = {path: path.stat().st_ctime_ns for path in out.rglob("*")}
    monkeypatch.delattr("fusedvit.corpus.store._file_sha256")
    monkeypatch.delattr(media, "prepare_image")
    result = encode(tmp_path / "in")
    assert (result.exit_code, counts(result)) == (0, (0, 5, 0))
    assert {path: path.stat().st_ctime_ns for path in out.rglob("*")} == before


def test_a_changed_source_is_redone_even_with_its_old_size_and_time(tmp_path, encode, out):
    first, _ = picture(tmp_path / "in/a.bmp"), picture(tmp_path / "in/b.bmp")
    before = first.stat()
    encode(first.parent)
    os.utime(picture(first, seed=1), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert first.stat().st_size == before.st_size
    assert counts(encode(first.parent)) == (1, 1, 0)
    encode(first.parent, "-o", tmp_path / "clean")
    assert contents(out) == contents(tmp_path / "clean")


def test_a_source_that_changes_while_it_is_encoded_is_not_stored(tmp_path, encode, out, monkeypatch):
    source, original = picture(tmp_path / "a.png"), media.prepare_image
    monkeypatch.setattr(
        media, "prepare_image", lambda _, settings, pin: original(picture(source, 1, (32, 32)), settings)
    )
    assert "a.png: it changed while" in encode(source).stderr
    assert contents(out) == {}


def test_copying_the_corpus_the_outputs_or_the_model_redoes_nothing(tmp_path, encode, model, out):
    encode(pictures(tmp_path / "in", 3))
    corpus, outputs, weights = (shutil.copytree(x, tmp_path / f"{x.name}2") for x in (tmp_path / "in", out, model))
    assert counts(encode(corpus, "-o", outputs, "--model", weights)) == (0, 3, 0)


@pytest.mark.parametrize("keep", [0, 5, 100, -1])
def test_a_damaged_output_is_redone(tmp_path, encode, out, keep):
    encode(picture(tmp_path / "a.png"))
    whole = contents(out)
    (out / "a.png.safetensors").write_bytes(whole["a.png.safetensors"][:keep])
    assert counts(encode(tmp_path / "a.png")) == (1, 0, 0)
    assert contents(out) == whole


def test_an_output_with_zeroed_data_is_redone_on_request(tmp_path, encode, out):
    encode(picture(tmp_path / "in/a.png"), picture(tmp_path / "in/b.png"))
    whole = contents(out)
    (out / "a.png.safetensors").write_bytes(whole["a.png.safetensors"][:-512] + bytes(512))
    assert counts(encode(tmp_path / "in", "--verify")) == (1, 1, 0)
    assert contents(out) == whole


def test_another_sources_output_is_replaced_only_on_request(tmp_path, encode, out):
    encode(picture(tmp_path / "train/x.png"))
    first = contents(out)
    shutil.rmtree(tmp_path / "train")
    result = encode(picture(tmp_path / "test/x.png", seed=1))
    assert (result.exit_code, contents(out)) == (1, first)
    assert "holds the embeddings of a different file" in result.stderr
    assert counts(encode(tmp_path / "test", "--overwrite")) == (1, 0, 0)
    assert contents(out) != first


def test_a_safetensors_file_that_is_not_ours_is_kept(tmp_path, encode, out):
    out.mkdir()
    save_file({"latents": torch.ones(4)}, out / "x.png.safetensors")
    theirs = contents(out)
    assert "not written by fusedvit" in encode(picture(tmp_path / "x.png")).stderr
    assert contents(out) == theirs


def test_a_name_that_another_run_takes_meanwhile_is_not_taken_back(tmp_path, encode, out, monkeypatch):
    encode(picture(tmp_path / "a/x.png"), "-o", tmp_path / "rival")

    def prepare(*arguments, original=media.prepare_image, **options):
        shutil.copy(tmp_path / "rival/x.png.safetensors", out)
        return original(*arguments, **options)

    monkeypatch.setattr(media, "prepare_image", prepare)
    assert "a different file" in encode(picture(tmp_path / "b/x.png", seed=1)).stderr
    assert contents(out) == contents(tmp_path / "rival")


def test_resuming_keeps_nothing_per_file(tmp_path, encode, model, out, monkeypatch):
    # Each thread holds a buffer while it hashes, so with several the peak depends on how many happen to overlap.
    monkeypatch.setattr(
        media, "prefetch", lambda function, items, *_, original=media.prefetch: original(function, items, 1)
    )

    def peak(count):
        folder, skipped = tmp_path / str(count), iter(range(count + 1))
        folder.mkdir()
        for n in range(count):
            os.link(source, folder / f"{n}.png")
            os.link(out / "a.png.safetensors", out / f"{count}/{n}.png.safetensors")
        tracemalloc.start()
        worker.run(Sources([str(folder)], str(tmp_path)), lambda outcome: outcome == Skipped() and next(skipped))
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert next(skipped) == count
        return most

    encode(source := picture(tmp_path / "a.png"))
    (out / "300").mkdir(), (out / "6000").mkdir()
    worker = Worker(Job(str(model), str(out)))
    assert peak(6000) < peak(300) + 6000 * 50  # one name is more than 50 bytes
