import functools
import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed.parallel_state import init_distributed_environment, initialize_model_parallel
from sglang.srt.layers.rotary_embedding import base as rotary
from sglang.srt.model_loader.loader import _initialize_model
from sglang.srt.models.qwen3_vl import Qwen3VLMoeVisionModel
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import SpawnRanks, publish
from sglang.srt.server_args import ServerArgs

from fusedvit.hosts.sglang import VisionTower
from tests.hosts.examples import example
from tests.hosts.models import IMAGE_GRID, VIDEO_GRID, save_model
from tests.support import launches, random_pixels, worst_row


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def saved(family="Qwen3VL"):
        return save_model(tmp_path_factory.mktemp(family), family)

    load_plugins()
    configure(saved())
    init_distributed_environment(1, 0, f"file://{tmp_path_factory.mktemp('group') / 'store'}", 0, "gloo")
    initialize_model_parallel()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rotary, "_is_cpu", True)  # or SGLang's rotary layer imports a GPU kernel
        yield saved


def configure(folder, **settings):
    text = json.loads((folder / "config.json").read_text())["text_config"] | {"full_attention_interval": 2}
    settings["json_model_override_args"] = json.dumps({"text_config": text})
    arguments = ServerArgs(model_path=str(folder), device="cpu", dtype="float32", disable_radix_cache=True, **settings)
    publish(arguments, role="scheduler", ranks=SpawnRanks(0))
    return ModelConfig.from_server_args(arguments)


def build(folder, **settings):
    return _initialize_model(configure(folder, **settings), LoadConfig())


def load(model, folder, without="nothing"):
    weights = load_file(folder / "model.safetensors")
    model.load_weights((name, weight) for name, weight in weights.items() if "visual" in name and without not in name)
    return model


@torch.no_grad()
def embed(model):
    """Two images and a video, through the outer model."""
    images = [
        SimpleNamespace(feature=random_pixels([grid]), image_grid_thw=torch.tensor([grid])) for grid in IMAGE_GRID
    ]
    video = SimpleNamespace(feature=random_pixels(VIDEO_GRID), video_grid_thw=torch.tensor(VIDEO_GRID))
    return torch.cat([model.get_image_feature(images), model.get_video_feature([video])])


@pytest.mark.parametrize("family", ["Qwen3VL", "Qwen3VLMoe", "Qwen3_5", "Qwen3_5Moe"])
def test_the_outer_model_loads_our_tower_and_it_equals_sglangs(checkpoint, family):
    folder = checkpoint(family)
    model = load(build(folder), folder)
    assert type(model.visual) is VisionTower
    with launches() as kernels:
        actual = embed(model)
    assert any("attention" in name for name in kernels)
    ours, model.visual = model.visual, Qwen3VLMoeVisionModel(configure(folder).hf_config.vision_config)
    assert ours.state_dict().keys() == model.visual.state_dict().keys()
    assert worst_row(actual, embed(load(model, folder))) < 5e-5


def test_the_data_parallel_encoder_gives_the_same(checkpoint):
    sharded = load(build(checkpoint(), mm_enable_dp_encoder=True), checkpoint())
    assert sharded.use_data_parallel
    assert type(sharded.visual) is VisionTower
    assert torch.equal(embed(sharded), embed(load(build(checkpoint()), checkpoint())))


def test_a_weight_that_never_arrives_cannot_pass_for_a_result(checkpoint):
    assert embed(load(build(checkpoint()), checkpoint(), without="blocks.0.attn.qkv.bias")).isnan().all()


def test_a_setting_that_we_cannot_honour_keeps_sglangs_tower(checkpoint, monkeypatch, caplog):
    assert type(build(checkpoint(), mm_attention_backend="sdpa").visual) is Qwen3VLMoeVisionModel
    assert "because mm_attention_backend is set" in caplog.text
    monkeypatch.setenv("SGLANG_VIT_ENABLE_CUDA_GRAPH", "1")
    assert type(build(checkpoint()).visual) is Qwen3VLMoeVisionModel
    assert "because SGLANG_VIT_ENABLE_CUDA_GRAPH is set" in caplog.text


def test_the_plugin_acts_only_under_the_documented_variable():
    variable, _, value = example("SGLang", "sh").split()[0].partition("=")
    assert os.environ[variable] == value
    code = "from sglang.srt.plugins import *; load_plugins(); assert 'fusedvit' not in str(HookRegistry._hooks)"
    environment = {name: value for name, value in os.environ.items() if name != variable}
    assert subprocess.run([sys.executable, "-c", code], env=environment).returncode == 0
