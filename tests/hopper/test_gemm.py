"""Each GEMM at the real widths, alone, with fewer rows than its buffers hold and NaN in the rest."""

import dataclasses
import functools

import pytest
import torch
import torch.nn.functional as F

from bench import launches
from fusedvit.kernels import heads, libraries, reference, rope, schedule
from fusedvit.kernels.fused import FusedPass
from fusedvit.kernels.inputs import Pixels, Segments
from fusedvit.kernels.workspace import Buffers
from fusedvit.vit.synthetic import TOWERS
from tests.hopper.tiles import tiles_of
from tests.support import DEVICE, make_tower, same_bits, worst_row

SEGMENTS = Segments([10, 2], [12, 10], [2, 2])
TOKENS, CAPACITY = 140, 400
SMS = 7  # divides no op's number of tiles, so a tile with a relay takes it
BF16_ROUNDING, FP16_ROUNDING = 2.0**-8, 2.0**-11


@functools.lru_cache(1)
def bound(name):
    tower = make_tower(dataclasses.replace(TOWERS[name], depth=1, deepstack_visual_indexes=()), torch.bfloat16)
    return tower, launches.bind(tower)


def noise(rows, columns):
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(columns)).to(DEVICE)


def moments(x):
    parts = x.unflatten(1, (-1, 128))
    return torch.stack([parts.mean(2), 128 * parts.var(2, correction=0)], dim=2)


def norm_inputs(step, space, backend):
    """Leave what the residual's writer and the fold would, and return linear(norm(x))."""
    x, (weight, bias, gamma, beta) = 3 * noise(TOKENS, step.spec.k) + 0.5, (part.float() for part in step[1:5])
    space.scaled[:TOKENS], space.moments[:TOKENS] = x * gamma, moments(x)
    order = rope.columns(backend.geometry, backend.device).order if step.spec.op == "qkv" else slice(None)
    step.folded.copy_(torch.stack([weight @ gamma, weight @ beta + bias])[:, order])
    return F.linear(F.layer_norm(x, gamma.shape, gamma, beta, 1e-6), weight, bias)


def qkv(step, space, backend):
    geometry, size = backend.geometry, backend.geometry.head_size
    y = norm_inputs(step, space, backend).view(TOKENS, 3, geometry.heads, size)
    ops = reference.ReferenceOps(Pixels(y), SEGMENTS, geometry, libraries.sdpa)
    space.position_ids[:TOKENS] = ops._positions[:, 0]
    y[:, :2] = reference.rotate(y[:, :2], ops._cos, ops._sin).unflatten(3, (2, -1)).transpose(3, 4).flatten(3)
    y[:, 0] *= heads.softmax_scale(size)
    expected = F.pad(y, (0, size - 64), value=1.0).view(3 * TOKENS, -1)
    yield
    stored = torch.cat([part[:, :TOKENS] for part in space.heads if part is not None], dim=2)
    yield [(stored.transpose(0, 1).reshape(3 * TOKENS, -1), expected, BF16_ROUNDING)]


def fc1(step, space, backend):
    expected = F.gelu(norm_inputs(step, space, backend), approximate="tanh")
    yield
    yield [(space.operands(step)[1][:TOKENS], expected, BF16_ROUNDING)]


def linear(step, space):
    rows, source = TOKENS // step.spec.window, space.operands(step)[0]
    source[:rows] = noise(rows, step.spec.k)
    return F.linear(source[:rows].float(), step.weight.float().flatten(1), step.bias.float())


def residual(step, space, backend):
    space.residual[:TOKENS] = noise(TOKENS, step.spec.n) / 16
    space.residual[5, 3] = 200_000 / 16
    y = 16 * space.residual[:TOKENS].float() + linear(step, space)
    yield
    yield [
        (space.residual[:TOKENS], y / 16, FP16_ROUNDING),
        (space.scaled[:TOKENS], y * step.gamma, BF16_ROUNDING),
        *((space.moments[:TOKENS, :, i], moments(y)[..., i], 1e-4) for i in (0, 1)),
    ]


def merger(step, space, backend):
    y = linear(step, space)
    yield
    yield [(space.operands(step)[1][: len(y)], F.gelu(y) if step.spec.activation else y, BF16_ROUNDING)]


CASES = {
    "embed": residual,
    "qkv": qkv,
    "proj": residual,
    "fc1": fc1,
    "fc2": residual,
    "merger_fc1": merger,
    "merger_fc2": merger,
}


def run(name, op, tile):
    """Each case fills the inputs, yields for the launch, and then yields (result, expected, tolerance)."""
    backend = bound(name)[1]
    capacity = schedule.Capacity(CAPACITY, 4, 128)
    plan = backend.plan(SEGMENTS, capacity).to(DEVICE)
    buffers = Buffers(
        capacity, plan, Pixels(backend.steps[0].weight.new_empty(CAPACITY, 1536)), *backend.outputs(CAPACITY)
    )
    fused = FusedPass(backend.steps, buffers, backend.geometry, {op: tile}, SMS)
    step = next(step for step in backend.steps if step.spec.op == op)
    case = CASES[op](step, fused.space, backend)
    next(case)
    fused.run([step])
    results = next(case)
    for result, expected, tolerance in results:
        assert worst_row(result, expected) <= tolerance
    assert not fused.space.plan.relay_flags.any()
    if tile.relay:
        assert fused.space.relay_sums(0).isfinite().any()
    return [result for result, _, _ in results]


@pytest.mark.slow
@pytest.mark.parametrize("op", CASES)
@pytest.mark.parametrize("name", ["8b", "2b"])
def test_every_tile_gives_the_same_right_bits(name, op, reseed):
    results = []
    for number, tile in enumerate(tiles_of(op, TOWERS[name].head_size)):
        for seed in range(1 if op.startswith("merger") else 2):  # a merger is the longest, and the plainest
            reseed(10 * number + seed)
            results.append(run(name, op, tile))
    assert all(all(map(same_bits, result, results[0])) for result in results)


@pytest.mark.parametrize("op", ["qkv", "fc2"])
def test_the_largest_tile(op):
    run("8b", op, tiles_of(op, 72)[-1])
