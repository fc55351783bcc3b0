"""The portable kernels as compiled, which the interpreter cannot show."""

import pytest
import torch

from bench.launches import HALF
from tests import ptxsim
from tests.kernels.attending import public, with_scores
from tests.support import DEVICE, assert_matches_stock, make_tower, random_pixels, toy, worst_row

pytestmark = [pytest.mark.slow, pytest.mark.skipif(DEVICE.type == "cuda", reason="there the whole suite runs them")]


@pytest.mark.parametrize("arch", [80, 90])
def test_a_tower_in_fp16_from_patches_and_from_frames(arch):
    ptxsim.install(arch)
    config, grid = toy(depth=1, patch_size=4), [[1, 22, 6], [2, 2, 4]]
    tower = make_tower(config, torch.float16, backend="triton")
    assert_matches_stock(tower, random_pixels(grid, width=config.patch_width), grid)
    assert tower.runtime.choose(tower).family == "portable"
    chance = torch.Generator().manual_seed(0)
    items = [torch.randint(256, (frames, 8, 24, 3), dtype=torch.uint8, generator=chance) for frames in (1, 4)]
    expected = make_tower(config, torch.float16, backend="torch").float().forward_frames(items, HALF).embeds
    assert worst_row(tower.forward_frames(items, HALF).embeds, expected) < 2 * torch.finfo(torch.float16).eps


def test_a_dominant_key_gives_its_very_value_in_fp32():
    q, k, v, lengths = with_scores(torch.tensor([0.0] * 149 + [1000.0]), 72, torch.float32)
    assert torch.equal(public(q, k, v, lengths)[0], v[-1:].expand_as(v))
