"""An output folder belongs to one recipe."""

import shutil

import pytest

from fusedvit import media
from fusedvit.corpus import atomic
from fusedvit.corpus.naming import RECIPE
from tests.corpus.tools import RELEASED, contents, counts, picture, pictures, refusal, save_fixed_model, save_model
from tests.media.samples import write_video
from tests.support import toy


@pytest.mark.parametrize("record", ["kept", "deleted", "damaged"])
@pytest.mark.parametrize("change", [{"seed": 1}, {"config": toy(hidden_act="silu")}])
def test_another_model_is_refused_even_for_other_inputs(tmp_path, encode, out, change, record):
    encode(pictures(tmp_path / "in", 2), "--model", save_model(tmp_path / "m"))
    if record != "kept":
        (out / RECIPE).unlink() if record == "deleted" else (out / RECIPE).write_text("[")
    before = contents(out)
    line = refusal(encode(picture(tmp_path / "new.png"), "--model", save_model(tmp_path / "m", **change)))
    assert f"the model {tmp_path / 'm'}, whose weights or config differ" in line
    assert contents(out) == before


@pytest.mark.parametrize(
    ("option", "value", "named", "redone"),
    [
        ("--max-pixels", 4096, "max_pixels=16777216 (not 4096)", 2),
        ("--min-pixels", 65_536, "min_pixels=1024 (not 65536)", 2),
        ("--dtype", "float16", "(not float16)", 2),
        ("--fps", 1, "video fps=2.0 (not 1.0)", 1),
        ("--num-frames", 2, "video num_frames=None (not 2)", 1),
        ("--max-video-pixels", 8192, "video max_pixels=25165824 (not 8192)", 1),
    ],
)
def test_other_settings_need_overwrite_and_then_redo_what_they_bear_on(
    tmp_path, encode, out, option, value, named, redone
):
    files = picture(tmp_path / "a.png"), write_video(tmp_path / "b.mp4", 8)
    encode(*files)
    before = contents(out)
    assert named in refusal(encode(*files, option, value))
    assert contents(out) == before
    result = encode(*files, option, value, "--overwrite")
    assert (counts(result), result.stderr) == ((redone, 2 - redone, 0), "")
    assert counts(encode(*files, option, value)) == (0, 2, 0)
    assert "--overwrite" in refusal(encode(*files))


def test_what_overwriting_leaves_of_the_old_recipe_is_named_until_it_is_gone(tmp_path, encode, out):
    first, second = picture(tmp_path / "a.png"), picture(tmp_path / "b.png")
    encode(first, second)
    other = ["--max-pixels", 4096]
    warning = encode(first, *other, "--overwrite").stderr
    assert "1 in all" in warning
    assert "b.png.safetensors was made with max_pixels" in warning
    assert "b.png.safetensors was made with" in refusal(encode(first, *other))
    (out / "b.png.safetensors").unlink()
    assert counts(encode(first, second, *other)) == (1, 1, 0)


def test_an_output_of_another_recipe_that_was_copied_in_is_kept(tmp_path, encode, out):
    encode(picture(tmp_path / "a.png"))
    encode(picture(tmp_path / "b.png"), "--dtype", "float16", "-o", tmp_path / "other")
    shutil.copy(tmp_path / "other/b.png.safetensors", out)
    before = contents(out)
    assert "was made with dtype=float16" in encode(tmp_path / "b.png").stderr
    assert contents(out) == before


def test_an_output_folder_inside_another_keeps_its_own_recipe(tmp_path, encode, out):
    encode(picture(tmp_path / "a.png"), "-o", out / "half", "--dtype", "float16")
    assert counts(encode(tmp_path / "a.png")) == (1, 0, 0)


def test_of_two_first_runs_that_both_find_the_folder_empty_one_is_refused(tmp_path, encode, out, monkeypatch):
    source, rival = picture(tmp_path / "a.png"), tmp_path / "rival"
    encode(source, "-o", rival, "--dtype", "float16")

    def write(*arguments, original=atomic.write):
        shutil.copy(rival / RECIPE, out)
        original(*arguments)

    monkeypatch.setattr(atomic, "write", write)
    assert "dtype=float16" in refusal(encode(source))
    assert (contents(out), (out / RECIPE).read_text()) == ({}, (rival / RECIPE).read_text())


def test_a_run_stops_when_an_overwriting_run_takes_its_folder(tmp_path, encode, out, monkeypatch):
    source, rival = picture(tmp_path / "a.png"), tmp_path / "rival"
    encode(source, "-o", rival, "--dtype", "float16")

    def encode_prepared(*arguments, original=media.encode_prepared):
        shutil.copy(rival / RECIPE, out)
        return original(*arguments)

    monkeypatch.setattr(media, "encode_prepared", encode_prepared)
    assert "another run has taken" in refusal(encode(source))
    assert contents(out) == {}


def test_a_folder_of_version_0_1_resumes_and_belongs_to_its_recipe(tmp_path, encode, out):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    picture(tmp_path / "in/new.png")
    same = [tmp_path / "in", "--model", save_fixed_model(tmp_path / "fixed"), "--device", "cpu"]
    assert "the model fixed, whose weights" in refusal(encode(tmp_path / "in", "--device", "cpu"))
    assert "clip.mp4.safetensors was made with video fps=2.0" in refusal(encode(*same, "--fps", 1))
    assert counts(encode(*same)) == (1, 2, 0)
    assert contents(out).items() > contents(RELEASED / "out").items()
