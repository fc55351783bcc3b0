"""Streams named tensors into a tower."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fusedvit.errors import InputError
from fusedvit.loader.ledger import Ledger, Slot
from fusedvit.loader.names import QKV
from fusedvit.vit.tower import Tower

Pairs = Iterable[tuple[str, Tensor]] | Mapping[str, Tensor]

# Hosts load shard by shard, so q, k and v may come in different calls. Per tower: parameter -> the thirds seen so far.
_unfinished: WeakKeyDictionary[Tower, dict[str, set[str]]] = WeakKeyDictionary()


def load_weights(tower: Tower, pairs: Pairs) -> set[str]:
    """Copy each `(name, tensor)` into its parameter, and return the names of the parameters filled.

    Names may have any known prefix, and those outside the tower are skipped. The stream may be partial. A `qkv` whose
    thirds come apart counts as filled when the last of them arrives. Tensors at fault are never written: one
    `CheckpointError` names them at the end of the stream.
    """
    ledger, filled = Ledger(tower), set()
    unfinished = _unfinished.setdefault(tower, {})
    try:
        for name, tensor in pairs.items() if isinstance(pairs, Mapping) else pairs:
            if not isinstance(tensor, Tensor):
                raise InputError(f"{name} must be a torch tensor, not {type(tensor).__name__}")
            if slot := ledger.enter_tensor(name, tensor):
                _write(tower, slot, tensor)
                unfinished.setdefault(slot.parameter, set()).update(slot.thirds)
                if len(unfinished[slot.parameter]) == len(QKV):
                    del unfinished[slot.parameter]
                    filled.add(slot.parameter)
    finally:
        tower.runtime.weights_changed()
    ledger.raise_faults()
    return filled


def _write(tower: Tower, slot: Slot, tensor: Tensor) -> None:
    target: Tensor = tower.get_parameter(slot.parameter)
    if target.is_meta:
        target = _materialize(tower, slot.parameter, tensor.device)
    with torch.inference_mode():  # the one mode that may write to a parameter made in any mode
        if slot.thirds != QKV:
            target = target.chunk(len(QKV))[QKV.index(slot.thirds)]
        target.copy_(tensor.movedim(-1, 1) if slot.channels_last else tensor)


@torch.inference_mode(False)
def _materialize(tower: Tower, name: str, fallback: torch.device) -> nn.Parameter:
    """Give a meta parameter memory, beside the tower's others. It holds NaN, so a third that never comes shows."""
    meta = tower.get_parameter(name)
    device = next((parameter.device for parameter in tower.parameters() if not parameter.is_meta), fallback)
    parameter = nn.Parameter(torch.full(meta.shape, torch.nan, dtype=meta.dtype, device=device), meta.requires_grad)
    owner, _, attribute = name.rpartition(".")
    setattr(tower.get_submodule(owner), attribute, parameter)
    return parameter


@contextmanager
def meta_parameters() -> Iterator[None]:
    """Modules built in this context, by this thread, have meta parameters and skip their random initialisation."""
    with torch.device("meta"), _NoInit():
        yield


class _NoInit(TorchFunctionMode):
    """Initialising a meta tensor changes nothing, but `normal_` imports torch's compiler, which takes seconds."""

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == nn.init.__name__:
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs or {})
