"""Each fused op against its twin in fp64, fed by the fused ops before it."""

import dataclasses
import math

import numpy as np
import pytest
import torch

from fusedvit.kernels import libraries, linear, schedule, tiles, twins
from fusedvit.kernels.inputs import Normalization, NormLinear, Pixels, Segments
from fusedvit.vit import fused, plan
from fusedvit.vit.synthetic import TOWERS
from tests.support import DEVICE, DTYPES, TINY, TOY, make_tower, random_pixels, same_bits, toy, worst_row

LEVELS = Normalization((120.0, 127.5, 100.0), (50.0, 64.0, 70.0))


def both(tower, batch, table=None):
    """The fused ops, and the twins with an fp64 copy of the tower."""
    table = table or tiles.for_device(DEVICE, tower.dtype)
    ops = fused.eager_ops(tower, batch, table)
    exact = make_tower(tower.config, torch.float64)
    exact.load_state_dict(tower.state_dict())
    return ops, twins.TorchOps(batch.pixels.to(DEVICE), batch.segments, tower.config.geometry, libraries.sdpa), exact


def patches(tower, grid):
    pixels = random_pixels(grid, width=tower.config.patch_width).to(tower.dtype)
    return plan.from_patches(pixels, np.array(grid), None, tower.config)


def mlp_in(tower):
    return NormLinear(tower.blocks[0].norm2, tower.blocks[0].mlp.linear_fc1)


def embed(ops, tower):
    return ops.embed(tower.patch_embed.proj, tower.pos_embed, mlp_in(tower))


def roundings(count, dtype):
    return 1e-5 if dtype == torch.float32 else count * torch.finfo(dtype).eps / 2


@pytest.mark.parametrize("tma", [True, False])
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_mlp_matches_its_twins_on_ragged_tiles(dtype, tma):
    tower = make_tower(toy(patch_size=6), dtype)  # K of 216, 144 and 208: no multiple of a tile
    table = {
        op: dataclasses.replace(tile, tma=tile.tma and tma) for op, tile in tiles.for_device(DEVICE, dtype).items()
    }
    ops, twin, exact = both(tower, patches(tower, [[1, 22, 6]]), table)
    x, x64 = embed(ops, tower), embed(twin, exact)
    assert worst_row(x.x, x64) <= roundings(1, dtype)
    branch, branch64 = ops.expand(x, mlp_in(tower), "gelu_tanh"), twin.expand(x64, mlp_in(exact), "gelu_tanh")
    assert worst_row(branch, branch64) <= roundings(2, dtype)
    expected = twin.add(x.x.double(), branch.double(), exact.blocks[0].mlp.linear_fc2, None)
    x = ops.add(x, branch, tower.blocks[0].mlp.linear_fc2, mlp_in(tower))
    assert worst_row(x.x, expected) <= roundings(1, dtype)
    assert worst_row(ops.expand(x, mlp_in(tower), "silu"), twin.expand(expected, mlp_in(exact), "silu")) <= roundings(
        2, dtype
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("gain", [1, 40])
def test_layer_norm_survives_a_channel_at_5000(dtype, gain):
    tower = make_tower(toy(patch_size=2), dtype)
    tower.patch_embed.proj.bias[7] = 5000
    tower.blocks[0].norm2.weight[7] = gain  # 5,000 x 40 is past fp16's range
    ops, twin, exact = both(tower, patches(tower, [[1, 4, 4]]))
    x, x64 = embed(ops, tower), embed(twin, exact)
    assert worst_row(ops.expand(x, mlp_in(tower), "gelu"), twin.expand(x64, mlp_in(exact), "gelu")) <= roundings(
        2, dtype
    )
    merged = [
        o.merge(s, NormLinear(t.merger.norm, t.merger.linear_fc1), t.merger.linear_fc2, 0)
        for o, s, t in [(ops, x, tower), (twin, x64, exact)]
    ]
    assert worst_row(*merged) <= roundings(3, dtype)


def test_a_mean_of_1000_deviations_does_not_cancel():
    tower = make_tower(toy(patch_size=2))
    tower.patch_embed.proj.bias += 1000
    ops, twin, exact = both(tower, patches(tower, [[1, 4, 4]]))
    ours, expected = (
        ops.expand(embed(ops, tower), mlp_in(tower), "gelu"),
        twin.expand(embed(twin, exact), mlp_in(exact), "gelu"),
    )
    assert worst_row(ours, expected) < 1000 * 1e-6  # linear in the mean; E[x^2] - mean^2 would be off by 10%


@pytest.mark.parametrize("activation", ["gelu_tanh", "gelu", "silu"])
def test_activations_over_the_whole_range(activation):
    far = torch.tensor([20, 88, 200, 1e4, 1e13, 1e30])
    values = torch.cat([torch.linspace(-9, 9, 1011), far, -far, torch.tensor([math.nan])]).to(DEVICE)
    layer = torch.nn.Linear(16, len(values), device=DEVICE).requires_grad_(False)
    layer.weight.zero_()
    layer.bias.copy_(values)
    live, out = torch.tensor([1], dtype=torch.int32, device=DEVICE), torch.empty(1, len(values), device=DEVICE)
    tile = tiles.for_device(DEVICE, torch.float32)["merger"]
    linear.merger_linear(torch.zeros(1, 16, device=DEVICE), layer, activation, out, live, 1, tile)
    expected = twins.ACTIVATIONS[activation](values.double())
    torch.testing.assert_close(out[0].double(), expected, rtol=4e-7, atol=2e-7, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("config", [TOY, toy(patch_size=6)], ids=["16", "6"])
def test_bytes_are_cut_and_normalised_in_the_embedding(config, dtype):
    tower, side = make_tower(config, dtype), 2 * config.patch_size
    shapes = [(1, side, 3 * side, 3), (4, 2 * side, side, 3), (1, side, side, 3)]
    items = [
        torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(1)) for shape in shapes
    ]
    frames, _ = plan.from_frames(items, LEVELS, config, pin=False)
    rows = twins.patches(Pixels(frames.pixels.data), frames.segments, config.geometry)
    for batch in (frames, frames._replace(pixels=Pixels(rows, LEVELS))):
        ops, twin, exact = both(tower, batch)
        assert worst_row(embed(ops, tower).x, embed(twin, exact)) <= roundings(2, dtype)


def positions_alone(grid, backend):
    tower = make_tower(dataclasses.replace(TINY, patch_size=1))
    tower.patch_embed.proj.weight.zero_()
    tower.patch_embed.proj.bias.zero_()
    batch = patches(tower, [grid])
    table = tiles.for_device(DEVICE, tower.dtype)
    if DEVICE.type == "cpu":  # fewer programs for the interpreter
        table = table | {"embed": tiles.Tile(2048, 32, 16)}
    ops, twin, _ = both(tower, batch, table)
    x = embed(ops, tower).x if backend == "triton" else embed(twin, tower)
    picture = x.view(grid[1] // 2, grid[2] // 2, 2, 2, -1).transpose(1, 2).reshape(grid[1], grid[2], -1)
    return picture, tower.pos_embed.weight.view(48, 48, -1)


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_a_48_by_48_grid_gets_the_table_itself(backend):
    assert torch.equal(*positions_alone([1, 48, 48], backend))


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_a_larger_grid_is_bilinear_with_the_tables_corners(backend):
    picture, table = positions_alone([1, 112, 160], backend)
    assert torch.equal(picture[::111, ::159], table[::47, ::47])
    resized = torch.nn.functional.interpolate(
        table.permute(2, 0, 1)[None], (112, 160), mode="bilinear", align_corners=True
    )
    torch.testing.assert_close(picture, resized[0].permute(1, 2, 0), rtol=0, atol=2e-5)


def test_the_plan_covers_every_patch_once_longest_first():
    height, width = np.random.default_rng(0).integers(1, 12, (2, 37)) * 2
    segments = Segments(height, width, np.ones(37, np.int64))
    capacity = schedule.Capacity.up_to(8192, 40, 128)
    buffer = torch.from_numpy(schedule.pack(segments, capacity, 128, 16)).to(DEVICE)
    opened = schedule.locate(buffer, capacity, TOY.geometry)
    expected = twins.locate(segments, 2).flatten(1)
    assert torch.equal(opened.places[: len(expected), :4].cpu().long(), expected)
    work = [(n, *entry[:3]) for n, entry in enumerate(opened.work.view(-1, 4).tolist()) if entry[1]]
    assert [length for *_, length, _ in work] == sorted((length for *_, length, _ in work), reverse=True)
    covered = [
        row for n, start, length, first in work for row in range(start, start + length)[(n - first) * 128 :][:128]
    ]
    assert sorted(covered) == list(range(len(expected)))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [28, 124])
def test_the_gemm_at_k_4304_repeats_bit_for_bit(rows):
    tower = make_tower(dataclasses.replace(TOWERS["8b"], depth=1, deepstack_visual_indexes=()), torch.bfloat16)
    ops, _, _ = both(tower, patches(tower, [[1, rows, rows]]))
    results = []
    for _ in range(200):
        x = embed(ops, tower)
        x = ops.add(x, ops.expand(x, mlp_in(tower), "gelu_tanh"), tower.blocks[0].mlp.linear_fc2, mlp_in(tower))
        results = [*results[:1], ops.expand(x, mlp_in(tower), "gelu_tanh")]
        assert same_bits(results[0], results[-1])
