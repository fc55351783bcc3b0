import math
import os
import subprocess
import sys
import types

import pytest
import torch

import fusedvit
from fusedvit import media
from tests.corpus.tools import CHECKOUT, COMMAND, contents, counts, invoke, picture, pictures, refusal, save_model
from tests.media.samples import write_video
from tests.support import toy


def test_files_hold_what_the_encoder_returns(tmp_path, encode, model, out):
    photo, clip = picture(tmp_path / "in/a/photo.jpg", size=(200, 300)), write_video(tmp_path / "in/clip.MP4", 60)
    result = encode(tmp_path / "in", "--max-pixels", 40_000, "--min-pixels", 2048, "--fps", 3, "--dtype", "bfloat16")
    assert (result.exit_code, counts(result), result.stderr) == (0, (2, 0, 0), "")
    assert "patches/s" in result.stdout
    encoder, settings = fusedvit.load(model, dtype="bfloat16"), {"max_pixels": 40_000, "min_pixels": 2048, "fps": 3}
    for name, given in {"a/photo.jpg": {"images": [photo]}, "clip.MP4": {"videos": [clip]}}.items():
        stored, expected = fusedvit.read_embeddings(out / f"{name}.safetensors"), encoder.encode(**given, **settings)
        torch.testing.assert_close(stored.embeds, expected.embeds.cpu(), rtol=0, atol=0)
        assert torch.equal(stored.grid_thw, expected.grid_thw)
        assert (stored.timestamps, stored.taps) == (expected.timestamps, 1)


def test_progress_goes_to_a_log_in_whole_lines(tmp_path, encode, monkeypatch):
    monkeypatch.setattr("fusedvit.corpus.progress.LOG_SECONDS", 0)
    lines = encode(pictures(tmp_path / "in", 2)).stderr.split("\n")
    assert [line.split(",")[0] for line in lines] == ["1 of 2: 1 encoded", "2 of 2: 2 encoded", ""]


def test_the_module_runs_as_a_program(tmp_path, model, out):
    command = [*COMMAND, "encode", picture(tmp_path / "a.png"), "--model", model, "-o", out]
    subprocess.run(command, check=True, cwd=CHECKOUT)
    assert list(contents(out)) == ["a.png.safetensors"]


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_an_output_does_not_depend_on_the_files_beside_it(tmp_path, encode, out, backend, monkeypatch):
    if backend == "triton":
        pytest.importorskip("triton")
    files = [picture(tmp_path / f"in/{n}.png", n, size) for n, size in enumerate([(32, 32), (64, 96), (32, 64)])]
    small = toy(depth=1, hidden_size=72, num_heads=1, deepstack_visual_indexes=())
    options = ["--backend", backend, "--model", save_model(tmp_path / "small", config=small)]
    sizes, original = [], media.encode_prepared
    monkeypatch.setattr(media, "encode_prepared", lambda t, items: sizes.append(len(items)) or original(t, items))
    assert f"{backend} backend" in encode(*files, *options).stdout
    assert sizes == ([3] if backend == "triton" else [1, 1, 1])
    for file in files:
        encode(file, *options, "-o", tmp_path / "alone")
    assert contents(out) == contents(tmp_path / "alone")


def test_broken_files_are_named_and_the_rest_go_on(tmp_path, encode, out):
    folder = pictures(tmp_path / "in", 4)
    (folder / "cut.jpg").write_bytes(picture(tmp_path / "whole.jpg").read_bytes()[:2000])
    (folder / "empty.mp4").touch()
    (folder / "dangling.png").symlink_to("nowhere")
    (folder / "self.png").symlink_to("self.png")
    (folder / "line\n\x1b[2Jbreak.png").write_text("text")
    os.mkfifo(folder / "pipe.png")
    result = encode(folder)
    assert (result.exit_code, counts(result), len(contents(out))) == (1, (4, 0, 6), 4)
    names = ["cut.jpg", "dangling.png", "empty.mp4", r"line\n\x1b[2Jbreak.png", "pipe.png", "self.png"]
    assert sorted(line.split(": ")[1] for line in result.stderr.splitlines()) == [str(folder / name) for name in names]


def test_a_file_too_large_for_the_device_does_not_take_its_batch_with_it(tmp_path, encode, out, monkeypatch):
    def small_device(tower, items, original=media.encode_prepared):
        if sum(item.patches for item in items) > 20:
            raise torch.OutOfMemoryError("out of memory")
        return original(tower, items)

    monkeypatch.setattr(media, "encode_prepared", small_device)
    monkeypatch.setattr(media, "batches", lambda items, *_: [list(items)])
    result = encode(picture(tmp_path / "large.png"), picture(tmp_path / "small.png", size=(32, 32)))
    assert result.stderr == f"Failed: {tmp_path / 'large.png'}: out of memory\n"
    assert list(contents(out)) == ["small.png.safetensors"]


@pytest.mark.parametrize(("owner", "step"), [(media.prepare, "_resize"), (torch.nn.functional, "layer_norm")])
def test_a_picture_too_large_for_the_hosts_memory_fails_alone(tmp_path, encode, out, monkeypatch, owner, step):
    original = getattr(owner, step)

    def greedy(values, *arguments, **options):
        if math.prod(values.shape) > 20_000:
            torch.empty(1 << 60, dtype=torch.uint8)  # PyTorch's own error
        return original(values, *arguments, **options)

    monkeypatch.setattr(owner, step, greedy)
    files = picture(tmp_path / "large.png", size=(300, 300)), picture(tmp_path / "small.png", size=(40, 40))
    result = encode(*files, "--device", "cpu")
    assert (counts(result), list(contents(out))) == ((1, 0, 1), ["small.png.safetensors"])
    assert "large.png" in result.stderr
    assert "memory" in result.stderr


def test_embeddings_that_overflow_are_not_stored(tmp_path, encode, model, out):
    encoder = fusedvit.load(model, dtype="float32")
    encoder.merger.linear_fc1.bias.fill_(60_000)
    encoder.save_pretrained(tmp_path / "loud")
    result = encode(picture(tmp_path / "a.png"), "--model", tmp_path / "loud", "--dtype", "float16")
    assert (result.exit_code, contents(out)) == (1, {})
    assert "a.png: its embeddings are not finite" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.png"], "missing.png: No such file"),
        ([""], "No such file"),
        (["--model", "./empty"], "config.json"),
        (["--device", "abacus"], "abacus"),
        (["--max-pixels", "0"], "max_pixels"),
        (["--fps", "nan"], "fps"),
        (["--dpi", "0"], "dpi"),
        (["--fps", "1", "--num-frames", "4"], "pass only one"),
        (["--root", "empty"], "not inside --root"),
        (["-o", "a.png"], "cannot create the folder a.png"),
        (["-o", ""], "cannot create the folder"),
    ],
)
def test_bad_input_is_refused_in_one_line(tmp_path, encode, out, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    os.mkdir("empty")
    assert cause in refusal(encode(picture(tmp_path / "a.png"), *arguments))
    assert not out.exists()


def test_a_folder_without_media_is_refused(tmp_path, encode):
    (tmp_path / "notes.txt").touch()
    assert "found no pictures or videos" in refusal(encode(tmp_path))


@pytest.mark.parametrize(
    ("address", "variable"), [("local", ""), ("", ""), ("auto", "local"), ("ray://127.0.0.1:10001", ""), ("head", "")]
)
def test_addresses_at_which_ray_would_start_a_cluster_never_reach_it(tmp_path, encode, monkeypatch, address, variable):
    monkeypatch.setitem(sys.modules, "ray", None)  # importing it fails
    monkeypatch.setenv("RAY_ADDRESS", variable)
    assert "ray start --head" in refusal(encode(picture(tmp_path / "a.png"), "--ray", address))


def test_without_ray_the_extra_is_named(tmp_path, encode, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert "ray[data]" in refusal(encode(picture(tmp_path / "a.png"), "--ray", "auto"))


@pytest.mark.parametrize(("ok", "status"), [(True, 0), (False, 1)])
def test_check_prints_the_report_and_exits_by_its_verdict(monkeypatch, ok, status):
    def check(model, **options):
        return types.SimpleNamespace(ok=ok, model=model, **options)

    monkeypatch.setitem(sys.modules, "fusedvit.check", types.SimpleNamespace(check=check))
    result = invoke("check", "--dtype", "float16")
    assert result.exit_code == status
    assert result.stdout == f"{check(None, device=None, dtype='float16', backend='auto')}\n"
