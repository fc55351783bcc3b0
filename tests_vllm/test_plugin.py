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
from vllm import ModelRegistry
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.reload import finish_reload, start_reload
from vllm.model_executor.model_loader.reload.direct import record_checkpoint_layout
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models.qwen3_vl import Qwen3_VisionTransformer
from vllm.model_executor.models.utils import StageMissingLayer
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.utils.torch_utils import set_default_torch_dtype

import fusedvit
from fusedvit.corpus.format import serialize
from fusedvit.hosts.vllm import VisionTower, logger
from fusedvit.kernels import platforms
from fusedvit.vit.synthetic import randomize
from tests.hosts.examples import example, photo, run_example
from tests.hosts.models import IMAGE_GRID, make_model, save_model, save_omni, tower_of
from tests.loader.checkpoints import split_qkv
from tests.support import launches, random_pixels, worst_row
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
    for tensors in (torch.nn.Module.named_parameters, torch.nn.Module.named_buffers):
        assert list(dict(tensors(model))) == list(dict(tensors(stock)))
    assert_fused(model, embed(stock))


def test_the_plugin_acts_only_under_the_documented_variable(checkpoint):
    variable, _, value = example("vLLM", "sh").split()[0].partition("=")
    assert os.environ[variable] == value
    assert "fusedvit" in ModelRegistry.resolve_model_cls.__module__
    code = "import vllm.plugins as p; p.load_general_plugins(); from vllm import ModelRegistry as r; "
    code += "print(r.resolve_model_cls.__module__)"
    environment = {name: value for name, value in os.environ.items() if name != variable}
    registry = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True)
    assert registry.stdout.splitlines()[-1] == "vllm.model_executor.models.registry"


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


@pytest.mark.parametrize("load_format", ["auto", "runai_streamer"])  # vLLM checks only the first
def test_a_missing_third_fails_at_start_up(checkpoint, tmp_path, load_format):
    def without_k(weights):
        return {name: weight for name, weight in split_qkv(weights).items() if "1.attn.k.weight" not in name}

    with pytest.raises((ValueError, fusedvit.CheckpointError), match=r"not (initialized|loaded).*1\.attn\.qkv\.weight"):
        load(configure(edited(checkpoint(), tmp_path, without_k), load_format=load_format))


def test_a_shard_with_part_of_a_weight_fails_at_start_up(checkpoint, tmp_path):
    state = {name: weight.clone() for name, weight in load(configure(checkpoint())).state_dict().items()}
    state["visual.merger.linear_fc1.bias"] = state["visual.merger.linear_fc1.bias"][:64]
    save_file(state, edited(checkpoint(), tmp_path, dict) / "model-rank-0-part-0.safetensors")
    with pytest.raises(fusedvit.CheckpointError, match=r"1 of .* not loaded whole.*: merger\.linear_fc1\.bias$"):
        load(configure(tmp_path, load_format="sharded_state"))


def test_the_language_models_profiling_run_warms_the_tower_and_loading_does_not(checkpoint, monkeypatch):
    """With `--skip-mm-profiling`, that run is all that happens before the first request."""
    with launches() as kernels:
        model = load(configure(checkpoint(), skip_mm_profiling=True))
        assert not kernels
        monkeypatch.setattr(model, "forward", lambda: None)
        model()
    assert kernels
    assert not model._forward_pre_hooks


@pytest.mark.parametrize("eager", [True, False])
def test_enforce_eager_turns_our_graphs_off(checkpoint, eager):
    model = initialize_model(configure(checkpoint(), enforce_eager=eager, compilation_config={"mode": 0}))
    assert model.visual.tower.runtime.options.graphs is not eager


@pytest.mark.parametrize(
    ("dtype", "arch", "hip", "reason"),
    [
        ("float16", 75, None, "sm_80"),
        ("bfloat16", 94, "7.0", "NVIDIA"),
        ("float32", 90, None, "bf16 and fp16"),
    ],
    ids=["T4", "ROCm", "fp32"],
)
def test_where_the_kernels_cannot_run_vllms_tower_stays(checkpoint, said, monkeypatch, dtype, arch, hip, reason):
    config = configure(checkpoint(), dtype=dtype)
    config.device_config.device = torch.device("cuda")
    monkeypatch.setenv("FUSEDVIT_BACKEND", "auto")
    monkeypatch.setattr(platforms, "_gpu_target", lambda _: platforms.Target(arch, sms=1))
    monkeypatch.setattr(torch.version, "hip", hip)
    with set_default_torch_dtype(config.model_config.dtype):
        assert type(initialize_model(config).visual) is Qwen3_VisionTransformer
    assert "the kernels cannot run" in said()[-1]
    assert reason in said()[-1]


@pytest.mark.parametrize(("family", "architecture"), [("Qwen3VL", "ColQwen3"), ("Qwen3_5", "ColQwen3_5")])
def test_a_retrieval_model_gets_our_tower(checkpoint, family, architecture):
    overrides = {"architectures": [architecture], "dim": 8, "retrieval_attention_contract": "causal"}
    config = configure(checkpoint(family), hf_overrides=overrides, load_format="dummy")
    model, stock = load(config), load(config, stock=True)
    assert type(model).__name__ == f"{architecture}Model"
    randomize(stock.visual)
    model.visual.load_state_dict(stock.visual.state_dict())
    assert_fused(model, embed(stock))


def test_omnis_tower_has_names_of_its_own(checkpoint, tmp_path):
    config = configure(save_omni(checkpoint(), tmp_path), load_format="dummy")
    ours, stock = load(config).visual, load(config, stock=True).visual
    weights = tower_of(make_model("Qwen3OmniMoeThinker")).state_dict()
    assert ours.load_weights(weights.items()) == stock.load_weights(weights.items()) == weights.keys()
    assert type(ours) is VisionTower
    pixels, grid = random_pixels(IMAGE_GRID), torch.tensor(IMAGE_GRID)
    assert worst_row(ours(pixels, grid), stock(pixels, grid)) < 5e-5


def test_a_subclass_of_the_tower_stays(checkpoint, said, monkeypatch):
    changed = type("Changed", (Qwen3_VisionTransformer,), {})
    monkeypatch.setattr("vllm.model_executor.models.qwen3_vl_moe.Qwen3_VisionTransformer", changed)
    assert type(initialize_model(configure(checkpoint("Qwen3VLMoe"))).visual) is changed
    assert "Changed is a different tower" in said()[-1]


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
