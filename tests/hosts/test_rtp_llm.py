import dataclasses
import itertools

import pytest
import torch

from fusedvit import InputError
from fusedvit.hosts.rtp_llm import ImageEmbedding
from tests.hosts.models import VISION
from tests.support import launches, make_tower, random_pixels, stock_embeds, stock_twin, worst_row

GRIDS = [(1, 4, 6), (2, 2, 4)]
INPUTS = [(random_pixels([grid], seed).cpu(), torch.tensor([grid])) for seed, grid in enumerate(GRIDS)]


@pytest.mark.parametrize("taps", [(), (0, 1)], ids=["no taps", "two taps"])
def test_a_batch_is_one_pass_in_rtp_llms_layout(taps):
    tower = make_tower(dataclasses.replace(VISION, deepstack_visual_indexes=taps), backend="triton", graphs=False)
    host = ImageEmbedding(tower)
    alone = host.embedding(INPUTS[1], mm_type=2)
    with launches() as kernels:
        results = host.batched_embedding(INPUTS, [1, 2])
    assert sum("attention" in name for name in kernels) == VISION.depth
    torch.testing.assert_close(results[1], alone, rtol=0, atol=0)
    for (pixels, grid), (t, h, w), (embeds, positions, *deepstack) in zip(INPUTS, GRIDS, results, strict=True):
        expected = stock_embeds(stock_twin(tower), pixels.to(tower.device), grid).split(VISION.out_hidden_size, 1)
        assert worst_row(embeds, expected[0]) < 5e-5
        assert embeds.untyped_storage().nbytes() == embeds.nbytes
        assert positions.dtype == torch.int32
        assert list(map(tuple, positions.tolist())) == list(itertools.product(range(t), range(h // 2), range(w // 2)))
        assert len(deepstack) == bool(taps)
        if taps:
            assert worst_row(deepstack[0][None], torch.stack(expected[1:]).view(1, -1)) < 5e-5


def test_no_inputs_give_no_results():
    assert ImageEmbedding(make_tower(VISION)).batched_embedding([], []) == []


def test_a_faulty_input_is_named_even_when_the_rows_add_up():
    host, ((first, grid), (second, other)) = ImageEmbedding(make_tower(VISION)), INPUTS
    with pytest.raises(InputError, match="input 0: grid_thw describes 24 patches"):
        host.batched_embedding([(second, grid), (first, other)])
    with pytest.raises(InputError, match="input 0 has 2 grids"):
        host.embedding((torch.cat([first, second]), torch.cat([grid, other])))
