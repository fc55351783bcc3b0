"""A `Tower` that computes with the parameters of a transformers tower, and knows when that would be wrong."""

import copy
import functools
from collections.abc import Iterator
from typing import Any

from torch import nn

from fusedvit.kernels.reference import is_intercepted
from fusedvit.loader import meta_parameters, tower_name, vision_config
from fusedvit.vit.inspection import LEAVES, TreeState, inspect_leaves
from fusedvit.vit.tower import Tower

SETTINGS = ("deepstack_visual_indexes", "interpolation_mode", "interpolation_align_corners")
"""Attributes that the stock `forward` reads from the tower on each call."""


class Mirror:
    """Lives beside the stock tower, outside its module tree, so names, hooks and state dicts stay as they are."""

    def __init__(self, kind: type[nn.Module], config: Any, options: dict[str, Any]) -> None:
        config = copy.deepcopy(config)
        config._attn_implementation = "eager"
        with meta_parameters():
            self.tower = Tower(vision_config(config.to_diff_dict()), **options)
            fresh = kind(config)
        self._expected = dict(_structure(fresh))
        self._settings = {name: vars(fresh).get(name) for name in SETTINGS}
        self._leaves = {name: layer for name, layer in self.tower.named_modules() if type(layer) in LEAVES}
        self._linked: tuple[list[nn.Module], list[type]] = [], []
        self._difference: str | None = None

    def follow(self, stock: nn.Module) -> TreeState:
        """Catch up with `stock` as it is now. Without a fallback reason, `tower` then gives what `stock` would."""
        found = self._compare(stock) or inspect_leaves(self._leaves.values())  # ours, so only their parameters change
        if found.fallback_reason:
            self.tower.runtime.release()
        return found

    def _compare(self, stock: nn.Module) -> TreeState | None:
        layers = _layers(stock)
        linked = layers, list(map(type, layers))
        if linked != self._linked:
            self._difference = self._link(stock)
            self._linked = linked
        if self._difference:
            return TreeState(self._difference)
        for name, value in self._settings.items():
            if vars(stock).get(name) != value:
                return TreeState(f"{name} was changed from {value}")
        for layer in filter(is_intercepted, layers):
            if not _only_watched(layer):
                name = next(name for name, module in stock.named_modules() if module is layer)
                return TreeState(f"{name} has a hook or its own forward")
        return None

    def _link(self, stock: nn.Module) -> str | None:
        """Share every leaf's parameters, and say how `stock` differs from a newly built tower, if it does."""
        structure = dict(_structure(stock))
        for name in self._expected | structure:
            expected, found = self._expected.get(name), structure.get(name)
            if found != expected:
                for leaf in self._leaves.values():  # let go of the old weights, which a quantiser means to free
                    leaf._parameters = dict.fromkeys(leaf._parameters)
                return f"{name} is {found or 'missing'}, where a stock tower has {expected or 'nothing'}"
        for name, layer in stock.named_modules():
            if type(layer) in LEAVES:
                own = self._leaves[str(tower_name(f"{name}.")).removesuffix(".")]
                own._parameters = layer._parameters  # the dictionary itself, so a parameter assigned later arrives too
        return None


def _layers(root: nn.Module) -> list[nn.Module]:
    """Everything below `root`. This runs on every call, and `modules()` is several times slower."""
    layers: list[Any] = list(root._modules.values())
    for layer in layers:
        if layer is not None:
            layers += layer._modules.values()
    return layers


def _structure(root: nn.Module) -> Iterator[tuple[str, str]]:
    """Each layer's name, with its type and settings: sizes, a norm's epsilon, the kind of GELU."""
    for name, layer in root.named_modules():
        if name:
            yield name, f"{type(layer).__module__}.{type(layer).__name__}({layer.extra_repr()})"


def _only_watched(layer: nn.Module) -> bool:
    """Whether all that stands around the layer's code is of the two kinds that change nothing for us.

    transformers leaves its recording hooks in place after the first `output_hidden_states`, idle until the next.
    With a `device_map` over several devices, accelerate wraps each layer to move its input to its weights.
    """
    hooks = layer._forward_hooks.values()
    if layer._forward_pre_hooks or any(getattr(hook, "__name__", "") != "output_capturing_hook" for hook in hooks):
        return False
    forward = layer.forward
    if isinstance(forward, functools.partial) and getattr(forward.func, "__module__", "") == "accelerate.hooks":
        hook: Any = layer._hf_hook
        if type(hook).__name__ != "AlignDevicesHook" or hook.offload:
            return False
        forward = layer._old_forward  # type: ignore[assignment]
    return getattr(forward, "__func__", None) is type(layer).forward
