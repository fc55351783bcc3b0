"""Writes small checkpoints in the layouts that people publish."""

import json

import pytest
import torch
from safetensors.torch import save_file

import fusedvit
from tests.support import make_tower, toy

CONFIG = toy(hidden_size=32, intermediate_size=40, out_hidden_size=24, num_position_embeddings=16)
TEXT = {"model.language_model.embed_tokens.weight": torch.ones(8, 4), "lm_head.weight": torch.ones(8, 4)}
INDEX = "model.safetensors.index.json"
LORA_TARGET = "blocks.1.attn.proj"


def tower_weights(config=CONFIG, seed=0, dtype=torch.float32):
    return {name: weight.cpu() for name, weight in make_tower(config, dtype, seed).state_dict().items()}


def prefixed(weights, prefix="model.visual."):
    return {prefix + name: weight for name, weight in weights.items()}


def split_qkv(weights):
    apart = {}
    for name, weight in weights.items():
        parts = zip("qkv", weight.chunk(3), strict=True) if "qkv" in name else [("qkv", weight)]
        apart |= {name.replace("qkv", letter): part.clone() for letter, part in parts}
    return apart


def model_config(model_type="qwen3_vl", config=CONFIG, **vision):
    return {"model_type": model_type, "vision_config": config.to_dict() | vision}


def write(folder, tensors, config=None):
    """One `model.safetensors`."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config or model_config()))
    save_file(tensors, folder / "model.safetensors")
    return folder


def write_sharded(folder, tensors, config=None):
    """The tower in `a` and `b`, the first beside a text tensor; `text` holds none of it."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config or model_config()))
    items, text = list(tensors.items()), list(TEXT.items())
    shards = {"a.safetensors": items[::2] + text[:1], "b.safetensors": items[1::2], "text.safetensors": text[1:]}
    for shard, part in shards.items():
        save_file(dict(part), folder / shard)
    weight_map = {name: shard for shard, part in shards.items() for name, _ in part}
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return folder


def write_lora(folder, base, **config):
    """An adapter that adds 4 to every value of `LORA_TARGET`'s weight."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "base_model_name_or_path": str(base)} | config
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(lora_factors(), folder / "adapter_model.safetensors")
    return folder


def lora_factors(layer=f"base_model.model.model.visual.{LORA_TARGET}"):
    return {f"{layer}.lora_A.weight": torch.ones(2, 32), f"{layer}.lora_B.weight": torch.ones(32, 2)}


def with_lora(weights):
    return weights | {f"{LORA_TARGET}.weight": weights[f"{LORA_TARGET}.weight"] + 4}


def refusal(source, **options):
    """The error that loading gives, which is one line and starts with the checkpoint's name."""
    with pytest.raises(fusedvit.CheckpointError) as caught:
        fusedvit.load(source, **options)
    (message,) = str(caught.value).splitlines()
    assert message.startswith(f"{source}: ")
    return message


def assert_holds(tower, weights):
    torch.testing.assert_close(dict(tower.state_dict()), weights, rtol=0, atol=0, check_device=False)
