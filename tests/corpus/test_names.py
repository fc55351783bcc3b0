import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open

import fusedvit
from fusedvit.corpus.naming import output_name
from tests.corpus.tools import contents, counts, picture


def names(folder):
    return sorted(name.removesuffix(".safetensors") for name in contents(folder))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["a"], ["x.jpg", "x.png"]),
        (["a/x.png"], ["x.png"]),
        (["a", "b/"], ["a/x.jpg", "a/x.png", "b/deep/x.png", "b/x.png"]),
        (["a/x.png", "b/x.png"], ["a/x.png", "b/x.png"]),
        (["b", "./b", "b/deep", "b/x.png"], ["deep/x.png", "x.png"]),
        (["a", "--root", "."], ["a/x.jpg", "a/x.png"]),
        (["link/../x.png", "--root", "."], ["b/x.png"]),
    ],
)
def test_each_file_is_encoded_once_under_its_own_name(tmp_path, encode, out, monkeypatch, arguments, expected):
    for seed, name in enumerate(["a/x.png", "a/x.jpg", "b/x.png", "b/deep/x.png"]):
        picture(tmp_path / name, seed)
    (tmp_path / "link").symlink_to("b/deep")
    monkeypatch.chdir(tmp_path)
    assert counts(encode(*arguments)) == (len(expected), 0, 0)
    assert names(out) == expected


def test_long_and_undecodable_names_work(tmp_path, encode, out):
    stems = ["x" * 250 + "a", "x" * 250 + "b", "写" * 83, os.fsdecode(b"caf\xe9"), os.fsdecode(b"caf\xe8"), '"}\\\n']
    for seed, stem in enumerate(stems):
        picture(tmp_path / "in" / f"{stem}.png", seed)
    assert counts(encode(tmp_path / "in")) == (6, 0, 0)
    assert counts(encode(tmp_path / "in")) == (0, 6, 0)
    assert len({fusedvit.read_embeddings(path).embeds.sum().item() for path in out.glob("*.safetensors")}) == 6
    sources = {safe_open(path, "np").metadata()["source"] for path in out.glob("*.safetensors")}
    assert {f"{stems[0]}.png", r"caf\xe9.png", '"}\\\n.png'} < sources


@settings(derandomize=True, database=None, deadline=None)
@given(st.binary(min_size=235, max_size=255).map(lambda raw: raw.replace(b"/", b"_")))
def test_a_shortened_name_fits_and_no_input_can_take_it(raw):
    name = os.fsdecode(raw)
    stem = output_name(name).removesuffix(".safetensors")
    assert len(os.fsencode(output_name(name))) <= 255
    assert stem == name or output_name(stem) != output_name(name)


def test_links_are_followed_but_not_round_a_loop(tmp_path, encode, out):
    picture(tmp_path / "in/sub/a.png")
    (tmp_path / "in/sub/loop").symlink_to("..")
    (tmp_path / "in/more").symlink_to(picture(tmp_path / "elsewhere/b.png").parent)
    (tmp_path / "in/c.png").symlink_to(tmp_path / "elsewhere/b.png")
    assert encode(tmp_path / "in").exit_code == 0
    assert names(out) == ["c.png", "more/b.png", "sub/a.png"]


@pytest.mark.parametrize("inside", [".", "embeddings", "sub"])
def test_the_output_folder_may_lie_in_an_input(tmp_path, encode, inside):
    picture(tmp_path / "a.png"), picture(tmp_path / "sub/b.png")
    assert counts(encode(tmp_path, "-o", tmp_path / inside)) == (2, 0, 0)
    again = encode(tmp_path, "-o", tmp_path / inside)
    assert counts(again) == (0, 2, 0)
    assert "ignored" not in again.stdout


def test_other_files_in_a_folder_are_counted_but_a_named_one_is_tried(tmp_path, encode, out):
    folder = picture(tmp_path / "in/.hidden.PNG").parent
    picture(folder / "scan.png").rename(folder / "scan")
    (folder / "._a.png").write_text("Finder's attributes")
    (folder / "labels.csv").touch()
    result = encode(folder, folder / "scan")
    assert (result.exit_code, names(out)) == (0, [".hidden.PNG", "scan"])
    assert "2 other files ignored" in result.stdout


def test_an_unreadable_folder_is_a_failure(tmp_path, encode, monkeypatch):
    def scandir(path, original=os.scandir):  # permissions do not stop root
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied")
        return original(path)

    picture(tmp_path / "in/a.png"), picture(tmp_path / "in/locked/b.png")
    monkeypatch.setattr(os, "scandir", scandir)
    result = encode(tmp_path / "in")
    assert (counts(result), result.stderr) == ((1, 0, 1), f"Failed: {tmp_path}/in/locked: Permission denied\n")


@pytest.mark.parametrize("link", ["in/up", "in/sub/up", "elsewhere/deep/up"])
@pytest.mark.parametrize("target", ["..", "../.."])
def test_a_link_to_a_parent_does_not_lead_into_its_other_folders(tmp_path, encode, out, link, target):
    for name in ["in/sub/a.png", "private/b.png", "elsewhere/private/c.png", "elsewhere/deep/d.png"]:
        picture(tmp_path / name)
    (tmp_path / "in/more").symlink_to("../elsewhere/deep")
    (tmp_path / link).symlink_to(target)
    assert "1 hidden folders or links to a parent ignored" in encode(tmp_path / "in").stdout
    assert names(out) == ["more/d.png", "sub/a.png"]


def test_hidden_folders_are_passed_over_unless_named(tmp_path, encode, out):
    for name in [".Trash-1000/files", "sub/.ipynb_checkpoints", "$RECYCLE.BIN", "sub/@eaDir", ".wanted/sub", "sub"]:
        picture(tmp_path / ".in" / name / "a.png")
    assert "4 hidden folders" in encode(tmp_path / ".in", tmp_path / ".in/.wanted").stdout
    assert names(out) == [".wanted/sub/a.png", "sub/a.png"]
