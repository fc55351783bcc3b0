"""A quantised tower is dequantised or refused by name, never just cast."""

import itertools

import pytest
import torch

import fusedvit
from tests.loader.checkpoints import assert_holds, model_config, prefixed, refusal, tower_weights, write, write_sharded

FP8 = torch.float8_e4m3fn
LAYER = "blocks.0.mlp.linear_fc1"  # [40, 32]
BY_BLOCK = {"quant_method": "fp8", "weight_block_size": [16, 12]}  # both sides end in a short block
COMPRESSED = {"config_groups": {"group_0": {"weights": {"block_structure": [16, 12]}}}}


def quantize(weight, rows, columns):
    """The FP8 weight, its scales, and what they stand for."""
    tops, lefts = range(0, weight.shape[0], rows), range(0, weight.shape[1], columns)
    stored, meant, scales = torch.empty_like(weight, dtype=FP8), torch.empty_like(weight), []
    for top, left in itertools.product(tops, lefts):
        block = slice(top, top + rows), slice(left, left + columns)
        scales.append(weight[block].abs().max() / 448)
        stored[block] = (weight[block] / scales[-1]).to(FP8)
        meant[block] = stored[block].float() * scales[-1]
    return stored, torch.stack(scales).view(len(tops), len(lefts)), meant


def with_layer(**tensors):
    return tower_weights() | {f"{LAYER}.{name}": tensor for name, tensor in tensors.items()}


def test_an_fp8_model_whose_tower_is_bf16_loads_unchanged(tmp_path):
    weights = tower_weights(dtype=torch.bfloat16)
    text = {"model.layers.0.up.weight": torch.ones(4, 4).to(FP8), "model.layers.0.up.weight_scale_inv": torch.ones(1)}
    write(tmp_path, prefixed(weights) | text, model_config() | {"quantization_config": BY_BLOCK})
    assert_holds(fusedvit.load(tmp_path, dtype=torch.bfloat16), weights)


@pytest.mark.parametrize(
    ("suffix", "block", "shape", "quantization"),
    [
        ("weight_scale_inv", (16, 12), (3, 3), BY_BLOCK),
        ("weight_scale", (16, 12), (3, 3), COMPRESSED),
        ("weight_scale", (1, 32), (40, 1), {}),
        ("weight_scale", (1, 32), (40,), {}),
        ("weight_scale", (40, 32), (), {}),
        ("weight_scale", (40, 32), (1,), {}),
    ],
)
def test_an_fp8_tower_is_dequantised(suffix, block, shape, quantization, tmp_path):
    stored, scales, meant = quantize(tower_weights()[f"{LAYER}.weight"], *block)
    weights = with_layer(weight=stored, input_scale=torch.ones(1), **{suffix: scales.view(shape)})
    write_sharded(tmp_path, prefixed(weights), model_config() | {"quantization_config": quantization})
    assert_holds(fusedvit.load(tmp_path, dtype=torch.float32), with_layer(weight=meant))


@pytest.mark.parametrize(
    ("tensors", "culprit"),
    [
        ({"weight": torch.ones(40, 32).to(FP8)}, "weight (float8_e4m3fn)"),
        ({"weight": torch.ones(40, 32).to(FP8), "weight_scale_inv": torch.ones(3, 3)}, "weight_scale_inv"),
        ({"weight": torch.ones(40, 32).to(FP8), "weight_scale": torch.ones(40, 1, dtype=torch.uint8)}, "weight_scale"),
        ({"weight_scale": torch.ones(1)}, "weight_scale"),
        ({"weight": torch.ones(40, 32, dtype=torch.int8), "weight_scale": torch.ones(40, 1)}, "weight (I8)"),
        ({"qweight": torch.ones(4, 40, dtype=torch.int32)}, "qweight"),
        ({"weight": torch.ones(40, 4, dtype=torch.uint32), "scales": torch.ones(40, 1)}, "scales"),
        ({"weight.absmax": torch.ones(20)}, "weight.absmax"),
    ],
    ids=["no scale", "no block size", "exponent scales", "already cast", "int8", "gptq", "mlx", "bitsandbytes"],
)
def test_any_other_quantised_tower_is_refused_by_name(tensors, culprit, tmp_path):
    message = refusal(write(tmp_path, with_layer(**tensors)))
    assert f"{LAYER}.{culprit}" in message.partition("unsupported quantisation: ")[2]
