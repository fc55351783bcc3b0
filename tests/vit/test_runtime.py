"""Batches, chunks, launches, threads, weights that change, and the first-use check."""

import copy
import dataclasses
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from bench.ops import HALF
from fusedvit import BackendError, check
from fusedvit.kernels import attention, support
from fusedvit.vit import runtime
from fusedvit.vit.synthetic import TOWERS
from tests.support import (
    DEVICE,
    TINY,
    TINY_WIDTH,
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

BOTH = pytest.mark.parametrize("backend", ["triton", "torch"])
GRID = [[1, 4, 4]]
PIXELS = random_pixels(GRID, width=TINY_WIDTH)


def tiny_pixels(grid, seed=0):
    return random_pixels(grid, seed, TINY_WIDTH)


def test_an_image_is_bit_identical_alone_after_another_and_before_nan():
    tower = make_tower(toy(patch_size=4, depth=1), torch.bfloat16, backend="triton")
    a, b, nan = tiny_pixels([[1, 10, 8]]), tiny_pixels([[1, 6, 6]], 1), torch.full((4, 96), torch.nan, device=DEVICE)
    alone = tower(a, [[1, 10, 8]])
    _, among, poisoned = tower(torch.cat([b, a, nan]), [[1, 6, 6], [1, 10, 8], [1, 2, 2]]).split()
    assert same_bits(among.embeds, alone.embeds)
    assert same_bits(among.last_hidden_state, alone.last_hidden_state)
    assert poisoned.embeds.isnan().all()


@pytest.mark.parametrize("config", [TINY, pytest.param(TOWERS["8b"], marks=pytest.mark.gpu)], ids=["tiny", "8b"])
def test_short_and_tall_tiles_give_the_same_bits(config):
    tower, grid = make_tower(config, torch.bfloat16, backend="triton"), [[8, 8, 16], [1, 6, 6]]
    pixels = random_pixels(grid, width=config.patch_width)
    assert same_bits(tower(pixels, grid).split()[1].embeds, tower(pixels[1024:], grid[1:]).embeds)


@BOTH
def test_chunks_equal_the_whole(backend):
    grid = [[12, 4, 4], [1, 6, 8]]  # the last item is longer than the budget
    pixels, whole = tiny_pixels(grid), make_tower(TINY, backend=backend, graphs=False)
    chunked = make_tower(TINY, backend=backend, token_budget=32, graphs=False)
    assert chunked.backend == backend
    with launches() as names:
        out = chunked(pixels, grid)
    assert names.count("attention_kernel") == (7 if backend == "triton" else 0)
    expected, atol = whole(pixels, grid), 0 if backend == "triton" else 1e-5
    torch.testing.assert_close(out.embeds, expected.embeds, rtol=0, atol=atol)
    torch.testing.assert_close(out.last_hidden_state, expected.last_hidden_state, rtol=0, atol=atol)


@BOTH
def test_frames_are_chunked_between_stills_and_clips(backend):
    items = [
        torch.randint(256, (n, 8, 16, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(n))
        for n in (1, 4, 1)
    ]
    out = make_tower(TINY, backend=backend, token_budget=16).forward_frames(items, HALF)
    expected = torch.cat([make_tower(TINY).forward_frames([item], HALF).embeds for item in items])
    assert worst_row(out.embeds, expected) < 5e-5


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.largest = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not func.is_view:
            self.names.append(func.overloadpacket.__name__)
        self.largest = max(self.largest, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def host_work(tower, grid):
    """Kernel launches, torch operators and lines of Python in one call."""
    pixels, grid, lines = tiny_pixels(grid).to(tower.dtype), torch.tensor(grid), []

    def trace(frame, event, _):
        lines.append(event)
        return trace

    assert tower.backend == "triton"
    with launches(run=False):
        tower(pixels, grid)
    with launches(run=False) as names, Operators() as operators:
        tower(pixels, grid)
    with launches(run=False):
        before = sys.gettrace()
        sys.settrace(trace)
        tower(pixels, grid)
        sys.settrace(before)
    return names, operators.names, len(lines)


def test_five_launches_a_block_and_pytorch_only_allocates():
    tower = make_tower(dataclasses.replace(TINY, depth=3), backend="triton", graphs=False)
    names, operators, _ = host_work(tower, GRID)
    block = ["qkv", "attention", "residual_linear", "norm_linear", "residual_linear"]
    merger = ["layer_norm", "merger_linear", "merger_linear"]
    assert [name.removesuffix("_kernel") for name in names] == [
        "locate",
        "embed",
        *block,
        *merger,
        *block,
        *block,
        *merger,
    ]
    allocating = {"empty", "new_empty", "empty_like", "lift_fresh", "is_pinned", "pin_memory", "_pin_memory"}
    upload = ["_to_copy"] if DEVICE.type == "cuda" else []
    assert [name for name in operators if name not in allocating] == upload


def test_host_work_does_not_grow_with_the_number_of_images():
    tower = make_tower(TINY, backend="triton", graphs=False)
    assert host_work(tower, [[1, 40, 40]]) == host_work(tower, [[1, 2, 2], [1, 2, 4], [2, 4, 2]] * 300)


def test_the_pytorch_backend_builds_no_mask():
    grid = [[1, 20, 20], [1, 10, 30], [2, 12, 12]]
    tower, pixels = make_tower(TINY, torch.bfloat16, backend="torch"), tiny_pixels(grid)
    with Operators() as operators:
        tower(pixels, grid)
    assert operators.largest <= pixels.numel() < 400 * 400


def test_eight_threads_on_a_cold_start_equal_serial_results():
    grids = [[[1, 2, 2 * n]] for n in range(1, 9)]
    cold, serial = (
        make_tower(TINY, torch.bfloat16, backend="triton"),
        make_tower(TINY, torch.bfloat16, backend="triton"),
    )
    with ThreadPoolExecutor(8) as pool:
        outputs = list(pool.map(lambda grid: cold(tiny_pixels(grid), grid).embeds, grids))
    assert all(same_bits(out, serial(tiny_pixels(grid), grid).embeds) for out, grid in zip(outputs, grids, strict=True))


@BOTH
@pytest.mark.parametrize("name", ["pos_embed.weight", "blocks.0.attn.qkv.weight", "blocks.0.norm2.bias"])
def test_an_edit_through_data_shows_in_the_next_call(backend, name):
    tower = make_tower(TINY, backend=backend)
    before = tower(PIXELS, GRID).embeds
    tower.get_parameter(name).data.mul_(-2)
    assert worst_row(assert_matches_stock(tower, PIXELS, GRID).embeds, before) > 1e-2


def test_a_frozen_tower_walks_its_tree_once_and_still_takes_new_weights(monkeypatch):
    walks, survey = [], runtime.survey
    monkeypatch.setattr(runtime, "survey", lambda *arguments: walks.append(1) or survey(*arguments))
    tower = make_tower(TINY, backend="triton").freeze().warmup()
    tower(PIXELS, GRID)
    assert len(walks) == 1
    tower.load_state_dict(make_tower(TINY, seed=1).state_dict(), assign=True)
    assert_matches_stock(tower, PIXELS, GRID)
    assert len(walks) == 2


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
    assert name in tower.runtime.obstacle(tower)
    assert worst_row(tower(PIXELS, GRID).embeds, stock_embeds(stock, PIXELS, GRID)) < 5e-5


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda tower: pickle.loads(pickle.dumps(tower))])
def test_a_copy_has_its_own_weights_and_the_same_options(duplicate):
    tower = make_tower(TINY, backend="triton").freeze()
    before, twin = tower(PIXELS, GRID).embeds, duplicate(tower)
    tower.pos_embed.weight.zero_()
    assert same_bits(twin(PIXELS, GRID).embeds, before)


@BOTH
def test_torch_compile_goes_around_the_tower(backend):
    tower = make_tower(TINY, backend=backend)
    compiled = torch.compile(lambda pixels: tower(pixels + 1, GRID).embeds * 2, backend="eager")
    assert same_bits(compiled(PIXELS), tower(PIXELS + 1, GRID).embeds * 2)


@pytest.fixture
def checked(monkeypatch):
    """Treat the interpreter as a GPU: `auto` takes the kernels, and checks them first, at sizes that it can afford."""
    from fusedvit.vit import fused

    monkeypatch.setattr(support, "obstacle", lambda *_: None)
    monkeypatch.setattr(support, "needs_check", lambda _: True)
    monkeypatch.setattr(fused, "CHECK_SIZES", [(3, 6), (1, 1)])


def wrong_scale(monkeypatch):
    monkeypatch.setattr(attention, "softmax_scale", lambda _: 3.0)
    return "differ from PyTorch"


def no_redo(monkeypatch):
    if DEVICE.type == "cuda":
        pytest.skip("changes a constant of compiled code")
    monkeypatch.setattr(attention, "_out_of_range", lambda *_: False)
    return "differ from PyTorch"


def no_compiler(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(attention, "launch", fail)
    return "C compiler"


@pytest.mark.usefixtures("checked")
def test_sound_kernels_are_checked_once():
    tower = make_tower(TINY, torch.bfloat16, graphs=False)
    with launches() as names:
        tower(PIXELS, GRID)
        tower(PIXELS, GRID)
    assert names.count("embed_kernel") == 2 + 2


@pytest.mark.usefixtures("checked")
@pytest.mark.parametrize("fault", [wrong_scale, no_redo, no_compiler])
def test_faulty_kernels_give_way_to_pytorch_or_raise(fault, monkeypatch, caplog):
    reason, tower = fault(monkeypatch), make_tower(TINY, torch.bfloat16)
    for _ in range(2):
        assert_matches_stock(tower, PIXELS, GRID)
    assert [reason in record.message for record in caplog.records if record.name == "fusedvit"] == [True]
    with pytest.raises(BackendError, match=reason):
        make_tower(TINY, torch.bfloat16, backend="triton")(PIXELS, GRID)


@pytest.mark.usefixtures("checked")
def test_a_callers_capture_never_records_kernels_that_failed_or_were_not_checked(monkeypatch):
    sound, unchecked, faulty = (make_tower(TINY, torch.bfloat16) for _ in range(3))
    assert sound.backend == "triton"
    wrong_scale(monkeypatch)
    assert faulty.backend == "torch"
    monkeypatch.setattr(support, "is_capturing", lambda _: True)
    assert [tower.backend for tower in (sound, unchecked, faulty)] == ["triton", "torch", "torch"]


def test_torchs_default_dtype_does_not_reach_the_angles():
    config, grid = dataclasses.replace(TINY, rope_theta=9999.0), [[1, 2, 60]]  # angles that nothing has cached
    tower, pixels = make_tower(config, backend="triton"), tiny_pixels(grid)
    expected = make_tower(config)(pixels, grid).embeds
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert worst_row(tower(pixels, grid).embeds, expected) < 5e-5
    finally:
        torch.set_default_dtype(torch.float32)


def test_check_reports_the_path_and_notices_a_wrong_one(monkeypatch):
    assert "torch, because" in str(check.check(device="cpu"))
    report = check.check(dtype="bfloat16", backend="triton")
    assert report.ok
    assert report.path.startswith("triton")
    assert 1e-3 < report.error < 2e-2
    assert not dataclasses.replace(report, error=2 * report.pytorch_error).ok
    assert not dataclasses.replace(report, error=float("nan")).ok


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("grid", "budget"),
    [([[625, 32, 32]], 32_768), ([[625, 32, 32]], 1 << 20), ([[1, 2, 2]] * 70_000, 1 << 20)],
    ids=["chunked", "past 32 bits", "70,000 items"],
)
def test_the_last_item_of_a_huge_batch_equals_itself_alone(grid, budget):
    config = dataclasses.replace(TOWERS["8b"], depth=2, deepstack_visual_indexes=(0,))
    tower, (_, height, width) = make_tower(config, torch.bfloat16, backend="triton", token_budget=budget), grid[-1]
    pixels = torch.randn(int(torch.tensor(grid).prod(1).sum()), 1536, device=DEVICE, dtype=torch.bfloat16)
    alone = tower(pixels[-height * width :], [[1, height, width]]).embeds
    assert same_bits(tower(pixels, grid).embeds[-len(alone) :], alone)


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [True, False])
def test_after_warmup_nothing_compiles_and_nothing_waits(graphs, monkeypatch):
    import triton

    tower = make_tower(toy(depth=3), torch.bfloat16, graphs=graphs).warmup()
    grids = (torch.randint(1, 30, (50, 2, 3), generator=torch.Generator().manual_seed(0)) * 2).index_fill(
        2, torch.tensor(0), 1
    )
    inputs = [(random_pixels(grid), grid) for grid in grids]
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: pytest.fail(f"compiled {call['repr']}"))
    torch.cuda.set_sync_debug_mode("error")
    try:
        outputs = [tower(*arguments) for arguments in inputs]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert tower.backend == "triton"
    assert all(out.embeds.isfinite().all() for out in outputs)


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [True, False])
def test_the_callers_stream_and_the_tensors_device(graphs):
    last = torch.device("cuda", torch.cuda.device_count() - 1)
    tower = make_tower(TINY, torch.bfloat16, graphs=graphs).to(last)
    expected, stream = tower(PIXELS.to(last), GRID).embeds, torch.cuda.Stream(last)
    late, source = torch.zeros_like(PIXELS, device=last), PIXELS.to(last)
    torch.cuda.synchronize(last)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)  # on any other stream, the kernels would run before the pixels arrive
        out = tower(late.copy_(source), GRID).embeds
    stream.synchronize()
    assert same_bits(out, expected)
