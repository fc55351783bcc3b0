"""Batches, chunks, launches, threads and streams."""

import dataclasses
import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from bench.launches import HALF
from fusedvit.vit.synthetic import TOWERS
from tests.support import (
    DEVICE,
    TINY,
    TINY_WIDTH,
    launches,
    make_tower,
    random_pixels,
    same_bits,
    toy,
    worst_row,
)
from tests.vit.tiny import BOTH, GRID, PIXELS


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
    assert names.count("attention") == (7 if backend == "triton" else 0)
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
    with launches(run=DEVICE.type == "cuda"):  # the first-use check needs real launches
        tower(pixels, grid)
    with launches(run=False) as names, Operators() as operators:
        tower(pixels, grid)
    with launches(run=False):
        before = sys.gettrace()
        gc.disable()  # a collection runs other code's lines, such as hypothesis's callback
        sys.settrace(trace)
        try:
            tower(pixels, grid)
        finally:
            sys.settrace(before)
            gc.enable()
    return names, operators.names, len(lines)


def test_five_launches_a_block_and_pytorch_only_allocates():
    tower = make_tower(dataclasses.replace(TINY, depth=3), backend="triton", graphs=False)
    names, operators, _ = host_work(tower, GRID)
    block, merger = ["qkv", "attention", "proj", "fc1", "fc2"], ["merger_fc1", "merger_fc2"]
    assert names == ["fold", "patchify", "embed", *block, "tap_norm", *merger, *block, *block, "final_norm", *merger]
    allocating = {"empty", "new_empty", "empty_like", "lift_fresh", "is_pinned", "pin_memory", "_pin_memory"}
    upload = ["_to_copy"] if DEVICE.type == "cuda" else []
    assert [name for name in operators if name not in allocating] == upload


def test_host_work_does_not_grow_with_the_number_of_images():
    tower = make_tower(TINY, backend="triton", graphs=False)
    assert host_work(tower, [[1, 100, 100]]) == host_work(tower, [[1, 2, 2], [1, 2, 4], [2, 4, 2]] * 300)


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
def test_torch_compile_goes_around_the_tower(backend):
    tower = make_tower(TINY, backend=backend)
    compiled = torch.compile(lambda pixels: tower(pixels + 1, GRID).embeds * 2, backend="eager")
    assert same_bits(compiled(PIXELS), tower(PIXELS + 1, GRID).embeds * 2)


def test_torchs_default_dtype_does_not_reach_the_angles():
    config, grid = dataclasses.replace(TINY, rope_theta=9999.0), [[1, 2, 60]]  # angles that nothing has cached
    tower, pixels = make_tower(config, backend="triton"), tiny_pixels(grid)
    expected = make_tower(config)(pixels, grid).embeds
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert worst_row(tower(pixels, grid).embeds, expected) < 5e-5
    finally:
        torch.set_default_dtype(torch.float32)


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
    inputs = [(random_pixels(grid), grid) for grid in [*grids, [[40, 2, 4]], [[100, 4, 4]]]]
    monkeypatch.setattr(torch.cuda, "graph", lambda *_, **__: pytest.fail("captured a graph"))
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


@pytest.mark.gpu
@pytest.mark.parametrize("pinned", [False, True])
def test_pixels_on_the_cpu_are_uploaded_without_waiting_and_may_then_change(pinned):
    tower, pixels = make_tower(TINY, torch.bfloat16).warmup(), PIXELS.cpu()
    expected, source = tower(PIXELS, GRID).embeds, pixels.pin_memory() if pinned else pixels
    tower(source, GRID)
    torch.cuda._sleep(1_000_000_000)
    asleep = torch.cuda.current_stream().record_event()
    out = tower(source, GRID).embeds
    assert not asleep.query()
    source.zero_()
    assert same_bits(out, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("frozen", [False, True])
def test_a_callers_own_graph_follows_loaded_weights_and_keeps_one_plan(frozen):
    tower = make_tower(TINY, torch.bfloat16, backend="triton")
    (tower.freeze() if frozen else tower).warmup()
    for _ in range(3):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = tower(PIXELS, GRID).embeds
    assert len(tower.runtime.choose(tower)._captured_plans) == 1
    other = make_tower(TINY, torch.bfloat16, seed=1, backend="triton")
    tower.load_state_dict(other.state_dict())
    graph.replay()
    assert same_bits(out, other(PIXELS, GRID).embeds)
