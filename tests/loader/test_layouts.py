"""Every way to store the same tower gives the same encoder."""

import dataclasses
import json

import pytest
import torch
from safetensors.torch import save_file

import fusedvit
from fusedvit.loader import vision_config
from tests.loader.checkpoints import (
    CONFIG,
    INDEX,
    TEXT,
    assert_holds,
    model_config,
    prefixed,
    split_qkv,
    tower_weights,
    write,
    write_sharded,
)
from tests.support import DEVICE, make_tower, random_pixels

GRID = [[1, 4, 6]]
PREFIXES = [
    "model.visual.",
    "visual.",
    "model.language_model.visual.",
    "vlm.model.visual.",
    "thinker.visual.",
    "vision_tower.",
    "",
    "_orig_mod.model.visual.",
]


def load(folder):
    return fusedvit.load(folder, dtype=torch.float32)


@pytest.mark.parametrize("prefix", PREFIXES)
def test_every_prefix_gives_identical_output(prefix, tmp_path):
    encoder = load(write(tmp_path, prefixed(tower_weights(), prefix) | TEXT))
    pixels = random_pixels(GRID)
    assert torch.equal(encoder(pixels, GRID).embeds, make_tower(CONFIG)(pixels, GRID).embeds)


def test_q_k_and_v_stored_apart_are_stacked_across_shards(tmp_path):
    assert_holds(load(write_sharded(tmp_path, prefixed(split_qkv(tower_weights())))), tower_weights())


def test_mlx_patch_weight_is_transposed_and_not_reshaped(tmp_path):
    weights = tower_weights()
    weights["patch_embed.proj.weight"] = weights["patch_embed.proj.weight"].permute(0, 2, 3, 4, 1).contiguous()
    assert_holds(load(write(tmp_path, prefixed(weights, "vision_tower."))), tower_weights())


def test_a_shard_without_tower_tensors_is_never_opened(tmp_path):
    write_sharded(tmp_path, prefixed(tower_weights()))
    (tmp_path / "text.safetensors").write_bytes(b"junk")
    assert_holds(load(tmp_path), tower_weights())


def test_shards_load_without_their_index(tmp_path):
    (write_sharded(tmp_path, prefixed(tower_weights())) / INDEX).unlink()
    (tmp_path / "._a.safetensors").write_bytes(b"what macOS leaves on a foreign disk")
    assert_holds(load(tmp_path), tower_weights())


def test_the_index_may_point_into_a_subfolder(tmp_path):
    (write(tmp_path, tower_weights(), model_config("cosmos3_omni")) / "vision").mkdir()
    (tmp_path / "model.safetensors").rename(tmp_path / "vision/model.safetensors")
    (tmp_path / INDEX).write_text(
        json.dumps({"weight_map": dict.fromkeys(tower_weights(), "vision/model.safetensors")})
    )
    assert_holds(load(tmp_path), tower_weights())


def test_the_index_decides_between_two_copies_of_a_tensor(tmp_path):
    write_sharded(tmp_path, tower_weights())
    shards = json.loads((tmp_path / INDEX).read_text())["weight_map"]
    current = {name: weight for name, weight in tower_weights().items() if shards[name] == "b.safetensors"}
    save_file(tower_weights(seed=1) | current, tmp_path / "b.safetensors")
    assert_holds(load(tmp_path), tower_weights())


def test_a_single_file_wins_over_a_stale_index(tmp_path):
    write_sharded(tmp_path, tower_weights(seed=1))
    assert_holds(load(write(tmp_path, tower_weights())), tower_weights())


@pytest.mark.parametrize("share", [0, 5])
def test_a_tower_in_a_file_that_only_the_index_names_loads(share, tmp_path):
    items = list(prefixed(tower_weights()).items())
    files = {"model.safetensors": TEXT | dict(items[:share]), "model-visual.safetensors": dict(items[share:])}
    write(tmp_path, files["model.safetensors"])
    save_file(files["model-visual.safetensors"], tmp_path / "model-visual.safetensors")
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {name: file for file in files for name in files[file]}}))
    assert_holds(load(tmp_path), tower_weights())


@pytest.mark.parametrize(
    "renames", [{"a": "1"}, {"a": "1", "b": "2", "text": "3"}, {"a": "1", "text": "a"}], ids=["one", "all", "moved"]
)
def test_shards_load_beside_an_index_that_a_conversion_left_behind(renames, tmp_path):
    write_sharded(tmp_path, prefixed(tower_weights()))
    for old, new in renames.items():
        (tmp_path / f"{old}.safetensors").rename(tmp_path / f"{new}.safetensors")
    assert_holds(load(tmp_path), tower_weights())


def test_a_stored_rotary_buffer_is_ignored(tmp_path):
    stored = tower_weights() | {"rotary_pos_emb.inv_freq": torch.ones(4)}
    assert_holds(load(write(tmp_path, prefixed(stored))), tower_weights())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_saved_by_a_windows_editor_loads(encoding, tmp_path):
    for path in write_sharded(tmp_path, tower_weights()).glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding, newline="\r\n")
    assert_holds(load(tmp_path), tower_weights())


@pytest.mark.parametrize(("model_type", "taps"), [("qwen3_vl", []), ("qwen3_5", [0]), ("qwen3_5_moe", [8, 16, 24])])
def test_without_deepstack_there_are_no_features_and_the_width_is_the_mergers(model_type, taps, tmp_path):
    weights = tower_weights(dataclasses.replace(CONFIG, deepstack_visual_indexes=()))
    encoder = load(write(tmp_path, weights, model_config(model_type, deepstack_visual_indexes=taps)))
    out = encoder(random_pixels(GRID), GRID)
    assert out.deepstack_features == []
    assert out.concatenated().shape == (6, CONFIG.out_hidden_size)


def test_absent_keys_take_the_familys_defaults():
    assert vision_config({"model_type": "qwen3_vl", "vision_config": {"depth": 27}}).deepstack_visual_indexes == (
        8,
        16,
        24,
    )
    assert vision_config({"model_type": "qwen4", "vision_config": {"depth": 27}}).out_hidden_size == 2048


def test_without_settings_files_pictures_are_cut_to_the_towers_own_patch_size(tmp_path):
    config = dataclasses.replace(CONFIG, patch_size=8)
    picture = torch.zeros(256, 320, 3, dtype=torch.uint8).numpy()
    for encoder in (
        fusedvit.Encoder(config),
        load(write(tmp_path, tower_weights(config), model_config(config=config))),
    ):
        assert encoder.encode(images=[picture]).grid_thw.tolist() == [[1, 32, 40]]
        assert encoder.encode(images=[picture], max_pixels=128 * 160).grid_thw.tolist() == [[1, 16, 20]]


def test_the_default_is_ready_for_inference_on_the_best_device(tmp_path):
    encoder = fusedvit.load(str(write(tmp_path, tower_weights(dtype=torch.bfloat16))), token_budget=64)
    assert encoder.device.type == DEVICE.type
    assert encoder.dtype == (torch.float32 if DEVICE.type == "cpu" else torch.bfloat16)
    assert not encoder.training
    assert not any(weight.requires_grad for weight in encoder.parameters())
    assert encoder.runtime.options.token_budget == 64


@pytest.mark.parametrize("dtype", [torch.float16, "float16"])
def test_weights_are_cast_to_the_dtype_asked_for(dtype, tmp_path):
    assert_holds(fusedvit.load(write(tmp_path, tower_weights()), "cpu", dtype), tower_weights(dtype=torch.float16))


def test_an_encoder_loaded_in_inference_mode_can_be_trained(tmp_path):
    with torch.inference_mode():
        encoder = load(write(tmp_path, tower_weights()))
    encoder.requires_grad_()(random_pixels(GRID), GRID).embeds.sum().backward()
    assert all(weight.grad is not None for weight in encoder.parameters())


def test_loading_draws_no_random_numbers(tmp_path):
    write(tmp_path, tower_weights())
    state = torch.get_rng_state()
    load(tmp_path)
    assert torch.equal(torch.get_rng_state(), state)


def test_weights_do_not_follow_the_file_once_loaded(tmp_path):
    encoder = load(write(tmp_path, tower_weights()))
    with open(tmp_path / "model.safetensors", "r+b") as file:
        file.write(bytes((tmp_path / "model.safetensors").stat().st_size))
    assert_holds(encoder, tower_weights())
