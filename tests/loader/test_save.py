"""`save_pretrained` loads back bit for bit, and destroys nothing."""

import json

import numpy as np
import pytest
import torch

import fusedvit
from fusedvit.loader import save
from fusedvit.media import Preprocessing
from tests.loader.checkpoints import CONFIG, TEXT, assert_holds, prefixed, tower_weights, write, write_sharded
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


def test_saving_over_the_loaded_folder_keeps_the_encoder_and_replaces_the_weights_and_settings(tmp_path):
    write(tmp_path, prefixed(tower_weights()))
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": {"max_pixels": 1 << 17}}))
    encoder = fusedvit.load(tmp_path, dtype=torch.float32)
    assert encoder.preprocessing != Preprocessing()
    encoder.preprocessing = Preprocessing()
    encoder.load_weights([("pos_embed.weight", torch.ones(16, 32))])
    encoder.save_pretrained(tmp_path)
    for copy in (encoder, fusedvit.load(tmp_path)):
        assert_holds(copy, tower_weights() | {"pos_embed.weight": torch.ones(16, 32)})
        assert copy.preprocessing == Preprocessing()


@pytest.mark.parametrize("writer", [write, write_sharded])
def test_a_whole_model_is_never_overwritten(writer, tmp_path):
    before = contents(writer(tmp_path, prefixed(tower_weights()) | TEXT))
    with pytest.raises(fusedvit.CheckpointError, match="more than a vision tower"):
        fusedvit.load(tmp_path).save_pretrained(tmp_path)
    assert contents(tmp_path) == before


def test_an_unrelated_config_is_never_overwritten(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(fusedvit.CheckpointError, match="more than a vision tower"):
        make_encoder().save_pretrained(tmp_path)
    assert contents(tmp_path) == {"config.json": b"{}"}


def test_a_linked_file_is_replaced_and_its_target_left_alone(tmp_path):
    before = contents(write(tmp_path / "blobs", tower_weights(seed=1)))
    for name in before:
        (tmp_path / name).symlink_to(tmp_path / "blobs" / name)
    make_encoder().save_pretrained(tmp_path)
    assert contents(tmp_path / "blobs") == before
    assert_holds(fusedvit.load(tmp_path), tower_weights())


def test_a_failed_write_leaves_the_old_checkpoint(tmp_path, monkeypatch):
    def disk_full(tensors, path, metadata):
        path.write_bytes(b"part")
        raise OSError("No space left on device")

    before = contents(write(tmp_path, tower_weights(seed=1)))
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
