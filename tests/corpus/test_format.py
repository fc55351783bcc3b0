import dataclasses
import json
import os
import stat

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import fusedvit
from fusedvit import InputError, VisionOutput
from tests.corpus.tools import RELEASED, contents, picture, save_fixed_model
from tests.support import DTYPES


def stored(path, dtype=torch.float32, timestamps=None):
    embeds = torch.randn(6, 14, generator=torch.Generator().manual_seed(0)).to(dtype)
    output = VisionOutput(embeds, None, torch.tensor([[3, 2, 4]]), 1, timestamps)
    fusedvit.write_embeddings(path, output)
    return output


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
@pytest.mark.parametrize("timestamps", [None, ((0.1, 1.25, 7200.05),)])
def test_a_file_reads_back_exactly_here_and_in_safetensors(tmp_path, dtype, timestamps):
    output = stored(tmp_path / "f", dtype, timestamps)
    back, plain = fusedvit.read_embeddings(tmp_path / "f"), load_file(tmp_path / "f")
    assert set(plain) == {"embeds", "grid_thw"} | ({"timestamps"} if timestamps else set())
    for embeds, grid in [(back.embeds, back.grid_thw), (plain["embeds"], plain["grid_thw"])]:
        torch.testing.assert_close((embeds, grid), (output.embeds, output.grid_thw), rtol=0, atol=0)
    assert torch.equal(back.deepstack_features[0], output.embeds[:, 7:])
    assert back.timestamps == timestamps


def test_a_file_reads_as_vllm_input(tmp_path):
    output = stored(tmp_path / "image")
    stored(tmp_path / "video", timestamps=((0.5, 1.5, 2.5),))
    times = torch.tensor([[0.5, 1.5, 2.5]], dtype=torch.float64)
    for kind, more in [("image", {}), ("video", {"timestamps": times})]:
        expected = {kind: {f"{kind}_embeds": output.embeds, f"{kind}_grid_thw": output.grid_thw, **more}}
        torch.testing.assert_close(fusedvit.read_for_vllm(tmp_path / kind), expected, rtol=0, atol=0)


def test_the_header_names_version_model_and_settings(tmp_path, encode, model, out):
    encode(picture(tmp_path / "a.png"), "--max-pixels", 4096, "--dtype", "float16")
    metadata = safe_open(out / "a.png.safetensors", "pt").metadata()
    assert (metadata["format_version"], metadata["model"], metadata["source"]) == ("1", str(model), "a.png")
    assert json.loads(metadata["settings"]).items() >= {"max_pixels": 4096, "dtype": "float16"}.items()
    assert str(tmp_path) not in str(metadata)


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o077, 0o600)])
def test_permissions_follow_the_umask(tmp_path, encode, out, umask, mode):
    before = os.umask(umask)
    try:
        encode(picture(tmp_path / "a.png"))
    finally:
        os.umask(before)
    assert stat.S_IMODE((out / "a.png.safetensors").stat().st_mode) == mode


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.unlink(), "No such file"),
        (lambda path: path.write_bytes(b""), "cut short"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "cut short"),
        (lambda path: path.write_bytes(b"\xff" * 64), "not a safetensors file"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b'version":"1', b'version":"3')), "format version 3"),
        (lambda path: path.write_bytes(path.read_bytes()[:-64] + bytes(64)), "checksum"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"[6,14]", b"[12,7]")), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"[6,14]", b"[7,14]")), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b'"taps":"1', b'"taps":"x')), "damaged"),
        (lambda path: save_file({"weight": torch.ones(1)}, path), "not written by fusedvit"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_by_name(tmp_path, spoil, cause):
    stored(tmp_path / "spoilt")
    spoil(tmp_path / "spoilt")
    with pytest.raises(InputError, match=f"spoilt.*{cause}"):
        fusedvit.read_embeddings(tmp_path / "spoilt")


def test_the_readers_say_which_model_made_a_file(tmp_path, encode, model, out):
    encode(picture(tmp_path / "a.png"), picture(tmp_path / "b.png"))
    first, second = map(fusedvit.read_embeddings, sorted(out.glob("*.safetensors")))
    assert first.metadata == fusedvit.read_metadata(out / "a.png.safetensors")
    assert (first.metadata["model"], first.split()[0].metadata["source"]) == (str(model), "a.png")
    both = VisionOutput.join([first, second]).metadata
    assert (both["model"], "source" in both) == (str(model), False)


def test_the_files_of_version_0_1_open(tmp_path):
    encoder = fusedvit.load(save_fixed_model(tmp_path), "cpu")
    photo, clip = (fusedvit.read_embeddings(RELEASED / f"out/{x}.safetensors") for x in ("photos/cat.jpg", "clip.mp4"))
    torch.testing.assert_close(photo.embeds, encoder.encode(RELEASED / "in/photos/cat.jpg").embeds)
    assert (photo.metadata["model"], clip.grid_thw[0, 0], len(clip.timestamps[0])) == ("fixed", 2, 2)


def test_a_zeroed_file_of_version_0_1_is_refused_without_a_checksum(tmp_path):
    data = (RELEASED / "out/photos/cat.jpg.safetensors").read_bytes()
    (tmp_path / "f").write_bytes(data[: 8 + int.from_bytes(data[:8], "little")].ljust(len(data), b"\0"))
    with pytest.raises(InputError, match="damaged"):
        fusedvit.read_embeddings(tmp_path / "f")


def mixed():
    """A short video, a picture and a longer video."""
    grid = torch.tensor([[1, 2, 2], [1, 2, 4], [2, 2, 2]])
    return VisionOutput(torch.arange(30.0).view(5, 6), torch.ones(20, 3), grid, 1, ((0.5,), None, (0.0, 2.0)))


def test_an_output_of_several_items_is_stored_whole(tmp_path):
    output = dataclasses.replace(mixed(), embeds=mixed().embeds.T.contiguous().requires_grad_().T)
    fusedvit.write_embeddings(tmp_path / "new/f", output, {"model": "mine", "taps": "7"})
    back = fusedvit.read_embeddings(tmp_path / "new/f")
    torch.testing.assert_close((back.embeds, back.grid_thw), (output.embeds, output.grid_thw), rtol=0, atol=0)
    assert (back.timestamps, back.taps, back.metadata["model"]) == (output.timestamps, 1, "mine")
    assert back.metadata["format_version"] == "2"  # version 0.1.0 would take the padding for times


def test_an_item_is_stored_without_its_batch(tmp_path):
    fusedvit.write_embeddings(tmp_path / "f", mixed().split()[1])
    plain = {name: tensor.tolist() for name, tensor in load_file(tmp_path / "f").items()}
    assert plain == {"embeds": mixed().embeds[1:3].tolist(), "grid_thw": [[1, 2, 4]]}


def test_the_writer_replaces_embeddings_files_only(tmp_path):
    (tmp_path / "f").touch()
    stored(tmp_path / "f")
    fusedvit.write_embeddings(tmp_path / "f", mixed())
    assert len(fusedvit.read_embeddings(tmp_path / "f").split()) == 3
    save_file({"weight": torch.ones(1)}, tmp_path / "model.safetensors")
    before = contents(tmp_path)
    with pytest.raises(InputError, match="not written by fusedvit, so it is not replaced"):
        fusedvit.write_embeddings(tmp_path / "model.safetensors", mixed())
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"metadata": {"page": 3}}, "'page'"),
        ({"metadata": {"path": os.fsdecode(b"caf\xe9")}}, "'path'"),
        ({"embeds": torch.ones(3, 6)}, "do not fit 20 patches"),
        ({"embeds": torch.ones(5, 6, dtype=torch.int8)}, "int8"),
        ({"grid_thw": torch.ones(0, 3, dtype=torch.int64)}, "at least one item"),
        ({"timestamps": ((0.5,), None, (1.0,))}, "timestamps"),
    ],
)
def test_the_writer_refuses_what_could_not_be_read_back(tmp_path, change, cause):
    with pytest.raises(InputError, match=cause):
        fusedvit.write_embeddings(tmp_path / "f", dataclasses.replace(mixed(), **change))
    assert contents(tmp_path) == {}


def test_several_files_read_as_one_vllm_input(tmp_path):
    first, _, last = mixed().split()
    fusedvit.write_embeddings(tmp_path / "a", mixed())
    fusedvit.write_embeddings(tmp_path / "b", photo := VisionOutput(-torch.ones(1, 6), None, first.grid_thw, 1))
    expected = {
        "image": {
            "image_embeds": torch.cat([photo.embeds, mixed().embeds[1:3]]),
            "image_grid_thw": torch.tensor([[1, 2, 2], [1, 2, 4]]),
        },
        "video": {
            "video_embeds": torch.cat([first.embeds, last.embeds]),
            "video_grid_thw": torch.tensor([[1, 2, 2], [2, 2, 2]]),
            "timestamps": [torch.tensor([0.5]).double(), torch.tensor([0.0, 2.0]).double()],
        },
    }
    torch.testing.assert_close(fusedvit.read_for_vllm(tmp_path / "b", tmp_path / "a"), expected)
    torch.testing.assert_close(fusedvit.read_for_vllm(tmp_path / name for name in "ba"), expected)


def test_files_of_two_models_do_not_go_into_one_prompt(tmp_path):
    for name in "ab":
        fusedvit.write_embeddings(tmp_path / name, mixed(), {"model": f"model-{name}", "weights": name})
    with pytest.raises(InputError, match=r"different weights.*model-a.*model-b"):
        fusedvit.read_for_vllm(tmp_path / "a", tmp_path / "b")
