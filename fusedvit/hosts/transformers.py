"""`accelerate` and `restore`: the fused tower inside one transformers model, on 4.57 or 5."""

import functools
import logging
from collections.abc import Hashable
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fusedvit.errors import InputError
from fusedvit.hosts.mirror import Mirror
from fusedvit.hosts.stock import Layout, find_towers
from fusedvit.kernels.platforms import needs_gradients
from fusedvit.vit import plan
from fusedvit.vit.inspection import TreeState
from fusedvit.vit.tower import Tower

Model = TypeVar("Model", bound=nn.Module)
logger = logging.getLogger(__name__)

RECORDINGS = ("output_hidden_states", "output_attentions", "debug_io")
"""Arguments, or config fields, that ask for values which the kernels never store."""
PRECOMPUTED = ("cu_seqlens", "position_ids", "interp_indices", "interp_weights", "bilinear_indices", "bilinear_weights")
"""Arguments that replace what the grid says."""


class StockServes(Exception):
    """Only transformers' own code can serve this call, for the reason given."""


def accelerate(model: Model, backend: str = "auto", **options: Any) -> Model:
    """Run this model's vision tower on fusedvit, with the model's own parameters. Changes `model` and returns it.

    A call that the kernels cannot serve runs the stock code, and logs why once. `options` are those of `load`.
    """
    for tower, kind, layout in find_towers(model):
        mirror = Mirror(kind, tower.config, {"backend": backend, **options})
        tower.__dict__.update(_mirror=mirror, _layout=layout, _reported=set())
        _become(tower, _accelerated(kind))
        if not _reaches_its_class(tower):
            logger.warning("fusedvit: the vision tower's forward was replaced, and may never reach the fused tower")
    return model


def restore(model: Model) -> Model:
    """Undo `accelerate`. A model that is not accelerated stays as it is."""
    for tower in model.modules():
        if isinstance(tower, Accelerated):
            _become(tower, tower.stock_class)
            del tower._mirror, tower._layout, tower._reported
    return model


class Accelerated(nn.Module):
    """Put in front of the class of one stock tower. Unlike a `forward` set on the instance, it follows every copy."""

    stock_class: type[nn.Module]
    config: Any
    _mirror: Mirror
    _layout: Layout
    _reported: set[Hashable]

    @property
    def backend(self) -> str:
        """What serves a plain call made now: "triton", "torch" (fusedvit on PyTorch) or "stock"."""
        try:
            self._check_call({})
            chosen = self._mirror.tower.runtime.choose(self._mirror.tower, inspect=self._inspect)
        except StockServes:
            return "stock"
        return chosen.name if _reaches_its_class(self) else "stock"

    def forward(self, hidden_states: Tensor, grid_thw: Tensor, **kwargs: Any) -> Any:
        output = self._encode(hidden_states, grid_thw, kwargs)
        return super().forward(hidden_states, grid_thw, **kwargs) if output is None else output

    def _encode(self, pixels: Tensor, grid_thw: Tensor, kwargs: dict[str, Any]) -> Any:
        """What the stock tower would return, or None if only its own code can say."""
        tower, inspect = self._mirror.tower, functools.partial(self._inspect, pixels)
        try:
            self._check_call(kwargs)
            try:
                grid = plan.read_grid(grid_thw, tower.config)
                rows = pixels.reshape(-1, tower.config.patch_width) if pixels.dim() > 2 else pixels
                batch = plan.from_patches(rows, grid, None, tower.config)
            except (InputError, RuntimeError):
                inspect()  # a tower that was changed may take what ours cannot
                raise
            hidden, embeds = tower.runtime.encode(tower, batch, inspect)
        except StockServes as reason:
            if str(reason) not in self._reported:
                self._reported.add(str(reason))
                logger.warning("fusedvit: transformers' own vision code runs, because %s", reason)
            return None
        if (place := (hidden.device, hidden.dtype)) not in self._reported:
            _report_backend(tower, tower.runtime.fallback_reason(tower, inspect))
            self._reported.add(place)
        return self._as_stock(hidden, embeds, kwargs)

    def _check_call(self, kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_exporting() or torch.jit.is_tracing():
            raise StockServes("the model is being traced")
        settings = vars(self.config)
        for name in RECORDINGS:
            if kwargs.get(name, settings.get(name, settings.get(f"_{name}"))):
                raise StockServes(f"{name} is set")
        for name in PRECOMPUTED:
            if kwargs.get(name) is not None:
                raise StockServes(f"{name} is given")
        if "_is_replica" in vars(self):
            raise StockServes("this is a DataParallel replica")

    def _inspect(self, *pixels: Tensor) -> TreeState:
        found = self._mirror.follow(self)
        if found.fallback_reason:
            raise StockServes(found.fallback_reason)
        if needs_gradients(*pixels, trainable=found.trainable):
            raise StockServes("gradients are needed")
        device, dtype = self._mirror.tower.device.type, self._mirror.tower.dtype
        if torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) != dtype:
            raise StockServes(f"autocast changes {dtype} to {torch.get_autocast_dtype(device)}")
        return found

    def _as_stock(self, hidden: Tensor, embeds: Tensor, kwargs: dict[str, Any]) -> Any:
        # Callers `view` and save these, so they get stock's layout and not columns of one tensor.
        merged, *deepstack = (
            part.contiguous() for part in embeds.split(self._mirror.tower.config.out_hidden_size, dim=1)
        )
        if self._layout.kind is tuple:
            return merged, deepstack
        fields = {"last_hidden_state": hidden, "pooler_output": merged}
        result = self._layout.kind(**fields, **{"deepstack_features": deepstack} if self._layout.deepstack else {})
        return result.to_tuple() if kwargs.get("return_dict", self.config.return_dict) is False else result

    def __reduce_ex__(self, protocol: Any) -> tuple:
        return _blank, (self.stock_class,), self.__getstate__()


@functools.cache
def _accelerated(kind: type) -> type[Accelerated]:
    """The subclass keeps the stock name and module, which transformers saves in configs and looks up in tables."""
    members = {
        "stock_class": kind,
        "__module__": kind.__module__,
        "_encode": torch.compiler.disable(Accelerated._encode),  # `torch.compile` goes around it
    }
    return type(kind.__name__, (Accelerated, kind), members)


def _blank(kind: type) -> Accelerated:
    return object.__new__(_accelerated(kind))


def _report_backend(tower: Tower, reason: str | None) -> None:
    """A warning where the user has a GPU, left the choice to us, and does not get the kernels."""
    if reason:
        is_surprise = tower.device.type == "cuda" and tower.runtime.options.backend == "auto"
        level = logging.WARNING if is_surprise else logging.INFO
        logger.log(level, "fusedvit: the vision tower runs on PyTorch, because %s", reason)
    else:
        logger.info("fusedvit: the vision tower runs on the Triton kernels")


def _become(tower: nn.Module, kind: type[nn.Module]) -> None:
    """Change the tower's class, and the bound `forward` that accelerate's hooks keep on the instance."""
    before, tower.__class__ = type(tower).forward, kind
    for name in ("forward", "_old_forward"):
        if getattr(vars(tower).get(name), "__func__", None) is before:
            vars(tower)[name] = MethodType(kind.forward, tower)


def _reaches_its_class(tower: nn.Module) -> bool:
    return getattr(vars(tower).get("_old_forward", tower.forward), "__func__", None) is type(tower).forward
