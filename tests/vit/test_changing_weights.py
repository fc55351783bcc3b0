"""Weights that are edited, replaced, hooked, moved or trained."""

import copy
import gc
import pickle
import weakref

import pytest
import torch

from fusedvit.vit import runtime
from tests.support import (
    TINY,
    assert_matches_stock,
    launches,
    make_tower,
    same_bits,
    stock_embeds,
    stock_twin,
    worst_row,
)
from tests.vit.tiny import BOTH, GRID, PIXELS


@BOTH
@pytest.mark.parametrize("name", ["pos_embed.weight", "blocks.0.attn.qkv.weight", "blocks.0.norm2.bias"])
def test_an_edit_through_data_shows_in_the_next_call(backend, name):
    tower = make_tower(TINY, backend=backend)
    before = tower(PIXELS, GRID).embeds
    tower.get_parameter(name).data.mul_(-2)
    assert worst_row(assert_matches_stock(tower, PIXELS, GRID).embeds, before) > 1e-2


def replace_parameter(tower):
    tower.blocks[0].attn.qkv.weight = torch.nn.Parameter(-tower.blocks[0].attn.qkv.weight, requires_grad=False)


def replace_layer(tower):
    tower.blocks[0].norm2 = make_tower(TINY, seed=1).blocks[0].norm2


def move(tower):
    tower.blocks[0].mlp.linear_fc1.weight.data = -tower.blocks[0].mlp.linear_fc1.weight.data


def transpose(tower):
    tower.blocks[0].attn.proj.weight.data = tower.blocks[0].attn.proj.weight.data.T


def hook(tower):
    tower.blocks[0].mlp.linear_fc1.register_forward_hook(lambda *call: -call[-1])


def widen_eps(tower):
    tower.blocks[0].norm1.eps = 10.0


@pytest.mark.parametrize("change", [replace_parameter, replace_layer, move, transpose, hook, widen_eps])
def test_a_change_shows_in_the_very_next_call(change):
    tower, expected = make_tower(TINY, backend="triton"), make_tower(TINY, backend="torch")
    before = [tower(PIXELS, GRID).embeds for _ in range(2)][1]
    for _ in range(2):
        change(tower)
        change(expected)
        out = tower(PIXELS, GRID).embeds
        assert worst_row(out, expected(PIXELS, GRID).embeds) < 5e-5
        assert before is None or worst_row(out, before) > 1e-2
        before = None


def test_a_weight_that_is_not_contiguous_is_copied_anew_on_every_call():
    tower = make_tower(TINY, backend="triton")
    transpose(tower)
    tower(PIXELS, GRID)
    tower.blocks[0].attn.proj.weight.data.mul_(-2)
    assert_matches_stock(tower, PIXELS, GRID)


def test_the_kernels_launch_before_the_walk_unless_a_weight_has_moved(monkeypatch):
    tower, inspect_tree = make_tower(TINY, backend="triton"), runtime.inspect_tree
    tower(PIXELS, GRID)
    with launches() as names:
        monkeypatch.setattr(runtime, "inspect_tree", lambda *given: names.append("walk") or inspect_tree(*given))
        tower(PIXELS, GRID)
        assert (names[0], names[-1], names.count("walk")) == ("fold", "walk", 1)
        names.clear()
        move(tower)
        tower(PIXELS, GRID)
        assert names[0] == "walk"


def test_replaced_weights_are_let_go_by_the_next_call():
    tower = make_tower(TINY, backend="triton")
    tower(PIXELS, GRID)
    old = weakref.ref(tower.blocks[0].attn.qkv.weight)
    tower.blocks[0].attn.qkv = torch.nn.Sequential(copy.deepcopy(tower.blocks[0].attn.qkv))
    tower(PIXELS, GRID)
    gc.collect()
    assert old() is None


@pytest.mark.parametrize("assign", [False, True])
def test_a_frozen_tower_walks_and_folds_only_when_weights_are_loaded(assign, monkeypatch):
    tower, inspect_tree = make_tower(TINY, backend="triton").freeze().warmup(), runtime.inspect_tree
    other = make_tower(TINY, seed=1)
    with launches() as names:
        monkeypatch.setattr(runtime, "inspect_tree", lambda *given: names.append("walk") or inspect_tree(*given))
        tower(PIXELS, GRID)
        assert {"walk", "fold"}.isdisjoint(names)
        tower.load_state_dict(other.state_dict(), assign=assign)
        for _ in range(2):
            assert_matches_stock(tower, PIXELS, GRID)
    assert names.count("walk") == names.count("fold") == 1


def test_gradients_are_served_even_when_the_attention_kernel_is_asked_for():
    tower = make_tower(TINY, backend="triton", attention="triton").requires_grad_()
    assert tower(PIXELS, GRID).embeds.requires_grad


def test_lora_on_qkv_equals_stock_unmerged_and_merged_and_gets_gradients():
    peft = pytest.importorskip("peft")
    tower = make_tower(TINY, backend="triton")
    models = []
    for model in (stock_twin(tower), tower):
        torch.manual_seed(0)
        models.append(
            peft.inject_adapter_in_model(
                peft.LoraConfig(r=2, target_modules=["attn.qkv"], init_lora_weights=False), model
            )
        )
    stock, tower = models
    ours, expected = tower(PIXELS, GRID).embeds, stock_embeds(stock, PIXELS, GRID)
    assert worst_row(ours, expected) < 5e-5
    gradients = [
        torch.autograd.grad(out.square().sum(), [p for p in model.parameters() if p.requires_grad])
        for out, model in [(ours, tower), (expected, stock)]
    ]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)
    with torch.no_grad():
        assert worst_row(tower(PIXELS, GRID).embeds, expected) < 5e-5
        layer = tower.blocks[0].attn.qkv
        layer.merge()
        tower.blocks[0].attn.qkv = layer.get_base_layer()
        assert tower.backend == "triton"
        assert worst_row(tower(PIXELS, GRID).embeds, expected) < 5e-5


def test_gradients_of_weights_and_pixels_equal_stocks():
    tower = make_tower(TINY, backend="triton").requires_grad_()
    stock, pixels = stock_twin(tower).requires_grad_(), PIXELS.clone().requires_grad_()
    names = [name for name, _ in tower.named_parameters()]
    ours = torch.autograd.grad(tower(pixels, GRID).embeds.square().sum(), [pixels, *map(tower.get_parameter, names)])
    expected = torch.autograd.grad(
        stock_embeds(stock, pixels, GRID).square().sum(), [pixels, *map(stock.get_parameter, names)]
    )
    torch.testing.assert_close(ours, expected, rtol=1e-3, atol=1e-4)
    assert tower.requires_grad_(False)(pixels, GRID).embeds.requires_grad


@pytest.mark.parametrize("name", ["blocks.0", "blocks.0.mlp.linear_fc1", "patch_embed.proj", "pos_embed"])
def test_a_hook_is_honoured(name):
    tower = make_tower(TINY, backend="triton")
    stock = stock_twin(tower)
    for model in (tower, stock):
        model.get_submodule(name).register_forward_hook(lambda *call: call[-1] * 3)
    assert name in tower.runtime.fallback_reason(tower)
    assert worst_row(tower(PIXELS, GRID).embeds, stock_embeds(stock, PIXELS, GRID)) < 5e-5


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda tower: pickle.loads(pickle.dumps(tower))])
def test_a_copy_has_its_own_weights_and_the_same_options(duplicate):
    tower = make_tower(TINY, backend="triton").freeze()
    before, twin = tower(PIXELS, GRID).embeds, duplicate(tower)
    tower.pos_embed.weight.zero_()
    assert same_bits(twin(PIXELS, GRID).embeds, before)
