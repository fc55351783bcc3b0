"""A `VisionOutput` can be kept, moved, joined and saved without its batch."""

import copy
import io
import pickle

import pytest
import torch

from fusedvit import InputError, VisionOutput


def make_batch(items=20, width=64, taps=1):
    """Item n is filled with n + 1000. The last is a video."""
    marks = 1000.0 + torch.arange(items)
    embeds = marks.repeat_interleave(16)[:, None].repeat(1, width * (1 + taps))
    hidden = marks.repeat_interleave(64)[:, None].repeat(1, 32)
    grid = torch.tensor([[1, 8, 8]] * (items - 1) + [[2, 4, 8]])
    return VisionOutput(embeds, hidden, grid, taps, (None,) * (items - 1) + ((0.25, 1.25),))


def tensors(output):
    return [output.embeds, output.last_hidden_state, output.grid_thw]


def assert_same(actual, expected):
    torch.testing.assert_close(tensors(actual), tensors(expected), rtol=0, atol=0)
    assert (actual.taps, actual.timestamps) == (expected.taps, expected.timestamps)


def torch_dumps(output):
    torch.save(output, file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    ("dumps", "loads"), [(pickle.dumps, pickle.loads), (torch_dumps, lambda data: torch.load(io.BytesIO(data)))]
)
@pytest.mark.parametrize("number", [0, 19])
def test_a_saved_item_holds_nothing_of_its_batch(number, dumps, loads):
    item = make_batch().split()[number]
    data = dumps(item)
    assert len(data) < sum(tensor.nbytes for tensor in tensors(item)) + 3000
    assert torch.full((4,), 1007.0).numpy().tobytes() not in data
    assert_same(loads(data), item)


@pytest.mark.parametrize("keep", [VisionOutput.clone, copy.deepcopy])
def test_a_copy_has_memory_of_its_own(keep):
    item = make_batch().split()[19]
    kept = keep(item)
    assert_same(kept, item)
    assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in tensors(kept))


def test_to_changes_the_features_and_not_the_grid():
    batch = make_batch()
    for moved in (batch.to("meta", torch.float16), batch.to(dtype=torch.float16).to(device="meta")):
        kinds = [(tensor.device.type, tensor.dtype) for tensor in tensors(moved)]
        assert kinds == [("meta", torch.float16), ("meta", torch.float16), ("cpu", torch.int64)]
    assert_same(batch.to(torch.float64).to(torch.float32), batch)
    assert VisionOutput(batch.embeds, None, batch.grid_thw).to("cpu").last_hidden_state is None


def test_join_undoes_split():
    batch = make_batch()
    assert_same(VisionOutput.join(iter(batch.split())), batch)


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (make_batch(width=128, taps=0), "width 64 with 1 taps on cpu and width 128 with 0 taps"),
        (make_batch().to("meta"), "on meta"),
    ],
)
def test_outputs_that_do_not_belong_together_are_not_joined(other, cause):
    with pytest.raises(InputError, match=cause):
        VisionOutput.join([make_batch(), other])


def test_joining_nothing_is_refused():
    with pytest.raises(InputError, match="at least one"):
        VisionOutput.join([])
