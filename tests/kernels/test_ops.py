"""Each portable op against its reference in fp64, fed by the ops before it."""

import dataclasses
import math
from unittest import mock

import numpy as np
import pytest
import torch

from bench import launches
from fusedvit.kernels import libraries, reference, rope
from fusedvit.kernels.inputs import Normalization, Pixels
from fusedvit.kernels.portable import patchify
from fusedvit.vit import plan
from fusedvit.vit.synthetic import TOWERS
from tests.support import DEVICE, DTYPES, TINY, TOY, make_tower, random_pixels, same_bits, toy, worst_row

LEVELS = Normalization((120.0, 127.5, 100.0), (50.0, 64.0, 70.0))


class Both:
    """A pass on the portable kernels, beside the reference ops with an fp64 copy of the tower."""

    def __init__(self, tower, batch, change=lambda op, tile: tile):
        self.backend = backend = launches.bind(tower, family="portable")
        tiles = {op: change(op, tile) for op, tile in backend.tiles(batch.tokens).items()}
        backend.refresh()
        self.embeds = backend.outputs(batch.tokens)[1]
        self.fused = backend.start(batch, tiles, (backend.outputs(batch.tokens)[0], self.embeds))
        self.steps = {step.spec.op: step for step in reversed(backend.steps)}  # the first block's
        self.ops = reference.ReferenceOps(batch.pixels.to(DEVICE), batch.segments, backend.geometry, libraries.sdpa)
        self.exact = make_tower(tower.config, torch.float64)
        self.exact.load_state_dict(tower.state_dict())
        self.block = self.exact.blocks[0]

    def run(self, op, **changes):
        """The op's output in fp64. A residual is left for the MLP to read."""
        step = self.steps[op]
        writes_residual = op in ("embed", "fc2")
        step = step._replace(spec=step.spec._replace(**changes))
        self.fused.run([step._replace(gamma=self.steps["fc1"].gamma) if writes_residual else step])
        out = self.fused.space.operands(step)[1]
        return out.double() * (16 if writes_residual and out.dtype == torch.float16 else 1)

    def embed(self):
        self.fused.run([self.steps["patchify"]])
        return self.run("embed"), self.ops.embed(self.exact.patch_embed.proj, self.exact.pos_embed)

    def fc1(self, x, activation):
        expected = self.ops.norm_fc1(x, self.block.norm2, self.block.mlp.linear_fc1, activation)
        return self.run("fc1", activation=activation), expected


def patches(tower, grid):
    pixels = random_pixels(grid, width=tower.config.patch_width).to(tower.dtype)
    return plan.from_patches(pixels, plan.read_grid(grid, tower.config), None, tower.config)


def roundings(count, dtype):
    return 1e-5 if dtype == torch.float32 else count * torch.finfo(dtype).eps / 2


@pytest.mark.parametrize("tma", [True, False])
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_mlp_matches_its_reference_on_ragged_tiles(dtype, tma):
    tower = make_tower(toy(patch_size=6, depth=1), dtype)  # K of 216, 144 and 208: no multiple of a tile
    both = Both(tower, patches(tower, [[1, 22, 6]]), lambda _, tile: tile._replace(tma=tile.tma and tma))
    stored = torch.float32 if dtype == torch.float32 else torch.float16  # the residual, for bf16 weights too
    x, x64 = both.embed()
    assert worst_row(x, x64) <= roundings(1, stored)
    branch, branch64 = both.fc1(x64, "gelu_tanh")
    assert worst_row(branch, branch64) <= roundings(2, dtype)
    expected = both.ops.linear_residual(branch, both.block.mlp.linear_fc2, x)
    assert worst_row(both.run("fc2"), expected) <= roundings(1, stored)
    assert worst_row(*both.fc1(expected, "silu")) <= roundings(2, dtype)


@pytest.mark.parametrize(
    ("dtype", "outlier"), [(torch.float32, 5000), (torch.float16, 5000), (torch.bfloat16, 200_000)]
)
@pytest.mark.parametrize("gain", [1, 40])
def test_layer_norm_survives_a_huge_channel(dtype, outlier, gain):
    tower = make_tower(toy(patch_size=2, depth=1), dtype)
    tower.patch_embed.proj.bias[7] = outlier
    tower.blocks[0].norm2.weight[7] = gain  # 5,000 x 40 is past fp16's range
    both = Both(tower, patches(tower, [[1, 4, 4]]))
    _, x64 = both.embed()
    assert worst_row(*both.fc1(x64, "gelu")) <= roundings(2, dtype)
    both.fused.run(both.backend.steps[-3:])
    assert worst_row(both.embeds[:, :96], both.exact.merger(x64, both.ops)) <= roundings(3, dtype)
    assert both.fused.space.hidden.dtype == dtype
    assert worst_row(both.fused.space.hidden, x64) <= roundings(2, dtype)


def test_a_mean_of_1000_deviations_does_not_cancel():
    tower = make_tower(toy(patch_size=2, depth=1))
    tower.patch_embed.proj.bias += 1000
    both = Both(tower, patches(tower, [[1, 4, 4]]))
    error = worst_row(*both.fc1(both.embed()[1], "gelu"))
    assert error < 1000 * 1e-6  # linear in the mean; E[x^2] - mean^2 would be off by 10%


@pytest.mark.parametrize("activation", ["gelu_tanh", "gelu", "silu"])
def test_activations_over_the_whole_range(activation):
    far = torch.tensor([20, 88, 200, 1e4, 1e13, 1e30])
    values = torch.cat([torch.linspace(-9, 9, 1011), far, -far, torch.tensor([math.nan])]).to(DEVICE)
    tower = make_tower(dataclasses.replace(TINY, intermediate_size=len(values)))
    tower.blocks[0].mlp.linear_fc1.weight.zero_()
    tower.blocks[0].mlp.linear_fc1.bias.copy_(values)
    both = Both(tower, patches(tower, [[1, 2, 2]]))
    ours, expected = both.fc1(both.embed()[1], activation)
    torch.testing.assert_close(ours, expected, rtol=4e-7, atol=2e-7, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_one_launch_folds_every_layer(dtype):
    tower = make_tower(toy(patch_size=2), dtype)
    backend = launches.bind(tower, family="portable")
    backend.refresh()
    folded = [step for step in backend.steps if step.folded is not None]
    assert [step.spec.op for step in folded] == ["qkv", "fc1"] * 2
    for step in folded:
        weight, bias, gamma, beta = (x.double() for x in (step.weight, step.bias, step.gamma, step.beta))
        expected = torch.stack([weight @ gamma, weight @ beta + bias])
        if step.spec.op == "qkv":
            expected = expected[:, rope.columns(backend.geometry, backend.device).order]
        assert worst_row(step.folded, expected) < 1e-6


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("config", [TOY, toy(patch_size=6)], ids=["16", "6"])
def test_bytes_are_cut_and_normalised_in_the_embedding(config, dtype):
    tower, side = make_tower(config, dtype), 2 * config.patch_size
    shapes = [(1, side, 3 * side, 3), (4, 2 * side, side, 3), (1, side, side, 3)]
    items = [
        torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(1)) for shape in shapes
    ]
    frames, _ = plan.from_frames(items, LEVELS, config)
    rows = reference.patches(Pixels(frames.pixels.data), frames.segments, config.geometry)
    for batch in (frames, frames._replace(pixels=Pixels(rows, LEVELS))):
        assert worst_row(*Both(tower, batch).embed()) <= roundings(2, dtype)


def positions_alone(grid, backend):
    tower = make_tower(dataclasses.replace(TINY, patch_size=1))
    tower.patch_embed.proj.weight.zero_()
    tower.patch_embed.proj.bias.zero_()
    batch = patches(tower, [grid])
    both = Both(tower, batch)
    with mock.patch.object(patchify, "ROWS", 2048 if DEVICE.type == "cpu" else patchify.ROWS):  # for the interpreter
        both.fused.run([both.steps["patchify"]] if backend == "triton" else [])
    x = both.fused.space.residual if backend == "triton" else both.ops.embed(tower.patch_embed.proj, tower.pos_embed)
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
    tower = make_tower(dataclasses.replace(TINY, patch_size=1))
    batch = patches(tower, [[1, *sides] for sides in zip(height, width, strict=True)])
    both = Both(tower, batch, lambda op, tile: tile._replace(rows=128))
    both.fused.run([both.steps["patchify"]])
    expected, opened = reference.locate(batch.segments, 2)[:, 0], both.fused.space.plan
    assert torch.equal(both.fused.space.position_ids.cpu().long(), expected)
    work = [(n, *entry[:3]) for n, entry in enumerate(opened.work.entries.view(-1, 4)[: opened.header[2]].tolist())]
    assert [length for *_, length, _ in work] == sorted((length for *_, length, _ in work), reverse=True)
    covered = [
        row for n, start, length, first in work for row in range(start, start + length)[(n - first) * 128 :][:128]
    ]
    assert sorted(covered) == list(range(len(expected)))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [28, 124])
def test_the_gemm_at_k_4304_repeats_bit_for_bit(rows):
    tower = make_tower(dataclasses.replace(TOWERS["8b"], depth=1, deepstack_visual_indexes=()), torch.bfloat16)
    both, results = Both(tower, patches(tower, [[1, rows, rows]])), []
    for _ in range(200):
        results = [*results[:1], [both.embed(), *map(both.run, ["fc1", "fc2", "fc1"])][-1]]
        assert same_bits(results[0], results[-1])
