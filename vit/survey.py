"""One quick walk over a module tree, to learn whether the kernels may read its weights directly."""

from typing import Any, NamedTuple

from torch import nn
from torch.nn.modules import module as torch_module

from fusedvit.kernels.twins import is_intercepted

LEAVES = frozenset({nn.Linear, nn.LayerNorm, nn.Conv3d, nn.Embedding})


class Survey(NamedTuple):
    obstacle: str | None
    """Why reading the weights would not give what calling the modules gives, if so."""
    trainable: bool
    fingerprint: tuple[int, ...]
    """Changes when a layer is replaced or a weight moves in memory. Edits in place leave it as it is."""


def survey(root: nn.Module, containers: frozenset[type]) -> Survey:
    """Look at everything below `root`. `containers` are the module types known to belong there beside the leaves."""
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return Survey("a global forward hook is registered", False, ())
    # This runs on every call, so it reads the dictionaries: `modules()` and `parameters()` are several times slower.
    modules = list(root._modules.values())
    weights: list[Any] = []
    fingerprint = []
    for module in modules:
        kind = type(module)
        if module is None or (kind not in LEAVES and kind not in containers):
            return Survey(f"{_name(root, module)} is a {kind.__module__}.{kind.__name__}", False, ())
        if is_intercepted(module):
            return Survey(f"{_name(root, module)} has a hook or its own forward", False, ())
        if kind in LEAVES:
            fingerprint.append(id(module))
            weights += module._parameters.values()
        else:
            modules += module._modules.values()
    dtype, device, trainable = getattr(weights[0], "dtype", None), getattr(weights[0], "device", None), False
    for weight in weights:
        if type(weight) is not nn.Parameter:
            return Survey(f"a weight or bias is a {type(weight).__name__}, not a plain parameter", False, ())
        if weight.dtype is not dtype or weight.device != device or weight.is_meta:
            return Survey("the weights are offloaded, or differ in dtype or device", False, ())
        trainable = trainable or weight.requires_grad
        fingerprint.append(weight.data_ptr())
    return Survey(None, trainable, tuple(fingerprint))


def _name(root: nn.Module, wanted: nn.Module | None) -> str:
    return next((name for name, module in root.named_modules() if module is wanted), "a layer")
