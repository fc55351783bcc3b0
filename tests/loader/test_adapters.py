"""Plain LoRA is merged as peft and transformers apply it, and any other adapter on the tower is refused by name."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

import fusedvit
from tests.hosts.models import make_model, tower_of
from tests.loader.checkpoints import (
    INDEX,
    LORA_TARGET,
    assert_holds,
    lora_factors,
    prefixed,
    refusal,
    split_qkv,
    tower_weights,
    with_lora,
    write,
    write_lora,
    write_sharded,
)
from tests.support import random_pixels, stock_embeds, worst_row

GRID = [[1, 4, 6]]
WEIGHTS = "adapter_model.safetensors"
LAYER = f"base_model.model.model.visual.{LORA_TARGET}"
PLAIN = {
    "qkv": {"target_modules": ["qkv", "q_proj"]},
    "linear": {"target_modules": "all-linear", "use_rslora": True, "init_lora_weights": "gaussian"},
    "patches and positions": {"target_modules": ["proj", "pos_embed"]},
    "patterns": {
        "target_modules": ["qkv", "linear_fc1"],
        "rank_pattern": {"linear_fc1": 2, r"^model\.visual\.blocks\.1\.attn\.qkv": 6},
        "alpha_pattern": {r"blocks\.0\..*": 3, "qkv": 40, "c1": 99},
    },
    "trained biases": {"target_modules": ["qkv"], "bias": "all"},
    "lora biases": {"target_modules": ["qkv", "proj"], "lora_bias": True},
    "whole modules": {"target_modules": ["q_proj"], "modules_to_save": ["merger"]},
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    make_model().save_pretrained(folder := tmp_path_factory.mktemp("base"))
    return folder


def train(model, base, folder, kind="LoraConfig", **options):
    """Save an adapter with random values, and return the model that it is part of."""
    peft = pytest.importorskip("peft")
    model.name_or_path = str(base)
    model = peft.get_peft_model(model, getattr(peft, kind)(**options))
    torch.manual_seed(0)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model.eval()


def load(folder):
    return fusedvit.load(folder, dtype=torch.float32)


@torch.no_grad()
def error(encoder, stock):
    pixels = random_pixels(GRID)
    return worst_row(encoder(pixels, GRID).embeds, stock_embeds(stock, pixels, GRID))


@pytest.mark.filterwarnings("ignore:.*alpha_pattern keys did not match")
@pytest.mark.parametrize("options", PLAIN.values(), ids=PLAIN)
def test_an_adapters_own_folder_gives_what_peft_gives_unmerged(options, base, tmp_path):
    stock = tower_of(train(make_model(), base, tmp_path, r=4, lora_alpha=12, **options))
    assert error(load(tmp_path), stock) < 1e-5
    assert error(load(base), stock) > 0.01


def test_an_adapter_beside_the_weights_gives_what_transformers_gives_for_that_folder(base, tmp_path):
    model = train(make_model(), base, shutil.copytree(base, tmp_path / "both"), **PLAIN["qkv"]).get_base_model()
    stock = tower_of(type(model).from_pretrained(tmp_path / "both").to(model.device))
    assert error(load(tmp_path / "both"), stock) < 1e-5
    assert error(load(base), stock) > 0.01


def test_an_adapter_on_a_tower_alone_is_merged(base, tmp_path):
    stock = train(tower_of(make_model()), base, tmp_path, **PLAIN["patches and positions"]).get_base_model()
    assert error(load(tmp_path), stock) < 1e-5


@pytest.mark.filterwarnings("ignore:.*(PiSSA|OLoRA)")
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"init_lora_weights": "olora"}, "init_lora_weights='olora'"),
        ({"kind": "LoHaConfig"}, "peft_type='LOHA'"),
        ({"kind": "IA3Config", "feedforward_modules": []}, "peft_type='IA3'"),
    ],
)
def test_another_kind_is_refused_by_name_unless_it_spares_the_tower(options, cause, base, tmp_path):
    train(make_model(), base, tmp_path / "tower", target_modules=["qkv"], **options)
    assert f"not plain LoRA: it has {cause}" in refusal(tmp_path / "tower")
    train(make_model(), base, tmp_path / "text", target_modules=["q_proj"], **options)
    assert_holds(load(tmp_path / "text"), dict(load(base).state_dict()))


def test_the_weights_beside_an_adapter_win_over_the_base_that_it_names(tmp_path):
    other = write(tmp_path / "other", tower_weights(seed=1))
    folder = write_lora(write_sharded(tmp_path / "model", prefixed(split_qkv(tower_weights()))), other)
    assert_holds(load(folder), with_lora(tower_weights()))
    (folder / INDEX).unlink()
    assert_holds(load(folder), with_lora(tower_weights()))
    for shard in ("a", "b", "text"):
        (folder / f"{shard}.safetensors").unlink()
    assert_holds(load(folder), with_lora(tower_weights(seed=1)))


def test_a_merged_tower_is_rounded_once_and_saves_without_its_adapter(tmp_path):
    weights = tower_weights(dtype=torch.bfloat16)
    adapter = write_lora(tmp_path / "adapter", write(tmp_path / "base", weights))
    fusedvit.load(adapter, dtype=torch.bfloat16).save_pretrained(tmp_path / "merged")
    assert_holds(fusedvit.load(tmp_path / "merged"), with_lora(weights))


def test_an_adapters_own_settings_win_over_its_bases(tmp_path):
    adapter = write_lora(tmp_path / "adapter", write(tmp_path / "base", tower_weights()))
    for folder, area in [(tmp_path / "base", 1 << 17), (adapter, 1 << 18)]:
        (folder / "preprocessor_config.json").write_text(json.dumps({"max_pixels": area}))
        assert load(adapter).preprocessing.image.max_pixels == area


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"r": 4}, "lora_A.weight is [2, 32] but the configs need [4, 32]"),
        ({"r": 0}, "r cannot be 0"),
        ({"lora_alpha": "4"}, "lora_alpha cannot be '4'"),
        ({"lora_alpha": float("nan")}, "lora_alpha cannot be nan"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern has a broken pattern"),
        ({"rank_pattern": [1]}, "rank_pattern must be a JSON object"),
        ({"lora_bias": True}, f"missing: {LAYER}.lora_B.bias"),
        ({"use_next_years_variant": True}, "it has use_next_years_variant"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "./gone"}, "base_model_name_or_path='./gone': no such folder"),
    ],
)
def test_a_config_at_fault_is_named(config, cause, tmp_path):
    assert cause in refusal(write_lora(tmp_path / "adapter", write(tmp_path / "base", tower_weights()), **config))


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({f"{LAYER}.lora_A.weight": torch.ones(2, 32)}, f"missing: {LAYER}.lora_B.weight"),
        (lora_factors(LAYER.replace("blocks.1", "blocks.2")), "unexpected: base_model.model.model.visual.blocks.2"),
        (lora_factors() | {f"{LAYER}.lora_magnitude_vector": torch.ones(32)}, "lora_magnitude_vector"),
        ({name: factor.int() for name, factor in lora_factors().items()}, "unsupported quantisation"),
    ],
)
def test_tensors_at_fault_are_named(tensors, cause, tmp_path):
    save_file(tensors, write_lora(write(tmp_path, tower_weights()), tmp_path) / WEIGHTS)
    message = refusal(tmp_path)
    assert WEIGHTS in message
    assert cause in message


def test_a_pickled_adapter_is_neither_read_nor_ignored(tmp_path):
    (write_lora(write(tmp_path, tower_weights()), tmp_path) / WEIGHTS).rename(tmp_path / "adapter_model.bin")
    assert f"has no {WEIGHTS}. Only safetensors weights are read" in refusal(tmp_path)


def test_an_adapter_on_an_adapter_is_refused(tmp_path):
    first = write_lora(write(tmp_path / "first", tower_weights()), tmp_path / "first")
    assert "it has an adapter on the tower too" in refusal(write_lora(tmp_path / "second", first))
