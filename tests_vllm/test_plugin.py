import dataclasses
import functools
import logging
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.reload import finish_reload, start_reload
from vllm.model_executor.model_loader.reload.direct import record_checkpoint_layout
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models.qwen3_vl import Qwen3_VisionTransformer
from vllm.model_executor.models.utils import StageMissingLayer
from vllm.multimodal import MULTIMODAL_REGISTRY

import fusedvit
from fusedvit.corpus.format import serialize
from fusedvit.hosts.vllm import VisionTower, logger
from tests.hosts.examples import example, photo, run_example
from tests.hosts.models import IMAGE_GRID, save_model
from tests.loader.checkpoints import split_qkv
from tests.support import launches, worst_row
from tests_vllm.engine import configure, embed, join_group, load, raw_pixels


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def saved(family="Qwen3VL", seed=0):
        return save_model(tmp_path_factory.mktemp(family), family, seed)

    join_group(configure(saved("Qwen3VLMoe")), tmp_path_factory.mktemp("group") / "store")  # MoE needs the most groups
    return saved


@pytest.fixture(scope="module")
def expected(checkpoint):
    return embed(load(configure(checkpoint()), stock=True))


@pytest.fixture
def said(caplog):
    logger.addHandler(caplog.handler)  # vLLM's loggers do not propagate to the root
    yield lambda: [r.getMessage() for r in caplog.records if r.name == logger.name and r.levelno == logging.WARNING]
    logger.removeHandler(caplog.handler)


def assert_fused(model, expected, **arguments):
    assert type(model.visual) is VisionTower
    with launches() as kernels:
        assert worst_row(embed(model, **arguments), expected) < 5e-5
    assert any("attention" in name for name in kernels)


def edited(checkpoint, folder, edit):
    for file in checkpoint.iterdir():
        (folder / file.name).write_bytes(file.read_bytes())
    save_file(edit(load_file(checkpoint / "model.safetensors")), folder / "model.safetensors")
    return folder


def released_experts(weights):
    """vLLM reads Qwen3-VL's experts as they were released, and transformers 5 saves them transposed."""
    return {name: weight.mT.contiguous() if ".experts." in name else weight for name, weight in weights.items()}


@pytest.mark.parametrize("family", ["Qwen3VL", "Qwen3VLMoe", "Qwen3_5", "Qwen3_5Moe"])
def test_the_outer_model_loads_our_tower_and_it_equals_vllms(checkpoint, tmp_path, family):
    folder = checkpoint(family)
    config = configure(edited(folder, tmp_path, released_experts) if family == "Qwen3VLMoe" else folder)
    model, stock = load(config), load(config, stock=True)
    assert type(stock.visual) is Qwen3_VisionTransformer
    assert type(model).__name__ == f"{family}ForConditionalGeneration"
    assert model.visual.out_hidden_size == stock.visual.out_hidden_size
    assert model.state_dict().keys() == stock.state_dict().keys()
    assert_fused(model, embed(stock))


def test_the_plugin_acts_only_under_the_documented_variable():
    variable, _, value = example("vLLM", "sh").split()[0].partition("=")
    assert os.environ[variable] == value
    code = "import vllm.plugins as p; p.load_general_plugins(); from vllm import ModelRegistry as r; print(r.models)"
    environment = {name: value for name, value in os.environ.items() if name != variable}
    registry = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True)
    assert "Qwen3VLForConditionalGeneration" in registry.stdout
    assert "fusedvit.hosts.vllm" not in registry.stdout


def test_raw_levels_held_as_floats_are_normalised_too(checkpoint, expected):
    assert_fused(load(configure(checkpoint())), expected, convert=torch.Tensor.float)


def test_pixels_normalised_by_the_processor_are_left_alone(checkpoint):
    config, settings = configure(checkpoint(), mm_device_do_normalize=False), {"convert": lambda pixels: pixels / 255}
    assert_fused(load(config), embed(load(config, stock=True), **settings), **settings)


def test_the_models_norm_epsilon_is_used(checkpoint, expected):
    config = configure(checkpoint(), hf_overrides={"rms_norm_eps": 0.1})
    changed = embed(load(config, stock=True))
    assert worst_row(changed, expected) > 0.01
    assert_fused(load(config), changed)


def test_q_k_and_v_may_be_stored_apart(checkpoint, expected, tmp_path):
    assert_fused(load(configure(edited(checkpoint(), tmp_path, split_qkv))), expected)


def test_a_missing_third_fails_vllms_check(checkpoint, tmp_path):
    def without_k(weights):
        return {name: weight for name, weight in split_qkv(weights).items() if "1.attn.k.weight" not in name}

    with pytest.raises(ValueError, match=r"not initialized.*visual\.blocks\.1\.attn\.qkv\.weight"):
        load(configure(edited(checkpoint(), tmp_path, without_k)))


@pytest.mark.parametrize("mode", ["layerwise", "direct"])
def test_reloaded_weights_show_in_the_next_call(checkpoint, expected, tmp_path, monkeypatch, mode):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    config = configure(checkpoint())
    tower = load(configure(checkpoint(seed=1))).visual
    pixels = raw_pixels(IMAGE_GRID)
    assert worst_row(tower(pixels, IMAGE_GRID), expected[:7]) > 0.1
    weights = split_qkv(load_file(checkpoint() / "model.safetensors"))
    with set_current_vllm_config(config):
        if mode == "direct":
            record_checkpoint_layout(tower)
        start_reload(tower)
        for name, weight in weights.items():  # one call a tensor, as a trainer sends them
            if name.startswith("model.visual."):
                tower.load_weights([(name.removeprefix("model.visual."), weight)])
        finish_reload(tower, config.model_config, tower.device)
    assert worst_row(tower(pixels, IMAGE_GRID), expected[:7]) < 5e-5


def test_both_encoder_parallel_modes_on_two_ranks(checkpoint, expected, tmp_path):
    command = [sys.executable, "-m", "tests_vllm.rank", checkpoint(), tmp_path]
    ranks = [subprocess.Popen([*command, rank]) for rank in "01"]
    try:
        assert [rank.wait(timeout=400) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    for rank in "01":
        embeds = load_file(tmp_path / f"{rank}.safetensors")
        assert worst_row(embeds["weights"], expected) < 5e-5
        assert worst_row(embeds["data"], expected) < 5e-5


@pytest.mark.parametrize(
    ("reason", "settings"),
    [
        ("enable_tower_connector_lora", {"enable_lora": True, "enable_tower_connector_lora": True}),
        ("cudagraph_mm_encoder", {"compilation_config": {"cudagraph_mm_encoder": True}}),
        ("mm_encoder_attn_backend", {"mm_encoder_attn_backend": "TORCH_SDPA"}),
        ("hidden_act 'relu'", {"hf_overrides": {"vision_config": {"hidden_act": "relu"}}}),
    ],
)
def test_a_setting_that_we_cannot_honour_keeps_vllms_tower(checkpoint, said, reason, settings):
    assert type(initialize_model(configure(checkpoint(), **settings)).visual) is Qwen3_VisionTransformer
    assert reason in said()[-1]


def quantised(folder, spared):
    scheme = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    return initialize_model(
        configure(folder, dtype="bfloat16", hf_overrides={"quantization_config": scheme | {"ignored_layers": spared}})
    )


def test_only_a_quantised_tower_keeps_vllms(checkpoint, said):
    stock = quantised(checkpoint(), [])
    assert type(stock.visual) is Qwen3_VisionTransformer
    assert "is quantised" in said()[-1]
    layers = [f"model.{name}" for name, _ in stock.named_modules() if name.startswith("visual.")]
    assert type(quantised(checkpoint(), layers).visual) is VisionTower


def test_lora_on_the_language_model_keeps_our_tower(checkpoint, expected):
    assert_fused(load(configure(checkpoint(), enable_lora=True)), expected)


def test_an_instance_that_encodes_nothing_gets_no_tower(checkpoint):
    model = load(configure(checkpoint(), limit_mm_per_prompt={"image": 0, "video": 0}))
    assert isinstance(model.visual, StageMissingLayer)


def test_the_tower_alone_refuses_what_it_would_get_wrong(checkpoint):
    tower = VisionTower(configure(checkpoint()).model_config.hf_config.vision_config)
    with pytest.raises(fusedvit.CheckpointError, match=r"merger\.linear_fc1\.weight is torch\.float8_e4m3fn"):
        tower.load_weights([("merger.linear_fc1.weight", torch.ones(128, 128, dtype=torch.float8_e4m3fn))])
    with pytest.raises(fusedvit.InputError, match="encoder graphs"):
        tower(raw_pixels(IMAGE_GRID), IMAGE_GRID, encoder_metadata={})


@torch.inference_mode()
def through_vllm(folder, prompt, data):
    """The prompt's tokens and its embeddings, from vLLM's parser, processor and own model."""
    config = configure(folder, enable_mm_embeds=True)
    processor = MULTIMODAL_REGISTRY.create_processor(config.model_config)
    inputs = processor(prompt, processor.info.parse_mm_data(data))
    return inputs["prompt_token_ids"], torch.cat(
        load(config, stock=True).embed_multimodal(**inputs["mm_kwargs"].get_data())
    )


def test_the_example_of_precomputed_embeddings_equals_sending_the_image(checkpoint):
    request = run_example("Precomputed embeddings", checkpoint())["request"]
    tokens, embeds = through_vllm(checkpoint(), request["prompt"], request["multi_modal_data"])
    expected = through_vllm(checkpoint(), request["prompt"], {"image": Image.open(checkpoint() / "photo.jpg")})
    assert tokens == expected[0]
    assert worst_row(embeds, expected[1]) < 5e-5


def test_a_stored_video_equals_sending_the_video(checkpoint, tmp_path):
    frames, prompt = (
        np.stack([photo(seed) for seed in range(4)])[:, :32, :64],
        "<|vision_start|><|video_pad|><|vision_end|>",
    )
    output = dataclasses.replace(fusedvit.load(checkpoint()).encode(videos=[frames]), timestamps=((0.25, 1.25),))
    (tmp_path / "clip").write_bytes(b"".join(serialize(output, {})))
    tokens, embeds = through_vllm(checkpoint(), prompt, fusedvit.read_for_vllm(tmp_path / "clip"))
    metadata = {"fps": 2.0, "total_num_frames": 4, "frames_indices": [0, 1, 2, 3], "do_sample_frames": False}
    expected = through_vllm(checkpoint(), prompt, {"video": [(frames, metadata)]})
    assert tokens == expected[0]
    assert worst_row(embeds, expected[1]) < 5e-5


def test_several_stored_files_equal_sending_their_media(checkpoint, tmp_path):
    encoder, clips = fusedvit.load(checkpoint()), []
    for count, times in [(4, (0.25, 1.25)), (2, (0.25,))]:
        frames = np.stack([photo(seed + count) for seed in range(count)])[:, :32, :64]
        output = dataclasses.replace(encoder.encode(videos=[frames]), timestamps=(times,))
        fusedvit.write_embeddings(tmp_path / f"clip{count}", output)
        metadata = {"fps": 2.0, "total_num_frames": count, "frames_indices": list(range(count))}
        clips.append((frames, metadata | {"do_sample_frames": False}))
    fusedvit.write_embeddings(tmp_path / "photos", encoder.encode([photo(0), photo(1)]))
    prompt = "".join(f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "image", "video", "video"))
    stored = fusedvit.read_for_vllm(tmp_path / name for name in ("photos", "clip4", "clip2"))
    tokens, embeds = through_vllm(checkpoint(), prompt, stored)
    expected = through_vllm(checkpoint(), prompt, {"image": [photo(0), photo(1)], "video": clips})
    assert tokens == expected[0]
    assert worst_row(embeds, expected[1]) < 5e-5
