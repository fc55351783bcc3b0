"""Whole towers on the Hopper family."""

import dataclasses
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import matplotlib.cbook
import pytest
import torch
from PIL import Image

import fusedvit
from bench import preprocess
from fusedvit.kernels import first_use
from fusedvit.vit import graphs, plan, self_check
from fusedvit.vit.synthetic import TOWERS, randomize
from tests.support import (
    DEVICE,
    Recorder,
    assert_matches_stock,
    launches,
    make_tower,
    random_pixels,
    same_bits,
    stock_embeds,
    stock_twin,
    toy,
    worst_row,
)

SMALL = toy(depth=1, patch_size=4, deepstack_visual_indexes=())  # Hopper's attention between portable GEMMs


def family(tower):
    return tower.runtime.choose(tower).family


@pytest.mark.slow
def test_a_photograph_through_a_saved_checkpoint_of_the_8b_width(tmp_path):
    saved = fusedvit.Encoder(dataclasses.replace(TOWERS["8b"], depth=1, deepstack_visual_indexes=(0,)))
    randomize(saved)
    saved.bfloat16().save_pretrained(tmp_path / "model")
    encoder = fusedvit.load(tmp_path / "model", DEVICE, "bfloat16", "triton")
    photo = matplotlib.cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
    out = encoder.encode(photo, min_pixels=1024, max_pixels=40_000)
    assert "hopper family for embed, qkv, proj, fc1, fc2, merger_fc1, merger_fc2, attention" in str(
        encoder.runtime.choose(encoder)
    )

    size = {"shortest_edge": 1024, "longest_edge": 40_000}
    inputs = preprocess.stock_processor(tmp_path)(images=Image.open(photo), size=size, return_tensors="pt").to(DEVICE)
    exact, stock = (
        stock_embeds(stock_twin(encoder, dtype), inputs["pixel_values"], inputs["image_grid_thw"])
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert worst_row(out.embeds, exact) <= worst_row(stock, exact)


def no_gluon(monkeypatch):
    import fusedvit.kernels.hopper

    monkeypatch.delattr(fusedvit.kernels.hopper, "attention", raising=False)
    monkeypatch.setitem(sys.modules, "fusedvit.kernels.hopper.attention", None)
    return "ModuleNotFoundError"


def wrong_result(monkeypatch):
    from fusedvit.kernels.hopper import attention

    monkeypatch.setattr(attention, "prepare", lambda q, k, v, out, *_, **__: out.zero_)
    return "differs from PyTorch"


@pytest.mark.slow
@pytest.mark.parametrize("fault", [no_gluon, wrong_result])
def test_hopper_kernels_that_fail_give_way_to_the_portable_ones_with_one_log_line(fault, monkeypatch, caplog):
    monkeypatch.setattr(first_use, "needs_check", lambda _: True)
    monkeypatch.setattr(self_check, "SIZES", [(3, 6), (1, 1)])
    reason, tower, grid = fault(monkeypatch), make_tower(SMALL, torch.bfloat16, backend="triton"), [[1, 4, 6]]
    for _ in range(2):
        assert_matches_stock(tower, random_pixels(grid, width=SMALL.patch_width), grid)
    assert family(tower) == "portable"
    assert [reason in record.message for record in caplog.records if record.name == "fusedvit"] == [True]
    assert reason in str(tower.runtime.choose(tower))


@pytest.mark.slow
def test_the_families_mix_op_by_op():
    tower, grid = make_tower(SMALL, torch.bfloat16, backend="triton"), [[1, 22, 6], [2, 2, 4]]
    assert_matches_stock(tower, random_pixels(grid, width=SMALL.patch_width), grid)
    assert "hopper family for attention;" in str(tower.runtime.choose(tower))


@pytest.mark.slow
def test_the_largest_graph_takes_as_many_segments_as_fit_its_rows(monkeypatch):
    monkeypatch.setattr(graphs, "BUCKETS", (32,))
    monkeypatch.setattr(plan, "MAX_TOKENS_FOR_SEGMENTS", 128)
    if DEVICE.type == "cpu":
        monkeypatch.setattr(graphs, "recorder_for", lambda _: Recorder())
    graphed, eager = (make_tower(SMALL, torch.bfloat16, backend="triton", graphs=flag) for flag in (True, False))
    graphed(random_pixels([[1, 2, 2]], width=SMALL.patch_width), [[1, 2, 2]])
    for seed, grid in enumerate([[[32, 2, 2]], [[32, 2, 2]], [[3, 2, 4], [1, 4, 4]]]):
        pixels = random_pixels(grid, seed, SMALL.patch_width)
        with launches() as names:
            out = graphed(pixels, grid)
        assert names == ["fold"]
        assert same_bits(out.embeds, eager(pixels, grid).embeds)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["8b", "2b", "0.8b"])
def test_soak_every_image_has_its_own_bits_in_any_batch_on_several_streams(name):
    config = dataclasses.replace(TOWERS[name], depth=3, deepstack_visual_indexes=(1,))
    tower = make_tower(config, torch.bfloat16, backend="triton").warmup()
    tower.blocks[1].attn.qkv.weight[: 2 * config.head_size] *= 60  # scores in the hundreds, so tiles are redone
    torch.cuda.synchronize()

    def wrong_passes(seed):
        chance, wrong = random.Random(seed), 0
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(60):
                grid = [
                    (
                        chance.choice([1, 1, 3]),
                        2 * chance.randint(1, chance.choice([4, 20, 45])),
                        2 * chance.randint(1, 45),
                    )
                    for _ in range(chance.randint(1, 6))
                ]
                items = [torch.randn(t * h * w, 1536, device=DEVICE, dtype=torch.bfloat16) for t, h, w in grid]
                pick = chance.randrange(len(grid))
                alone = tower(items[pick], [grid[pick]]).embeds
                pixels = torch.cat([x if x is items[pick] or chance.random() < 0.7 else x * torch.nan for x in items])
                among = [tower(pixels, grid).split()[pick].embeds for _ in range(4)]
                wrong += sum(not (same_bits(out, alone) and alone.isfinite().all()) for out in among)
        return wrong

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(wrong_passes, range(4))) == [0] * 4
    assert family(tower) == "hopper"
