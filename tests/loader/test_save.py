"""`save_pretrained` loads back bit for bit, and destroys nothing."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import fusedvit
from fusedvit.loader import save
from fusedvit.media import Preprocessing
from tests.loader.checkpoints import (
    CONFIG,
    TEXT,
    assert_holds,
    prefixed,
    tower_weights,
    write,
    write_lora,
    write_sharded,
)
from tests.support import DEVICE, DTYPES, toy

PICTURE = np.random.default_rng(0).integers(0, 256, (300, 200, 3), np.uint8)


def make_encoder(config=CONFIG, dtype=torch.float32, preprocessing=None):
    encoder = fusedvit.Encoder(config, preprocessing)
    encoder.load_weights(tower_weights(config).items())
    return encoder.to(DEVICE, dtype).requires_grad_(False)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("config", [CONFIG, toy(deepstack_visual_indexes=(), rope_theta=500.0, hidden_act="gelu")])
def test_weights_dtype_settings_and_output_come_back(config, dtype, tmp_path):
    encoder = make_encoder(config, dtype, Preprocessing().override(min_pixels=4096, max_pixels=16384, fps=3))
    encoder.save_pretrained(tmp_path / "new" / "folder")
    loaded = fusedvit.load(tmp_path / "new" / "folder")
    assert_holds(loaded, dict(encoder.state_dict()))
    assert (loaded.config, loaded.preprocessing) == (config, encoder.preprocessing)
    out = loaded.encode(images=[PICTURE])
    assert out.grid_thw.tolist() == [[1, 8, 6]]
    assert torch.equal(out.embeds, encoder.encode(images=[PICTURE]).embeds)


def test_the_saved_dtype_yields_to_the_callers_and_to_another_kind_of_device(tmp_path):
    make_encoder(dtype=torch.float16).save_pretrained(tmp_path)
    assert fusedvit.load(tmp_path, dtype=torch.float32).dtype == torch.float32
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"fusedvit_dtype": {"cuda": "float16"}}))
    assert fusedvit.load(tmp_path, "cpu").dtype == torch.float32


def save_format_1(folder):
    """As release 0.1.0 wrote it."""
    config = {"architectures": ["Qwen3VLVisionModel"], "model_type": "qwen3_vl_vision", "dtype": "float32"}
    write(folder, tower_weights(), config | {"fusedvit_dtype": {"cpu": "float32"}} | CONFIG.to_dict())
    settings = {"patch_size": 16, "merge_size": 2, "size": {"shortest_edge": 4096, "longest_edge": 16384}}
    for name in ("preprocessor_config.json", "video_preprocessor_config.json"):
        (folder / name).write_text(json.dumps(settings))


def save_today(folder):
    make_encoder(preprocessing=Preprocessing().override(max_pixels=16384)).save_pretrained(folder)


def assert_refused(folder, name):
    before = contents(folder)
    with pytest.raises(fusedvit.CheckpointError, match=f"holds .*{name}.* which fusedvit did not write"):
        make_encoder().save_pretrained(folder)
    assert contents(folder) == before


@pytest.mark.parametrize("first_save", [save_today, save_format_1])
def test_saving_over_our_own_folder_keeps_the_encoder_and_replaces_the_weights_and_settings(first_save, tmp_path):
    first_save(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    encoder = fusedvit.load(tmp_path, dtype=torch.float32)
    assert encoder.preprocessing.image.max_pixels == 16384
    encoder.preprocessing = Preprocessing()
    encoder.load_weights([("pos_embed.weight", torch.ones(16, 32))])
    encoder.save_pretrained(tmp_path)
    for copy in (encoder, fusedvit.load(tmp_path)):
        assert_holds(copy, tower_weights() | {"pos_embed.weight": torch.ones(16, 32)})
        assert copy.preprocessing == Preprocessing()
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("writer", [write, write_sharded])
@pytest.mark.parametrize("rest", [TEXT, {}], ids=["whole", "tower"])
def test_a_model_that_others_saved_is_never_overwritten(rest, writer, tmp_path):
    assert_refused(writer(tmp_path, prefixed(tower_weights()) | rest), "config.json")


def test_an_adapters_folder_is_left_alone(tmp_path):
    assert_refused(write_lora(tmp_path, tmp_path / "base"), "adapter_config.json")


@pytest.mark.parametrize("first_save", [None, save_today, save_format_1])
@pytest.mark.parametrize(
    "name", ["config.json", "preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"]
)
def test_a_json_file_that_others_wrote_is_never_replaced_or_removed(name, first_save, tmp_path):
    if first_save:
        first_save(tmp_path)
    ours = json.loads(contents(tmp_path).get(name, "{}"))
    (tmp_path / name).write_text(json.dumps(ours | {"by": "transformers"}, sort_keys=True))
    assert_refused(tmp_path, name)


def test_weights_that_others_put_in_our_folder_are_never_replaced(tmp_path):
    save_today(tmp_path)
    save_file(tower_weights(seed=1), tmp_path / "model.safetensors")
    assert_refused(tmp_path, "model.safetensors")


def test_links_such_as_the_hub_caches_are_never_replaced(tmp_path):
    save_today(tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for name in contents(tmp_path / "blobs"):
        (tmp_path / "snapshot" / name).symlink_to(tmp_path / "blobs" / name)
    assert_refused(tmp_path / "snapshot", "model.safetensors")


def test_a_failed_write_leaves_the_old_checkpoint(tmp_path, monkeypatch):
    def disk_full(tensors, path, metadata):
        path.write_bytes(b"part")
        raise OSError("No space left on device")

    save_today(tmp_path)
    before = contents(tmp_path)
    monkeypatch.setattr(save, "save_file", disk_full)
    with pytest.raises(fusedvit.CheckpointError, match="No space left"):
        make_encoder().save_pretrained(tmp_path)
    assert contents(tmp_path) == before


def test_a_tower_that_could_not_be_loaded_back_is_not_saved(tmp_path):
    wrapped = make_encoder()
    wrapped.merger.linear_fc1 = torch.nn.Sequential(wrapped.merger.linear_fc1)
    for encoder, cause in [(wrapped, "missing: merger.linear_fc1.weight"), (make_encoder().to("meta"), "meta device")]:
        with pytest.raises(fusedvit.CheckpointError, match=cause):
            encoder.save_pretrained(tmp_path)
    assert contents(tmp_path) == {}


def test_every_file_gets_the_same_permissions(tmp_path):
    make_encoder().save_pretrained(tmp_path)
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1
