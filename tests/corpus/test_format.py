import json
import os
import stat

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import fusedvit
from fusedvit import InputError, VisionOutput
from fusedvit.corpus.format import serialize
from tests.corpus.tools import picture
from tests.support import DTYPES


def stored(path, dtype=torch.float32, timestamps=None):
    embeds = torch.randn(6, 14, generator=torch.Generator().manual_seed(0)).to(dtype)
    output = VisionOutput(embeds, None, torch.tensor([[3, 2, 4]]), 1, timestamps)
    path.write_bytes(b"".join(serialize(output, {})))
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
        (lambda path: path.write_bytes(path.read_bytes().replace(b'version":"1', b'version":"2')), "format version 2"),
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
