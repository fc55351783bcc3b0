"""One quick walk over a module tree, to learn whether the kernels may read its weights directly."""

from collections.abc import Collection
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from fusedvit.kernels.reference import is_intercepted

LEAVES = frozenset({nn.Linear, nn.LayerNorm, nn.Conv3d, nn.Embedding})


class TreeState(NamedTuple):
    fallback_reason: str | None
    """Why reading the weights would not give what calling the modules gives, if so."""
    trainable: bool = False
    fingerprint: tuple = ()
    """Changes when a weight is replaced or moves in memory. Edits in place leave it as it is."""


def inspect_tree(root: nn.Module, containers: frozenset[type]) -> TreeState:
    """Look at everything below `root`. `containers` are the module types known to belong there beside the leaves."""
    # This must end before the device has finished a thumbnail, so it reads dictionaries and loops in C where it can.
    modules: list[Any] = list(root._modules.values())
    leaves = []
    for module in modules:
        if type(module) in LEAVES:
            leaves.append(module)
        elif type(module) in containers:
            modules += module._modules.values()
        else:
            return TreeState(f"{_name(root, module)} is a {type(module).__module__}.{type(module).__name__}")
    for module in filter(is_intercepted, modules):
        return TreeState(f"{_name(root, module)} has a hook or its own forward")
    return inspect_leaves(leaves)


def inspect_leaves(leaves: Collection[nn.Module]) -> TreeState:
    """The rest of the walk, for layers that are known to be plain."""
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return TreeState("a global forward hook is registered")
    weights: list[Any] = [weight for leaf in leaves for weight in leaf._parameters.values()]
    for kind in set(map(type, weights)) - {nn.Parameter}:
        return TreeState(f"a weight or bias is a {kind.__name__}, not a plain parameter")
    dtypes, devices, trainable = (set(map(attrgetter(name), weights)) for name in ("dtype", "device", "requires_grad"))
    if len(dtypes) > 1 or len(devices) > 1 or weights[0].is_meta:
        return TreeState("the weights are offloaded, or differ in dtype or device")
    settings = (leaf.__dict__.get("eps") for leaf in leaves)
    layouts = (*map(id, weights), *map(Tensor.data_ptr, weights), *map(Tensor.stride, weights))
    return TreeState(None, True in trainable, (*dtypes, *devices, *settings, *layouts))


def _name(root: nn.Module, wanted: nn.Module | None) -> str:
    return next((name for name, module in root.named_modules() if module is wanted), "a layer")
