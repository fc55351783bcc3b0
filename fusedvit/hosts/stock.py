"""Finds this tower inside a transformers model, whatever the model and the tower's class are called."""

import copy
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from fusedvit.errors import CheckpointError, InputError
from fusedvit.loader import architecture, load_weights, meta_parameters, vision_config
from fusedvit.vit.inspection import LEAVES
from fusedvit.vit.synthetic import randomize
from fusedvit.vit.tower import Tower

MINIATURE = {"hidden_size": 32, "num_heads": 2, "intermediate_size": 24, "out_hidden_size": 16}
PROBE_ROWS = 6, 10  # of output: oblong, and larger than an attention window
TOLERANCE = 2e-5  # of the largest value. fp32's noise is near 1e-6, and the wrong kind of GELU costs 1e-4


class Layout(NamedTuple):
    """What a stock tower returns."""

    kind: type
    """`tuple` for `(merged, deepstack)`, else a `ModelOutput` with `last_hidden_state` and `pooler_output`."""
    deepstack: bool


def find_towers(model: nn.Module) -> list[tuple[Any, type, Layout]]:
    """Each tower with its stock class and its layout. A model without one gets an error that says what it has."""
    if not isinstance(model, nn.Module):
        raise InputError(f"accelerate takes a transformers model, not a {type(model).__name__}")
    towers, refusals = [], []
    for module in model.modules():
        if module._modules.keys() >= {"pos_embed", "blocks", "merger"} and hasattr(module, "config"):
            kind: type = getattr(module, "stock_class", type(module))
            try:
                towers.append((module, kind, _layout(kind, module.config)))
            except CheckpointError as error:
                refusals.append(f"{kind.__module__}.{kind.__name__}: {error}")
    if towers:
        return towers
    if refusals:
        raise CheckpointError(refusals[0])
    if model_type := getattr(getattr(model, "config", None), "model_type", None):
        architecture(model_type)  # raises for a text-only or foreign model, saying which
    raise CheckpointError(f"{type(model).__name__} has no vision tower of transformers' Qwen3-VL family")


def _layout(kind: type, config: Any) -> Layout:
    if not hasattr(config, "to_diff_dict"):
        raise CheckpointError("its config is not transformers'")
    vision_config(config.to_diff_dict())
    try:
        deepstack = architecture(config.model_type).deepstack
    except CheckpointError:
        return _probe(kind, config)
    if not kind.__module__.startswith("transformers.models."):
        return _probe(kind, config)
    if sys.modules["transformers"].__version__.startswith("4."):
        return Layout(tuple, True)
    name = "BaseModelOutputWithDeepstackFeatures" if deepstack else "BaseModelOutputWithPooling"
    return Layout(getattr(sys.modules[kind.__module__], name), deepstack)


@torch.inference_mode(False)
@torch.no_grad()
def _probe(kind: Any, config: Any) -> Layout:
    """A class from elsewhere may compute something else. So a miniature of it must give our results, in fp32."""
    config = copy.deepcopy(config)
    config.update(MINIATURE)
    config._attn_implementation = "eager"
    with meta_parameters():
        ours = Tower(vision_config(config.to_diff_dict()), backend="torch").float()
    with torch.device("cpu"), torch.random.fork_rng([]), torch.autocast("cpu", enabled=False):
        grid = torch.tensor([[1, *(rows * config.spatial_merge_size for rows in PROBE_ROWS)]])
        pixels = torch.randn(int(grid.prod()), ours.config.patch_width, dtype=torch.float32)
        try:
            theirs = kind(config).float().eval()
            randomize(theirs)
            _copy_weights(theirs, ours)
            output = theirs(hidden_states=pixels, grid_thw=grid)
        except CheckpointError:
            raise
        except Exception as error:  # the class's own code, which may raise anything
            raise CheckpointError(f"a small copy of it fails on the CPU: {type(error).__name__}: {error}") from error
        expected = ours(pixels, grid)

    wanted: Any = expected.pooler_output, list(expected.deepstack_features)
    layout = Layout(tuple, True)
    if isinstance(output, Mapping):
        layout = Layout(type(output), "deepstack_features" in output)
        wanted = {"last_hidden_state": expected.last_hidden_state, "pooler_output": wanted[0]} | (
            {"deepstack_features": wanted[1]} if layout.deepstack else {}
        )
    try:
        torch.testing.assert_close(output, wanted, rtol=0, atol=TOLERANCE * float(expected.embeds.abs().max()))
    except (AssertionError, TypeError, ValueError) as error:
        raise CheckpointError("it is a different vision tower: a small copy of it gives other results") from error
    return layout


def _copy_weights(theirs: nn.Module, ours: Tower) -> None:
    for name, layer in theirs.named_modules():
        if layer._parameters and type(layer) not in LEAVES:
            raise CheckpointError(f"{name or 'the tower'} holds weights, but is not one of PyTorch's plain layers")
    if missing := dict(ours.named_parameters()).keys() - load_weights(ours, theirs.named_parameters()):
        raise CheckpointError(f"it is a different vision tower: it has no {min(missing)}")
