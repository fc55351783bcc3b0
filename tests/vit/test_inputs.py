"""Grids, pixels, configs and options, good and bad; and the typed output."""

import dataclasses

import numpy as np
import pytest
import torch

from fusedvit import BackendError, CheckpointError, InputError, Normalization, VisionConfig, VisionOutput
from fusedvit.vit.tower import Tower
from tests.support import DEVICE, TINY, TINY_WIDTH, launches, make_tower, random_pixels

BOTH = pytest.mark.parametrize("backend", ["triton", "torch"])


def zeros(rows, width=TINY_WIDTH, **options):
    return torch.zeros(rows, width, device=DEVICE, **options)


@pytest.mark.parametrize(
    ("grid", "rows", "message"),
    [
        ([[1, 2, 2], [1, 3, 4]], 16, r"item 1 is \(1, 3, 4\).*multiples of 2"),
        ([[1, 2, 2], [0, 2, 2]], 4, r"item 1 is \(0, 2, 2\)"),
        ([[1, -2, -2]], 4, r"item 0 is \(1, -2, -2\)"),
        ([[1, 2, 2], [1, 2.5, 2]], 9, r"item 1 .*integers"),
        (torch.tensor([[1.0, 2.0, 2.0]]), 4, r"item 0 .*integers"),
        (torch.tensor([[1.0, 2.0, 2.0]]).bfloat16(), 4, "integers"),
        ([[1, 2, 2], [1, 4, 4], [1, 2, 2]], 12, r"24 patches, but pixel_values has 12 rows; item 1"),
        ([[1, 2, 2]], 8, "4 patches, but pixel_values has 8 rows; item 0"),
        ([[1, 2, 2]], 1, "has 1 rows; item 0"),
        ([], 4, "0 patches"),
        ([1, 2, 2], 4, r"shape \[items, 3\]"),
        ([[1, 2, 2], [1, 2]], 4, r"shape \[items, 3\]"),
        (None, 4, r"shape \[items, 3\]"),
        ([[1, 2048, 2048]], 4, "at most 1048576 patches"),
        ([[2**62, 2, 2]], 0, "item 0"),
    ],
)
def test_a_bad_grid_is_named_before_any_launch(grid, rows, message):
    tower = make_tower(TINY, backend="triton")
    with launches() as names, pytest.raises(InputError, match=message):
        tower(zeros(rows), grid)
    assert not names


@pytest.mark.parametrize(
    ("pixels", "normalization", "message"),
    [
        (zeros(4, 95), None, r"\[patches, 96\], not \[4, 95\]"),
        (zeros(4).flatten(), None, r"\[patches, 96\]"),
        (np.zeros((4, 96)), None, "torch tensor"),
        (zeros(4, dtype=torch.uint8), None, "uint8 with a normalization"),
        (zeros(4), Normalization((0, 0, 0), (1, 1, 1)), "applies to uint8"),
        (zeros(4, dtype=torch.uint8), Normalization((0, 0, 0), (1, 0, 1)), "non-zero deviations"),
    ],
)
def test_bad_pixels_are_refused(pixels, normalization, message):
    with pytest.raises(InputError, match=message):
        make_tower(TINY, backend="triton")(pixels, [[1, 2, 2]], normalization)


@BOTH
@pytest.mark.parametrize("grid", [[], torch.zeros(0, 3, dtype=torch.int64)])
def test_no_items_give_empty_outputs(backend, grid):
    out = make_tower(TINY, backend=backend)(zeros(0), grid)
    shapes = [x.shape for x in (out.pooler_output, *out.deepstack_features, out.last_hidden_state, out.grid_thw)]
    assert shapes == [(0, 8), (0, 8), (0, 24), (0, 3)]
    assert out.split() == []


@BOTH
def test_every_spelling_of_the_input_gives_the_same_result(backend):
    tower, grid = make_tower(TINY, backend=backend), [[1, 2, 4]]
    pixels = random_pixels(grid, width=TINY_WIDTH)
    expected = tower(pixels, torch.tensor(grid)).embeds
    unaligned = torch.empty(pixels.numel() + 1, device=DEVICE)[1:].view_as(pixels).copy_(pixels)
    for values, spelled in [
        (pixels.T.contiguous().T, torch.tensor(grid, dtype=torch.int32, device=DEVICE)),
        (unaligned, grid),
        (pixels.double().cpu(), np.array(grid, np.uint8)),
    ]:
        torch.testing.assert_close(
            tower(values, spelled).embeds, expected, rtol=0, atol=0 if backend == "triton" else 1e-5
        )


def test_the_output_splits_by_item_and_joins_again():
    tower, grid = make_tower(TINY), [[1, 2, 4], [3, 2, 2]]
    pixels = random_pixels(grid, width=TINY_WIDTH)
    out = tower(pixels, grid)
    assert torch.equal(out.concatenated(), torch.cat([out.pooler_output, *out.deepstack_features], dim=1))
    video, alone = out.split()[1], tower(pixels[8:], grid[1:])
    for name in ("pooler_output", "deepstack_features", "last_hidden_state", "grid_thw"):
        torch.testing.assert_close(getattr(video, name), getattr(alone, name))
    assert torch.equal(VisionOutput.join(out.split()).embeds, out.embeds)


def test_no_taps_leave_the_width_as_it_is():
    out = make_tower(dataclasses.replace(TINY, deepstack_visual_indexes=()))(zeros(4), [[1, 2, 2]])
    assert out.deepstack_features == []
    assert out.concatenated().shape == out.pooler_output.shape == (1, 8)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"deepstack_visual_indexes": [8, 27]}, "outside blocks 0 to 26"),
        ({"deepstack_visual_indexes": [-1]}, "outside blocks"),
        ({"deepstack_visual_indexes": [8, 8]}, "repeats a tap"),
        ({"deepstack_visual_indexes": 8}, "list of block numbers"),
        ({"depth": "27"}, "depth must be an integer"),
        ({"num_heads": 17}, "num_heads=17"),
        ({"num_position_embeddings": 2300}, "not a square"),
        ({"hidden_act": "relu"}, "hidden_act 'relu'"),
        ({"patch_size": 4096}, "a patch or a merged row"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "only axial"),
        ({"rope_parameters": {"rope_theta": 0}}, "rope_theta"),
    ],
)
def test_a_bad_config_is_named(values, message):
    with pytest.raises(CheckpointError, match=message):
        VisionConfig.from_dict(values)


@pytest.mark.parametrize("options", [{"backend": "cuda"}, {"attention": "flash"}, {"token_budget": 0}])
def test_a_bad_option_is_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        Tower(TINY, **options)


def test_what_was_asked_for_by_name_is_never_replaced():
    with pytest.raises(BackendError, match="float64"):
        make_tower(TINY, torch.float64, backend="triton")(zeros(4), [[1, 2, 2]])
    with pytest.raises(BackendError, match="flash3"):
        make_tower(TINY, attention="flash3")(zeros(4), [[1, 2, 2]])
    with pytest.raises(BackendError, match='attention="triton"'):
        make_tower(TINY, attention="triton")(zeros(4), [[1, 2, 2]])
