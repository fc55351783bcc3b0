"""Each family, as transformers saves it, against transformers' own tower."""

import pytest
import torch

import fusedvit
from fusedvit.loader import ARCHITECTURES
from fusedvit.vit.synthetic import randomize
from tests.loader.checkpoints import CONFIG, assert_holds
from tests.support import DEVICE, make_tower, random_pixels, stock_embeds, worst_row

transformers = pytest.importorskip("transformers")

GRID = [[1, 4, 6], [2, 2, 4]]
VISION = CONFIG.to_dict() | {"deepstack_visual_indexes": [0, 1]}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
TEXT = {
    **{"vocab_size": 32, "hidden_size": 24, "intermediate_size": 16, "num_hidden_layers": 1},
    **{"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8},
    **{"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8},
    **{"linear_key_head_dim": 4, "linear_value_head_dim": 4, "hc_lowrank": 4, "bos_token_id": 1, "eos_token_id": 2},
}
AUDIO = {"d_model": 8, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 8, "output_dim": 24}


def stock_class(name):
    if not hasattr(transformers, name):
        pytest.skip(f"transformers {transformers.__version__} has no {name}")
    return getattr(transformers, name)


def build(model_type):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")
    config_class = transformers.CONFIG_MAPPING[model_type]
    rope = {"full_attention": dict(ROPE)} if model_type == "cohere_compass" else dict(ROPE)
    rope_key = "rope_scaling" if transformers.__version__.startswith("4.") else "rope_parameters"
    parts = {"vision_config": dict(VISION), "text_config": TEXT | {rope_key: rope}}
    if model_type == "qwen3_omni_moe":
        parts["audio_config"] = AUDIO | {"downsample_hidden_size": 4}
        parts = {"thinker_config": parts, "enable_audio_output": False, "initializer_range": 0.02}
    return stock_class(config_class.__name__.replace("Config", "ForConditionalGeneration"))(config_class(**parts))


def tower_of(model):
    tower = next(module for name, module in model.named_modules() if name.endswith("visual"))
    randomize(tower)
    return tower.eval().requires_grad_(False)


def assert_same_output(encoder, stock):
    pixels = random_pixels(GRID)
    assert worst_row(encoder(pixels, GRID).concatenated(), stock_embeds(stock.to(DEVICE), pixels, GRID)) < 1e-5


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_a_whole_model_loads_and_matches_its_tower(model_type, tmp_path):
    model = build(model_type)
    stock = tower_of(model)
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_same_output(fusedvit.load(tmp_path, dtype=torch.float32), stock)


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_a_tower_saved_alone_loads_and_matches(model_type, tmp_path):
    stock = tower_of(build(model_type))
    stock.save_pretrained(tmp_path)
    assert_same_output(fusedvit.load(tmp_path, dtype=torch.float32), stock)


def test_omnis_thinker_saved_alone_loads_and_matches(tmp_path):
    thinker = build("qwen3_omni_moe").thinker
    stock = tower_of(thinker)
    thinker.save_pretrained(tmp_path)
    assert_same_output(fusedvit.load(tmp_path, dtype=torch.float32), stock)


@pytest.mark.parametrize("name", ["Qwen3_5ForCausalLM", "Qwen3_5MoeForCausalLM"])
def test_a_text_only_model_is_told_that_it_has_no_tower(name, tmp_path):
    model_class = stock_class(name)
    model_class(model_class.config_class(**TEXT)).save_pretrained(tmp_path)
    with pytest.raises(fusedvit.CheckpointError, match="text-only: it has no vision tower"):
        fusedvit.load(tmp_path)


def test_transformers_reads_what_save_pretrained_writes(tmp_path):
    weights = make_tower(CONFIG).state_dict()
    encoder = fusedvit.Encoder(CONFIG)
    encoder.load_weights(weights.items())
    encoder.save_pretrained(tmp_path)
    assert_holds(stock_class("Qwen3VLVisionModel").from_pretrained(tmp_path), weights)
