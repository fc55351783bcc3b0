"""A checkpoint that cannot give the right weights is refused, in one line that names the cause."""

import json

import pytest
import torch
from safetensors.torch import save_file

import fusedvit
from fusedvit.loader import files
from tests.loader.checkpoints import (
    INDEX,
    TEXT,
    model_config,
    prefixed,
    refusal,
    split_qkv,
    tower_weights,
    write,
    write_sharded,
)


def test_missing_unexpected_and_misshapen_tensors_are_named_in_one_error(tmp_path):
    weights = tower_weights() | {"blocks.2.norm1.bias": torch.ones(32), "pos_embed.weight": torch.ones(9, 32)}
    del weights["merger.norm.bias"]
    message = refusal(write(tmp_path, prefixed(weights)))
    assert "missing: merger.norm.bias" in message
    assert "unexpected: model.visual.blocks.2.norm1.bias" in message
    assert "wrong shape: model.visual.pos_embed.weight is [9, 32] but the config needs [16, 32]" in message


def test_a_truncated_shard_is_named_beside_the_other_faults(tmp_path):
    weights = tower_weights() | {"patch_embed.proj.weight": torch.ones(32, 1536)}
    del weights["merger.norm.bias"]
    shard = write_sharded(tmp_path, weights) / "b.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1])
    message = refusal(tmp_path)
    assert "b.safetensors is truncated" in message
    assert "patch_embed.proj.weight is [32, 1536]" in message
    assert message.endswith("missing: merger.norm.bias")


def test_a_missing_third_of_qkv_is_named(tmp_path):
    weights = split_qkv(tower_weights())
    del weights["blocks.1.attn.k.weight"]
    assert refusal(write(tmp_path, weights)).endswith("missing: blocks.1.attn.k.weight")


def test_a_tensor_that_the_index_lists_and_its_shard_lacks_is_missing(tmp_path):
    write_sharded(tmp_path, tower_weights())
    save_file(TEXT, tmp_path / "b.safetensors")
    assert "missing: patch_embed.proj.bias" in refusal(tmp_path)


def test_a_shape_that_would_broadcast_is_refused(tmp_path):
    assert "merger.norm.bias is [1]" in refusal(write(tmp_path, tower_weights() | {"merger.norm.bias": torch.ones(1)}))


@pytest.mark.parametrize("rival", ["visual.blocks.0.attn.qkv.bias", "blocks.0.attn.v.bias"])
def test_two_tensors_for_one_parameter_are_refused(rival, tmp_path):
    message = refusal(write(tmp_path, tower_weights() | {rival: torch.ones(96 if "qkv" in rival else 32)}))
    assert "given twice" in message
    assert rival in message


def test_two_unindexed_files_with_the_same_tensors_are_refused(tmp_path):
    (write(tmp_path, tower_weights()) / "model.safetensors").rename(tmp_path / "old.safetensors")
    save_file(tower_weights(seed=1), tmp_path / "new.safetensors")
    assert "in two files" in refusal(tmp_path)


def test_a_config_far_larger_than_its_weights_is_refused_briefly_and_before_allocation(tmp_path):
    message = refusal(write(tmp_path, tower_weights(), model_config(hidden_size=8192, depth=64)))
    assert "more" in message
    assert len(message) < 2000


def test_an_unfinished_download_is_not_filled_from_an_older_checkpoint(tmp_path):
    write_sharded(tmp_path, tower_weights())
    save_file(tower_weights(seed=1) | TEXT, tmp_path / "old.safetensors")
    for shard in ("a.safetensors", "b.safetensors"):
        (tmp_path / shard).unlink()
    assert "has no a.safetensors" in refusal(tmp_path)


def test_gaps_in_a_single_file_are_not_filled_from_the_shards_of_an_older_save(tmp_path):
    weights = tower_weights()
    del weights["merger.norm.bias"]
    assert refusal(write(write_sharded(tmp_path, tower_weights(seed=1)), weights)).endswith("missing: merger.norm.bias")


def test_an_absent_shard_is_named(tmp_path):
    (write_sharded(tmp_path, tower_weights()) / "a.safetensors").unlink()
    assert refusal(tmp_path).endswith("has no a.safetensors")


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"])
def test_a_file_that_holds_no_tensors_is_named(content, tmp_path):
    (write(tmp_path, TEXT) / "model.safetensors").write_bytes(content)
    assert "model.safetensors is truncated, damaged or a Git LFS pointer" in refusal(tmp_path)


def test_pickled_weights_are_never_read(tmp_path):
    (write(tmp_path, TEXT) / "model.safetensors").unlink()
    torch.save(tower_weights(), tmp_path / "pytorch_model.bin")
    assert "Only safetensors weights are read" in refusal(tmp_path)


@pytest.mark.parametrize("absolute", [False, True])
def test_the_index_cannot_point_outside_the_checkpoint(absolute, tmp_path):
    outside = write(tmp_path / "other", tower_weights()) / "model.safetensors"
    shard = str(outside) if absolute else "../other/model.safetensors"
    folder = write_sharded(tmp_path / "model", tower_weights())
    (folder / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(tower_weights(), shard)}))
    assert "not a file inside the checkpoint" in refusal(folder)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (model_config(deepstack_visual_indexes=[2]), "tap outside blocks 0 to 1"),
        (model_config(deepstack_visual_indexes=[-1]), "tap outside blocks 0 to 1"),
        (model_config(deepstack_visual_indexes=[0, 0]), "repeats a tap"),
        (model_config(depth="2"), "depth must be an integer"),
        (model_config(hidden_act="relu"), "hidden_act 'relu'"),
        (
            model_config("qwen2_5_vl"),
            "'qwen2_5_vl' has a different vision tower, or none. Supported model types: qwen3_vl",
        ),
        (model_config("cosmos3_edge"), "different vision tower"),
        (model_config(None), "names no model_type"),
        ({"model_type": "qwen3_5_text"}, "text-only: it has no vision tower"),
        ({"model_type": "qwen3_5_moe_text"}, "text-only: it has no vision tower"),
        ({"model_type": "qwen3_5", "text_config": {}}, "text-only: it has no vision tower"),
        ({"model_type": "qwen3_vl", "vision_config": [1]}, "vision_config must be a JSON object"),
    ],
)
def test_a_config_without_a_usable_tower_is_refused(config, cause, tmp_path):
    assert cause in refusal(write(tmp_path, tower_weights(), config))


@pytest.mark.parametrize("writer", [write, write_sharded])
def test_weights_stripped_of_the_tower_are_told_so(writer, tmp_path):
    assert "it has no vision tower" in refusal(writer(tmp_path, TEXT, model_config("qwen3_5")))


@pytest.mark.parametrize("name", ["config.json", INDEX, "preprocessor_config.json"])
@pytest.mark.parametrize("content", ["", '{"a": 1,}', "[]", pytest.param("[" * 100_000, id="deep")])
def test_broken_json_is_named(name, content, tmp_path):
    (write_sharded(tmp_path, tower_weights()) / name).write_text(content)
    assert f": {name} " in refusal(tmp_path)


def test_json_past_the_limit_is_refused(tmp_path):
    with open(tmp_path / "config.json", "wb") as file:
        file.truncate(files.MAX_JSON_BYTES + 1)
    assert "config.json is larger than 256 MiB" in refusal(tmp_path)


def test_settings_behind_a_broken_link_are_not_taken_for_absent(tmp_path):
    (write(tmp_path, tower_weights()) / "preprocessor_config.json").symlink_to("blobs/gone")
    assert "preprocessor_config.json cannot be read" in refusal(tmp_path)


def test_a_path_that_is_no_checkpoint_is_told_why(tmp_path):
    assert refusal(tmp_path).endswith("has no config.json")
    assert refusal(tmp_path / "absent").endswith("no such folder")
    assert refusal(str(tmp_path / "absent")).endswith("no such folder")
    assert "give the folder" in refusal(write(tmp_path, tower_weights()) / "model.safetensors")


@pytest.mark.parametrize(
    "option",
    [
        {"dtype": torch.int8},
        {"dtype": "half a float"},
        {"device": "gpu"},
        {"device": "cuda:99"},
        {"device": "meta"},
        {"revision": "v1"},
    ],
)
def test_a_wrong_option_is_named(option, tmp_path):
    with pytest.raises(fusedvit.InputError, match=next(iter(option))):
        fusedvit.load(write(tmp_path, tower_weights()), **option)
