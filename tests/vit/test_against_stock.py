"""The whole tower against transformers."""

import dataclasses

import pytest
import torch

from bench import trained
from bench.launches import HALF
from fusedvit.kernels import reference
from fusedvit.kernels.first_use import relative_error
from fusedvit.vit import plan
from fusedvit.vit.synthetic import TOWERS
from tests.support import (
    DEVICE,
    DTYPES,
    TINY,
    TINY_WIDTH,
    TOY,
    assert_matches_stock,
    launches,
    make_tower,
    random_pixels,
    stock_embeds,
    stock_twin,
    toy,
    worst_row,
)

MIXED = [[1, 22, 6], [2, 2, 4], [1, 8, 8]]  # an image past one tile, a video, and exactly one block of keys


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("config", [TOY, toy(hidden_size=128)], ids=["72", "64"])
def test_a_mixed_batch(config, dtype, backend):
    tower = make_tower(config, dtype, backend=backend)
    assert tower.backend == backend
    assert_matches_stock(tower, random_pixels(MIXED), MIXED)


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_the_last_hidden_state(backend):
    tower, grid = make_tower(TINY, backend=backend), torch.tensor([[2, 4, 6]], device=DEVICE)
    stock, pixels, seen = stock_twin(tower), random_pixels(grid, width=TINY_WIDTH), []
    stock.blocks[-1].register_forward_hook(lambda *call: seen.append(call[-1]))
    stock(pixels, grid_thw=grid)
    assert worst_row(tower(pixels, grid).last_hidden_state, seen[0]) < 5e-5


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize(
    "changes",
    [
        {"hidden_size": 32, "num_heads": 4},
        {"hidden_size": 36, "num_heads": 3, "intermediate_size": 22, "out_hidden_size": 10},
        {"hidden_size": 176, "num_heads": 2, "hidden_act": "silu"},
        {"spatial_merge_size": 1, "temporal_patch_size": 1, "num_position_embeddings": 16, "hidden_act": "gelu"},
        {"depth": 3, "deepstack_visual_indexes": (2, 0)},
        {"deepstack_visual_indexes": ()},
    ],
    ids=["heads of 8", "unaligned", "heads of 88", "no merge", "taps out of order", "no taps"],
)
def test_other_shapes_of_tower(changes, backend):
    config, grid = dataclasses.replace(TINY, **changes), [[1, 4, 6]]
    assert_matches_stock(make_tower(config, backend=backend), random_pixels(grid, width=config.patch_width), grid)


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_rope_theta_is_honoured(backend):
    tower, grid = make_tower(dataclasses.replace(TINY, rope_theta=50.0), backend=backend), [[1, 6, 8]]
    pixels = random_pixels(grid, width=TINY_WIDTH)
    assert worst_row(tower(pixels, grid).embeds, make_tower(TINY)(pixels, grid).embeds) > 1e-2
    if hasattr(stock_twin(tower).config, "default_rope_type"):  # earlier transformers always take 10000
        assert_matches_stock(tower, pixels, grid)


@pytest.mark.parametrize("attention", ["sdpa", pytest.param("flash2", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_attention_from_a_library(backend, attention):
    dtype, grid = torch.float32 if attention == "sdpa" else torch.bfloat16, [[2, 4, 2], [1, 2, 6]]
    tower = make_tower(toy(patch_size=2), dtype, backend=backend, attention=attention)
    with launches() as names:
        assert_matches_stock(tower, random_pixels(grid, width=24), grid)
    assert "attention" not in names
    assert ("qkv" in names) == (backend == "triton")


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_a_wide_image_keeps_fp32_angles_after_a_cast(backend):
    grid = [[1, 2, 400]]
    cast = make_tower(TINY, backend=backend).bfloat16()
    with torch.device("meta"):
        born = type(cast)(TINY, backend=backend).requires_grad_(False)
    born.load_state_dict(cast.state_dict(), assign=True)
    pixels = random_pixels(grid, width=TINY_WIDTH)
    assert torch.equal(assert_matches_stock(cast, pixels, grid).embeds, born(pixels, grid).embeds)


def test_rows_with_a_mean_far_above_their_deviation():
    tower, grid = make_tower(toy(patch_size=2), torch.bfloat16, backend="triton"), [[1, 8, 8]]
    tower.patch_embed.proj.bias += 30
    assert_matches_stock(tower, random_pixels(grid, width=24), grid)


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)])
def test_one_block_at_the_full_8b_width(dtype):
    config, grid = (
        dataclasses.replace(TOWERS["8b"], depth=1, deepstack_visual_indexes=(), out_hidden_size=128),
        [[1, 4, 6]],
    )
    assert_matches_stock(make_tower(config, dtype, backend="triton"), random_pixels(grid), grid)


def on_photograph(tower, side):
    (pixels, segments), grid = plan.from_frames(
        [trained.photograph(side * tower.config.patch_size)], HALF, tower.config
    )
    return reference.patches(pixels, segments, tower.config.geometry).to(DEVICE), grid


@pytest.mark.network
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float16, marks=pytest.mark.slow), torch.bfloat16])
def test_a_trained_block_on_its_real_outliers(dtype):
    """ViT-base's ninth block. The position table holds its input, which spares the interpreter eight blocks."""
    whole, seen = trained.tower(trained.VIT).to(DEVICE), []
    whole.blocks[8].register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0]))
    whole(*on_photograph(whole, 14))
    rows = seen[0][seen[0].abs().amax(1).topk(36).indices]
    assert rows.abs().max() > 300
    config = dataclasses.replace(whole.config, depth=1, patch_size=1, num_position_embeddings=36, spatial_merge_size=1)
    tower = make_tower(config, backend="triton")
    tower.blocks[0] = whole.blocks[8]
    tower.blocks[0]._forward_pre_hooks.clear()
    tower.pos_embed.weight.copy_(rows)
    assert tower.to(dtype).backend == "triton"
    assert_matches_stock(tower, torch.zeros(36, 6, device=DEVICE), [[1, 6, 6]])


@pytest.mark.slow
@pytest.mark.network
@pytest.mark.parametrize(("model", "dtype"), [(trained.VIT, torch.bfloat16), (trained.DINO, torch.float32)])
def test_a_whole_trained_tower_on_a_photograph(model, dtype):
    source = trained.tower(model)
    tower = make_tower(source.config, dtype, backend="triton")
    tower.load_state_dict(source.state_dict())
    assert_matches_stock(tower, *on_photograph(tower, 8))


def share_of_stocks_error(tower, pixels, grid):
    pixels = pixels.bfloat16()
    exact, stock = (stock_embeds(stock_twin(tower, dtype), pixels, grid) for dtype in (torch.float32, torch.bfloat16))
    share = relative_error(tower(pixels, grid).embeds, exact) / relative_error(stock, exact)
    print(f"{share:.2f} of stock's error")
    return share


@pytest.mark.parametrize(
    "config",
    [
        pytest.param(toy(depth=27, patch_size=4, deepstack_visual_indexes=(8, 16, 24)), marks=pytest.mark.slow),
        pytest.param(TOWERS["8b"], marks=pytest.mark.gpu),
    ],
)
def test_a_deep_random_tower_has_at_most_0_6_of_stocks_error(config):
    tower, grid = make_tower(config, torch.bfloat16, backend="triton"), [[1, 8, 8]]
    assert share_of_stocks_error(tower, random_pixels(grid, width=config.patch_width), grid) <= 0.6


@pytest.mark.slow
@pytest.mark.network
def test_trained_siglip2_has_at_most_0_7_of_stocks_error():
    source = trained.tower(trained.SIGLIP)
    tower = make_tower(source.config, torch.bfloat16, backend="triton")
    tower.load_state_dict(source.state_dict())
    assert share_of_stocks_error(tower, *on_photograph(tower, 10)) <= 0.7


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["8b", "2b"])
def test_a_real_size_tower(name, dtype):
    grid = [[1, 64, 64], [3, 22, 40], [1, 28, 28]]
    assert_matches_stock(make_tower(TOWERS[name], dtype, backend="triton"), random_pixels(grid), grid)
