import io
import itertools
import subprocess
import sys
import tarfile
import threading

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

from bench import preprocess
from fusedvit import CheckpointError, InputError
from fusedvit.media import (
    Preprocessing,
    VideoSettings,
    batches,
    containers,
    encode,
    pipeline,
    prefetch,
    prepare_image,
    prepare_video,
)
from tests.media.samples import NATIVE, THREE, document, noise, numbers_in, saved, stock_processor, tar
from tests.support import make_tower, stock_embeds, stock_twin, toy, worst_row

PICTURES = noise(3, 64, 96, 3)


@pytest.fixture(scope="module")
def tower():
    return make_tower(backend="torch")


@pytest.mark.parametrize("budget", [32, 32768])
def test_a_mixed_call_equals_the_stock_processor_and_tower(tmp_path, budget):
    tower = make_tower(backend="torch", token_budget=budget)
    settings = Preprocessing(NATIVE.image, VideoSettings(image_mean=(0.3, 0.4, 0.5)))
    images, clip = [noise(70, 100, 3), noise(130, 40, 3)], noise(4, 60, 70, 3)
    still = stock_processor("image", tmp_path, settings.to_files())(images=images, return_tensors="pt")
    moving = stock_processor("video", tmp_path, {})(videos=[clip], do_sample_frames=False, return_tensors="pt")
    pixels = torch.cat([still["pixel_values"], moving["pixel_values_videos"]]).to(tower.device)
    grid = torch.cat([still["image_grid_thw"], moving["video_grid_thw"]])

    output = encode(tower, settings, images, [clip])
    assert torch.equal(output.grid_thw, grid)
    assert output.timestamps == (None, None, (0.25, 1.25))
    assert worst_row(output.embeds, stock_embeds(stock_twin(tower), pixels, grid)) < 5e-5


def test_no_input_gives_an_empty_output(tower):
    for output in (encode(tower, NATIVE), encode(tower, NATIVE, [], [])):
        assert output.embeds.shape == (0, tower.config.concatenated_size)
        assert output.timestamps is None


def test_one_image_needs_no_list(tower, tmp_path):
    data = saved(PICTURES[0], "PNG")
    (path := tmp_path / "a.png").write_bytes(data)
    expected = encode(tower, NATIVE, [data]).embeds
    for source in (path, str(path), data, io.BytesIO(data), Image.fromarray(PICTURES[0]), PICTURES[0]):
        assert torch.equal(encode(tower, NATIVE, source).embeds, expected)


def test_an_array_with_one_more_dimension_is_a_batch(tower):
    assert encode(tower, NATIVE, PICTURES).grid_thw.tolist() == [[1, 4, 6]] * 3
    assert encode(tower, NATIVE, videos=np.stack([PICTURES] * 2)).grid_thw.tolist() == [[2, 4, 6]] * 2


def test_one_video_needs_no_list(tower):
    for source in (PICTURES, list(PICTURES), [Image.fromarray(frame) for frame in PICTURES]):
        assert encode(tower, NATIVE, videos=source).grid_thw.tolist() == [[2, 4, 6]]


def test_iterators_that_reuse_one_object_give_each_of_their_pictures(tower):
    def camera():
        buffer = np.empty_like(PICTURES[0])
        for picture in PICTURES:
            buffer[:] = picture
            yield buffer

    first, *rest = map(Image.fromarray, PICTURES)
    scan = Image.open(io.BytesIO(saved(first, "TIFF", save_all=True, append_images=rest)))
    expected = encode(tower, NATIVE, PICTURES).embeds
    for images in (ImageSequence.Iterator(scan), camera(), map(torch.from_numpy, camera())):
        assert torch.equal(encode(tower, NATIVE, images).embeds, expected)


def test_one_unloaded_image_or_open_file_may_be_listed_many_times(tower, monkeypatch):
    monkeypatch.setattr(pipeline, "_cores", lambda: 8)
    settings = NATIVE.override(max_pixels=4096)
    data = saved(noise(1200, 1200, 3), "JPEG")
    expected = encode(tower, settings, [data] * 8).embeds
    for source in (Image.open(io.BytesIO(data)), io.BytesIO(data)):
        assert torch.equal(encode(tower, settings, [source] * 8).embeds, expected)


def test_a_bad_item_is_named_by_its_place_and_no_thread_is_left(tower):
    with pytest.raises(InputError, match=r"^images\[1\]: not a picture"):
        encode(tower, NATIVE, [PICTURES[0], b"text", *PICTURES])
    with pytest.raises(InputError, match=r"^videos\[1\]: it has no frames"):
        encode(tower, NATIVE, PICTURES, [PICTURES, []])
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("fusedvit-media")]


@pytest.mark.parametrize("change", [{"patch_size": 8}, {"spatial_merge_size": 1}, {"temporal_patch_size": 1}])
def test_patch_sizes_must_be_the_towers(change):
    tower = make_tower(toy(**change), backend="torch")
    with pytest.raises(CheckpointError, match="but the tower needs"):
        encode(tower, NATIVE, PICTURES[0])
    output = encode(tower, Preprocessing.from_files({}, tower.config).override(1), PICTURES[0], PICTURES)
    assert len(output.timestamps[1]) == output.grid_thw[1, 0]


def test_the_next_picture_is_decoded_while_a_batch_is_encoded(monkeypatch):
    tower = make_tower(backend="torch", token_budget=24)
    encoding, decoded = threading.Event(), threading.Event()
    prepare, forward = containers.prepare_image, tower.forward_frames

    def prepare_late(source, preprocessing, label, pin):
        if label == "images[1]":
            assert encoding.wait(30)
            decoded.set()
        return prepare(source, preprocessing, label)

    def forward_slowly(*arguments):
        encoding.set()
        assert decoded.wait(30)
        return forward(*arguments)

    monkeypatch.setattr(containers, "prepare_image", prepare_late)
    monkeypatch.setattr(tower, "forward_frames", forward_slowly)
    assert len(encode(tower, NATIVE, list(PICTURES)).grid_thw) == 3


@pytest.mark.parametrize("size", [(64, 96), (70, 100)], ids=["as it is", "resized"])
def test_pinned_frames_are_the_very_blocks_that_were_written(monkeypatch, size):
    """A view made through NumPy would let PyTorch reuse the block while it is still being uploaded."""
    blocks, empty = [], torch.empty

    def pinned(*shape, pin_memory, **options):
        assert pin_memory
        blocks.append(empty(*shape, **options))
        return blocks[-1]

    picture = noise(*size, 3)
    sources = [picture, saved(picture, "JPEG"), saved(picture, "PNG"), Image.fromarray(picture)]
    monkeypatch.setattr(torch, "empty", pinned)
    for prepare, source in [*((prepare_image, source) for source in sources), (prepare_video, [picture] * 3)]:
        blocks.clear()
        frames = prepare(source, NATIVE, pin=True).frames
        assert frames is blocks[-1]
        assert len(blocks) <= 1 + (size != (64, 96))
        assert torch.equal(frames, prepare(source, NATIVE).frames)


@pytest.mark.gpu
def test_a_tower_on_cuda_gets_pinned_frames(tower, monkeypatch):
    pinned, forward = [], tower.forward_frames

    def noting(items, normalization):
        pinned.extend(item.is_pinned() for item in items)
        return forward(items, normalization)

    monkeypatch.setattr(tower, "forward_frames", noting)
    encode(tower, NATIVE, [saved(PICTURES[0], "JPEG"), noise(70, 100, 3)], PICTURES)
    assert pinned == [True] * 3


def test_a_lone_picture_starts_no_thread(tower, monkeypatch):
    monkeypatch.delattr(pipeline, "ThreadPoolExecutor")
    assert encode(tower, NATIVE, iter(PICTURES[:1])).grid_thw.tolist() == [[1, 4, 6]]


def test_prefetch_keeps_order_when_later_items_finish_first():
    second_done = threading.Event()

    def work(number):
        assert number or second_done.wait(30)
        second_done.set()
        return number

    assert list(prefetch(work, range(20), workers=2)) == list(range(20))


@pytest.mark.parametrize("kind", ["TIFF", "GIF", "tar"])
def test_prefetch_gives_each_thread_its_own_item_from_an_iterator_that_reuses_one(kind):
    moved_on = threading.Event()

    def sources():
        if kind == "tar":
            with tarfile.open(fileobj=io.BytesIO(tar(THREE)), mode="r|") as archive:
                yield from map(archive.extractfile, archive)
        else:
            yield from ImageSequence.Iterator(Image.open(io.BytesIO(document(kind, 3))))
        moved_on.set()

    def late(source):
        assert moved_on.wait(30)
        return numbers_in(prepare_image(source, NATIVE))

    assert list(prefetch(late, sources(), workers=3)) == [[0], [1], [2]]


def test_prefetch_reads_only_a_little_ahead():
    source = itertools.count()
    assert list(itertools.islice(prefetch(abs, source, workers=2), 3)) == [0, 1, 2]
    assert next(source) <= 3 + 4


def test_batches_stay_within_the_budget_and_a_larger_item_goes_alone():
    assert list(batches([3, 4, 4, 20, 5, 5, 1], 10, int)) == [[3, 4], [4], [20], [5, 5], [1]]
    assert list(batches([], 10, int)) == []


def test_the_benchmark_compares_equal_pixels_at_an_eighth_of_the_bytes():
    rows = preprocess.measure(repeats=1, sizes={"small": (400, 300)})
    assert rows[0]["same_pixels"]
    assert rows[0]["stock_bytes"] == 8 * rows[0]["fusedvit_bytes"]
    assert "| small |" in preprocess.table(rows)


def test_pictures_need_neither_transformers_nor_torchvision_nor_pyav():
    script = """if True:
        import sys
        sys.modules.update(transformers=None, torchvision=None, av=None)
        from fusedvit.media import Preprocessing, prepare_image
        print(prepare_image(sys.stdin.buffer, Preprocessing()).grid)
    """
    assert (
        subprocess.check_output([sys.executable, "-c", script], input=saved(noise(8, 8), "PNG")).strip()
        == b"(1, 16, 16)"
    )
