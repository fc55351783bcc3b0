"""One quick walk over a module tree, to learn whether the kernels may read its weights directly."""

from collections.abc import Collection
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor, nn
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
    # A small image waits for this walk, so it reads the dictionaries and loops in C where it can.
    modules: list[Any] = list(root._modules.values())
    leaves = []
    for module in modules:
        if type(module) in LEAVES:
            leaves.append(module)
        elif type(module) in containers:
            modules += module._modules.values()
        else:
            return Survey(f"{_name(root, module)} is a {type(module).__module__}.{type(module).__name__}", False, ())
    for module in filter(is_intercepted, modules):
        return Survey(f"{_name(root, module)} has a hook or its own forward", False, ())
    return survey_leaves(leaves)


def survey_leaves(leaves: Collection[nn.Module]) -> Survey:
    """The rest of the survey, for layers that are known to be plain."""
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return Survey("a global forward hook is registered", False, ())
    weights: list[Any] = [weight for leaf in leaves for weight in leaf._parameters.values()]
    for kind in set(map(type, weights)) - {nn.Parameter}:
        return Survey(f"a weight or bias is a {kind.__name__}, not a plain parameter", False, ())
    dtypes, devices, trainable = (set(map(attrgetter(name), weights)) for name in ("dtype", "device", "requires_grad"))
    if len(dtypes) > 1 or len(devices) > 1 or weights[0].is_meta:
        return Survey("the weights are offloaded, or differ in dtype or device", False, ())
    return Survey(None, True in trainable, (*map(id, leaves), *map(Tensor.data_ptr, weights)))


def _name(root: nn.Module, wanted: nn.Module | None) -> str:
    return next((name for name, module in root.named_modules() if module is wanted), "a layer")
