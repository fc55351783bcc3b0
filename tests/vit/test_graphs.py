"""Padded buckets."""

from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch

from bench.launches import HALF
from fusedvit.kernels import schedule
from fusedvit.vit import graphs as graph_cache
from fusedvit.vit import plan
from tests.support import DEVICE, TINY, TINY_WIDTH, Recorder, launches, make_tower, random_pixels, same_bits


@pytest.fixture(autouse=True)
def _graphs_anywhere(monkeypatch):
    monkeypatch.setattr(graph_cache, "BUCKETS", (32, 64))
    monkeypatch.setattr(plan, "TOKENS_PER_SEGMENT", 32)
    if DEVICE.type == "cpu":
        monkeypatch.setattr(graph_cache, "recorder_for", lambda _: Recorder())


@pytest.fixture
def towers():
    pair = [make_tower(TINY, torch.bfloat16, backend="triton", graphs=graphs) for graphs in (True, False)]
    assert [tower.backend for tower in pair] == ["triton"] * 2
    return pair


def call(tower, grid, seed=0):
    return tower(random_pixels(grid, seed, TINY_WIDTH), grid)


def test_replays_equal_eager_passes_and_leave_earlier_outputs_alone(towers):
    graphed, eager = towers
    grids = [[[1, 4, 6]], [[1, 12, 12]], [[1, 2, 6]], [[1, 8, 8]], [[1, 4, 4]] * 4]
    with torch.inference_mode():
        outputs = [call(graphed, grid) for grid in grids[:2]]
    with launches() as names:
        outputs += [call(graphed, grid) for grid in grids[2:]]
    assert names == ["fold"] * 3
    for out, grid in zip(outputs, grids, strict=True):
        expected = call(eager, grid)
        assert same_bits(out.embeds, expected.embeds)
        assert same_bits(out.last_hidden_state, expected.last_hidden_state)


def test_a_plan_is_uploaded_only_when_the_shapes_change(towers, monkeypatch):
    graphed, eager = towers
    grids = [[[1, 4, 6]], [[1, 4, 6]], [[1, 6, 4]], [[2, 2, 6]], [[1, 2, 6]] * 2, [[1, 4, 6]]]
    expected = [call(eager, grid, seed).embeds for seed, grid in enumerate(grids)]
    packed, pack = [], schedule.pack
    monkeypatch.setattr(schedule, "pack", lambda *given: packed.append(seed) or pack(*given))
    for seed, grid in enumerate(grids):
        with torch.inference_mode(seed == 0):
            assert same_bits(call(graphed, grid, seed).embeds, expected[seed])
    assert packed == [0, 2, 3, 5]


def test_a_call_that_is_interrupted_after_its_upload_leaves_no_stale_plan(towers, monkeypatch):
    graphed, eager = towers
    call(graphed, [[1, 4, 6]])
    copy = torch.Tensor.copy_

    def interrupted(into, source, **options):
        copy(into, source, **options)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "copy_", interrupted)
        with pytest.raises(KeyboardInterrupt):
            call(graphed, [[1, 6, 4]])
    assert same_bits(call(graphed, [[1, 4, 6]]).embeds, call(eager, [[1, 4, 6]]).embeds)


def test_segments_that_the_largest_graph_has_no_room_for_run_eagerly(towers, monkeypatch):
    monkeypatch.setattr(plan, "MAX_TOKENS_FOR_SEGMENTS", 256)
    call(towers[0], [[8, 2, 2]])
    with launches() as names:
        out = call(towers[0], [[9, 2, 2]])
    assert names.count("embed") == 1
    assert same_bits(out.embeds, call(towers[1], [[9, 2, 2]]).embeds)


def test_a_replay_waits_for_the_last_one_unless_it_follows_on_the_same_stream_and_thread(monkeypatch):
    cuda, triton, calls = Mock(), Mock(), []
    monkeypatch.setattr(graph_cache, "torch", Mock(cuda=cuda))
    monkeypatch.setattr(graph_cache, "triton", triton)
    recorder, idle = graph_cache.Recorder(), cuda.Event.return_value

    def replay_on(stream):
        triton.runtime.driver.active.get_current_stream.return_value = stream
        idle.reset_mock()
        with recorder:
            idle.replay()
        calls.append([name for name, _, _ in idle.method_calls])

    for stream in (0, 0, 7, 0):
        replay_on(stream)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(replay_on, 0).result()
    waits = ["wait", "replay", "record"]
    assert calls == [waits, waits[1:], waits, waits, waits]


def test_nan_left_in_the_padding_does_not_leak(towers):
    graphed, eager = towers
    assert graphed(torch.full((128, TINY_WIDTH), torch.nan), [[2, 8, 8]]).embeds.isnan().all()
    assert same_bits(call(graphed, [[1, 2, 6]]).embeds, call(eager, [[1, 2, 6]]).embeds)


def test_frames_are_replayed_too(towers):
    for shapes in ([(1, 8, 16, 3)], [(2, 16, 8, 3), (1, 8, 8, 3)]):
        items = [
            torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0)) for shape in shapes
        ]
        assert same_bits(*(tower.forward_frames(items, HALF).embeds for tower in towers))


def test_a_graph_follows_weights_that_are_edited_or_replaced(towers):
    call(towers[0], [[1, 2, 2]])
    for edit in (lambda weight: weight.data.mul_(2), lambda weight: setattr(weight, "data", -weight.data)):
        for tower in towers:
            edit(tower.blocks[0].attn.qkv.weight)
        assert same_bits(*(call(tower, [[1, 2, 4]]).embeds for tower in towers))


def test_what_fits_no_bucket_runs_eagerly_and_graphs_are_bounded(towers, monkeypatch):
    monkeypatch.setattr(graph_cache, "MAX_GRAPHS", 1)
    call(towers[0], [[1, 2, 2]])
    for grid in ([[1, 20, 20]], [[9, 2, 2]], [[1, 12, 12]]):  # too many patches, segments, graphs
        with launches(run=False) as names:
            call(towers[0], grid)
        assert names.count("embed") == 1


@pytest.mark.parametrize("fault", ["raises", "replays nothing"])
def test_a_failed_capture_is_logged_and_not_used(towers, fault, monkeypatch, caplog):
    class Faulty(Recorder):
        def capture(self, function):
            if fault == "raises":
                raise RuntimeError("operation not permitted when stream is capturing")
            return lambda: None

    monkeypatch.setattr(graph_cache, "recorder_for", lambda _: Faulty())
    assert same_bits(*(call(tower, [[1, 2, 4]]).embeds for tower in towers))
    assert "CUDA graph" in caplog.text
