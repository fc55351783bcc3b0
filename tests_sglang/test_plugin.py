import functools
import os
import pickle
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from sglang.srt.disaggregation.encoder import runtime
from sglang.srt.distributed.parallel_state import init_distributed_environment, initialize_model_parallel
from sglang.srt.models.qwen3_vl import Qwen3VLMoeVisionModel

from fusedvit import CheckpointError
from fusedvit.hosts.sglang import VisionTower
from tests.hosts.examples import example
from tests.hosts.models import IMAGE_GRID, make_model, save_model, save_omni, tower_of
from tests.support import launches, random_pixels, worst_row
from tests_sglang.engine import build, configure, embed, start


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def saved(family="Qwen3VL"):
        return save_model(tmp_path_factory.mktemp(family), family)

    configure(saved())
    init_distributed_environment(1, 0, f"file://{tmp_path_factory.mktemp('group') / 'store'}", 0, "gloo")
    initialize_model_parallel()
    return saved


def fill(model, folder, without="nothing"):
    weights = load_file(folder / "model.safetensors")
    model.load_weights((name, weight) for name, weight in weights.items() if "visual" in name and without not in name)
    return model


def assert_same_tensors(model, stock):
    """In the same order too: `remote_instance` broadcasts them without their names."""
    assert type(model.visual) is VisionTower
    for tensors in (torch.nn.Module.named_parameters, torch.nn.Module.named_buffers):
        ours, theirs = ([(name, tensor.shape) for name, tensor in tensors(each)] for each in (model, stock))
        assert ours == theirs


@pytest.mark.parametrize(
    ("family", "architecture"),
    [
        *((family, family) for family in ("Qwen3VL", "Qwen3VLMoe", "Qwen3_5", "Qwen3_5Moe")),
        ("Qwen3_5Moe", "InternS2Preview"),
    ],
)
def test_the_outer_model_loads_our_tower_and_it_equals_sglangs(checkpoint, family, architecture):
    folder, overrides = checkpoint(family), {"architectures": [f"{architecture}ForConditionalGeneration"]}
    model, stock = (fill(build(folder, stock=stock, overrides=overrides), folder) for stock in (False, True))
    assert [type(model).__name__] == overrides["architectures"]
    assert_same_tensors(model, stock)
    with launches() as kernels:
        assert worst_row(embed(model), embed(stock)) < 5e-5
    assert any("attention" in name for name in kernels)


@torch.no_grad()
def test_omnis_tower_has_names_of_its_own(checkpoint, tmp_path):
    folder, weights = save_omni(checkpoint(), tmp_path), tower_of(make_model("Qwen3OmniMoeThinker")).state_dict()
    model, stock = build(folder), build(folder, stock=True)
    for each in (model, stock):
        each.load_weights((f"thinker.visual.{name}", weight) for name, weight in weights.items())
    assert_same_tensors(model.thinker, stock.thinker)
    pixels, grid = random_pixels(IMAGE_GRID), torch.tensor(IMAGE_GRID)
    assert worst_row(model.thinker.visual(pixels, grid), stock.thinker.visual(pixels, grid)) < 5e-5


def test_a_weight_that_never_arrives_fails_at_start_up(checkpoint):
    model = fill(build(checkpoint()), checkpoint(), without="blocks.0.attn.qkv.bias")
    with pytest.raises(CheckpointError, match=r"not loaded whole.*: blocks\.0\.attn\.qkv_proj\.bias$"):
        start(model)


@pytest.mark.parametrize("settings", [{}, {"is_embedding": True}], ids=["generation", "embedding"])
def test_the_tower_is_warm_before_any_request(checkpoint, caplog, settings):
    caplog.set_level("INFO", "fusedvit")
    model = fill(build(checkpoint(), **settings), checkpoint())
    assert "serving the vision tower" not in caplog.text
    with launches() as kernels:
        start(model)
    assert kernels
    assert "fusedvit: serving the vision tower" in caplog.text


def test_disable_cuda_graph_turns_our_graphs_off(checkpoint):
    assert build(checkpoint(), cuda_graph_backend_decode="full").visual.tower.runtime.options.graphs
    assert not build(checkpoint(), disable_cuda_graph=True).visual.tower.runtime.options.graphs


@pytest.mark.parametrize(
    ("reason", "variables", "settings"),
    [
        ("mm_attention_backend is set", {}, {"mm_attention_backend": "sdpa"}),
        ("SGLANG_VIT_ENABLE_CUDA_GRAPH is set", {"SGLANG_VIT_ENABLE_CUDA_GRAPH": "1"}, {}),
        ("the kernels cannot run: the device is cpu", {"FUSEDVIT_BACKEND": "auto"}, {}),
    ],
)
def test_sglangs_tower_stays_where_ours_cannot_serve(checkpoint, monkeypatch, caplog, reason, variables, settings):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert type(build(checkpoint(), **settings).visual) is Qwen3VLMoeVisionModel
    assert f"because {reason}" in caplog.text


def test_the_processes_that_the_encoder_server_spawns_load_the_plugin():
    """A spawned process unpickles its target and calls it. Here SGLang's own targets only report."""
    code = """
import pickle, sys
from sglang.srt.disaggregation.encoder import runtime, server
from sglang.srt.model_loader import loader
server.launch_encoder = lambda rank: print("hooked", rank, hasattr(loader._initialize_model, "__wrapped__"))
rank, replica = pickle.load(sys.stdin.buffer)
rank(1)
print(replica.__module__)
"""
    targets = pickle.dumps((runtime.launch_encoder, runtime.launch_dp_worker))
    run = subprocess.run([sys.executable, "-c", code], input=targets, stdout=subprocess.PIPE, check=True)
    assert run.stdout.decode().splitlines()[-2:] == ["hooked 1 True", "fusedvit.hosts.sglang"]


def test_the_plugin_acts_only_under_the_documented_variable():
    variable, _, value = example("SGLang", "sh").split()[0].partition("=")
    assert os.environ[variable] == value
    code = "from sglang.srt.plugins import *; load_plugins(); assert 'fusedvit' not in str(HookRegistry._hooks)"
    environment = {name: value for name, value in os.environ.items() if name != variable}
    assert subprocess.run([sys.executable, "-c", code], env=environment).returncode == 0
