"""Towers, inputs and measures that many tests share."""

import contextlib
import copy
import dataclasses
import math
import os

import torch

from bench.peers import stock_features, stock_tower
from fusedvit.kernels import first_use
from fusedvit.vit.synthetic import TOWERS, randomize
from fusedvit.vit.tower import Tower

DEVICE = torch.device("cuda" if torch.cuda.is_available() and os.environ.get("PTXSIM") != "1" else "cpu")
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
TOY = TOWERS["toy"]  # 2 blocks, 2 heads of 72, one tap
TINY = dataclasses.replace(
    TOY, depth=1, hidden_size=24, num_heads=1, intermediate_size=16, out_hidden_size=8, patch_size=4, in_channels=3
)
TINY_WIDTH = TINY.patch_width  # one head of 16 + 8: the same loops as 64 + 8, in a fraction of the interpreter's time


def toy(**changes):
    return dataclasses.replace(TOY, **changes)


def make_tower(config=TOY, dtype=torch.float32, seed=0, **options):
    tower = Tower(config, **options)
    randomize(tower, seed)
    return tower.to(DEVICE, dtype).requires_grad_(False)


def stock_twin(tower, dtype=None):
    """transformers' tower with a copy of the same weights."""
    return copy.deepcopy(stock_tower(tower, dtype))


def stock_embeds(stock, pixels, grid):
    """A stock tower's output in the concatenated layout."""
    return torch.cat(stock_features(stock, pixels, torch.as_tensor(grid, device=pixels.device)), dim=1)


def random_pixels(grid, seed=0, width=1536):
    rows = sum(math.prod(item) for item in torch.as_tensor(grid).tolist())
    return (torch.rand(rows, width, generator=torch.Generator().manual_seed(seed)) * 2 - 1).to(DEVICE)


def worst_row(actual, expected):
    """The largest relative error of any row. NaN if any value is NaN."""
    assert actual.shape == expected.shape
    return first_use.worst_row(actual, expected)


def assert_matches_stock(tower, pixels, grid):
    """Every row within 5e-5 of transformers in fp32, and within 1.5 times transformers' own error below that."""
    exact = stock_embeds(stock_twin(tower, torch.float32), pixels.to(tower.dtype), grid)
    out = tower(pixels, grid)
    assert out.embeds.dtype == tower.dtype
    limit = 5e-5
    if tower.dtype != torch.float32:
        limit = 1.5 * worst_row(stock_embeds(stock_twin(tower), pixels, grid), exact)
    assert worst_row(out.concatenated(), exact) <= limit
    return out


@contextlib.contextmanager
def launches(run=True):
    """The ops that this thread launches. Without `run` they are only recorded."""
    from fusedvit.kernels import launch

    names = []

    def record(launcher, args):
        names.append(launcher.name)
        if run:
            launcher.run(args)

    with launch.intercept(record):
        yield names


class Recorder(contextlib.nullcontext):
    """Without a GPU: keeps the launches with their arguments, as a CUDA graph does."""

    def capture(self, function):
        from fusedvit.kernels import launch

        recorded = launch.record(function)
        return lambda: [launcher.run(args) for launcher, args in recorded]


def same_bits(a, b):
    return a.shape == b.shape and torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))
