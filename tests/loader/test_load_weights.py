"""`load_weights`, as hosts call it: in parts, again and again, on any tower."""

import weakref

import pytest
import torch

from fusedvit import CheckpointError, InputError
from fusedvit.loader import load_weights, meta_parameters
from fusedvit.vit.tower import Tower
from tests.loader.checkpoints import CONFIG, TEXT, assert_holds, prefixed, split_qkv, tower_weights
from tests.support import make_tower, random_pixels

QKV = "blocks.0.attn.qkv.weight"


def meta_tower():
    with meta_parameters():
        return Tower(CONFIG)


def test_parameters_are_filled_in_place_and_their_names_returned():
    tower = make_tower(CONFIG, seed=1).requires_grad_()
    before = [(id(weight), weight.data_ptr()) for weight in tower.parameters()]
    assert load_weights(tower, (TEXT | prefixed(split_qkv(tower_weights()))).items()) == set(tower_weights())
    assert_holds(tower, tower_weights())
    assert [(id(weight), weight.data_ptr()) for weight in tower.parameters()] == before


def test_a_partial_stream_changes_only_its_parameters():
    tower, update = make_tower(CONFIG), {QKV: tower_weights(seed=1)[QKV]}
    assert load_weights(tower, update.items()) == {QKV}
    assert load_weights(tower, []) == set()
    assert_holds(tower, tower_weights() | update)


@pytest.mark.parametrize("build", [meta_tower, lambda: make_tower(CONFIG, seed=2)], ids=["meta", "materialised"])
def test_qkv_counts_as_filled_when_its_last_third_arrives_in_any_call(build):
    tower = build()
    for seed in (0, 1):
        parts = split_qkv({QKV: tower_weights(seed=seed)[QKV]})
        assert [load_weights(tower, [pair]) for pair in reversed(parts.items())] == [set(), set(), {QKV}]
        assert torch.equal(tower.get_parameter(QKV).cpu(), tower_weights(seed=seed)[QKV])


def test_a_meta_tower_gets_copies_in_its_own_dtype():
    tower, weights = meta_tower().half().requires_grad_(False), tower_weights()
    weights[QKV] = weights[QKV].half()
    load_weights(tower, weights.items())
    weights[QKV].zero_()
    assert_holds(tower, tower_weights(dtype=torch.float16))
    assert not any(weight.requires_grad for weight in tower.parameters())


def test_a_third_that_never_comes_is_nan_and_not_stale_memory():
    tower = meta_tower()
    load_weights(tower, [("blocks.0.attn.k.bias", torch.ones(32))])
    assert tower.blocks[0].attn.qkv.bias.isnan().view(3, 32).all(1).tolist() == [True, False, True]


def test_a_frozen_tower_gives_the_new_weights_output():
    grid = [[1, 2, 4]]
    pixels, tower = random_pixels(grid), make_tower(CONFIG, seed=1).freeze()
    tower(pixels, grid)
    load_weights(tower, tower_weights().items())
    assert torch.equal(tower(pixels, grid).embeds, make_tower(CONFIG)(pixels, grid).embeds)


def test_a_tower_built_in_inference_mode_can_be_reloaded_outside_it():
    with torch.inference_mode():
        tower = Tower(CONFIG)
    load_weights(tower, tower_weights().items())
    assert_holds(tower, tower_weights())


def test_a_state_dict_is_taken_as_its_pairs():
    tower = meta_tower()
    load_weights(tower, tower_weights())
    assert_holds(tower, tower_weights())


def test_a_value_that_is_no_tensor_is_named():
    with pytest.raises(InputError, match=f"{QKV} must be a torch tensor, not ndarray"):
        load_weights(meta_tower(), [(QKV, tower_weights()[QKV].numpy())])


def test_the_stream_is_not_held_in_memory():
    seen = []

    def stream():
        for name, weight in split_qkv(tower_weights()).items():
            assert sum(reference() is not None for reference in seen) <= 1
            copy = weight.clone()
            seen.append(weakref.ref(copy))
            yield name, copy

    assert load_weights(meta_tower(), stream()) == set(tower_weights())


def test_tensors_at_fault_are_named_together_and_never_written():
    tower = make_tower(CONFIG)
    faulty = {
        QKV: torch.ones(96, 32).to(torch.float8_e4m3fn),
        "merger.norm.bias": torch.ones(1),
        "merger.norm.weight": torch.ones(32, device="meta"),
        "merger.gate.bias": torch.ones(32),
    }
    with pytest.raises(CheckpointError) as caught:
        load_weights(tower, (faulty | {"lm_head.weight": torch.ones(2, device="meta")}).items())
    assert all(name in str(caught.value) for name in faulty)
    assert "lm_head" not in str(caught.value)
    assert_holds(tower, tower_weights())


def test_a_frozen_tower_that_was_partly_meta_reaches_the_kernels_once_filled():
    pytest.importorskip("triton")
    tower = make_tower(dtype=torch.float16, backend="triton").freeze()
    weights = tower.state_dict()
    tower.merger.to("meta")
    assert tower.backend == "torch"
    load_weights(tower, weights)
    assert tower.backend == "triton"
