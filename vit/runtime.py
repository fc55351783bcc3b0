"""The one place that chooses the backend for a call, and a tower's state between calls."""

import functools
import threading
from collections.abc import Callable, Collection, Iterable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from fusedvit.errors import BackendError, CheckpointError
from fusedvit.kernels import configs, first_use, platforms
from fusedvit.kernels.inputs import Pixels
from fusedvit.vit import model as layers
from fusedvit.vit.inspection import TreeState, inspect_tree
from fusedvit.vit.model import VisionModel
from fusedvit.vit.options import Options
from fusedvit.vit.plan import Batch, Path, chunks
from fusedvit.vit.synthetic import sample
from fusedvit.vit.torch_backend import TorchBackend

if TYPE_CHECKING:
    from fusedvit.vit.kernel_backend import KernelBackend

CONTAINERS = frozenset({nn.ModuleList, layers.PatchEmbed, layers.Block, layers.Attention, layers.MLP, layers.Merger})
Inspect = Callable[[], TreeState]


class Runtime:
    """A copy starts without state. Unless frozen, none of it is derived from the values of weights."""

    def __init__(self, options: Options, frozen: bool = False) -> None:
        self.options, self._frozen = options, frozen
        self._first_use, self._lock = first_use.FirstUse(), threading.RLock()
        self._tree: TreeState | None = None  # as last seen
        self._tree_is_current = False
        self._kernels: KernelBackend | None = None  # bound to that tree
        self._checked: frozenset[Path] = (
            frozenset()
        )  # the paths that may launch early, if the last call took `_kernels`
        self._captured: set[KernelBackend] = set()  # a caller's own CUDA graph reads their buffers

    def __reduce__(self) -> tuple:
        return Runtime, (self.options, self._frozen)

    def freeze(self) -> None:
        self._frozen = True
        self.weights_changed()

    def weights_changed(self) -> None:
        """Weights may have been written, replaced or moved."""
        with self._lock:
            self._tree_is_current, self._checked = False, frozenset()
            if self._kernels and not self._kernels.in_place():
                self.release()
            elif self._kernels:
                self._kernels.frozen, self._kernels.stale = self._frozen, True

    def release(self) -> None:
        """Let go of the weights, and of the graphs that hold their addresses."""
        with self._lock:
            if self._kernels and not platforms.is_capturing(self._kernels.device):
                platforms.synchronize(self._kernels.device)  # another stream may still read its vectors
            self._kernels, self._checked = None, frozenset()
            self._captured = {kernels for kernels in self._captured if kernels.in_place()}

    def encode(self, model: VisionModel, batch: Batch, inspect: Inspect | None = None) -> tuple[Tensor, Tensor]:
        """The last hidden state and the concatenated embeddings.

        A walk over the module tree takes a good part of a small pass, and nearly always finds what the last one did. So
        the kernels that served the last call launch first, and the walk runs while the device works. If it finds a
        change, their result is dropped.
        """
        sizes = [chunk.size for _, chunk in chunks(batch, self.options.token_budget, model.config)]
        early, result = self._kernels, None
        if early and self._may_launch_early(early, batch.pixels, sizes):
            with platforms.on_device(early.device):
                result = early.encode(batch)
        backend = self.choose(model, [batch.pixels], sizes, inspect)
        if result and backend is early:
            return result
        del early, result
        config, like = model.config, model.pos_embed.weight
        if like.is_meta:
            raise CheckpointError("the tower is on the meta device: its weights have not been loaded")
        if not sizes:
            return like.new_empty((0, config.hidden_size)), like.new_empty((0, config.concatenated_size))
        with platforms.on_device(like.device):
            return backend.encode(batch)

    def choose(
        self,
        model: VisionModel,
        forms: Collection[Pixels] = (),
        sizes: Collection[int] = (),
        inspect: Inspect | None = None,
    ) -> "KernelBackend | TorchBackend":
        """What serves pixels of these forms in passes of these sizes; by default, whatever has been checked already.

        `inspect` replaces the walk over the model's own tree, and may raise.
        """
        checked, self._checked = self._checked, frozenset()
        tree = inspect() if inspect else None
        like, options = model.pos_embed.weight, self.options
        device = like.device
        if reason := self._unsupported(model):
            self.release()
            return TorchBackend(model, options, reason)
        tree = tree or (self._tree_is_current and self._tree) or inspect_tree(model, CONTAINERS)
        with self._lock:
            if not self._tree or tree.fingerprint != self._tree.fingerprint:
                self.release()
                checked = frozenset()
            self._tree, self._tree_is_current = tree, self._frozen
        if tree.fallback_reason:
            return TorchBackend(model, options, tree.fallback_reason, yields=True)
        if platforms.needs_gradients(*(form.data for form in forms), trainable=tree.trainable):
            return TorchBackend(model, options, "gradients are needed", yields=True)

        target = platforms.target_of(device)
        paths = _paths(target, forms, sizes) or checked or _paths(target, [Pixels.form()], [1])
        with platforms.on_device(device):
            family, reason = self._first_use.choose(like, paths, functools.partial(self._check, model), options.backend)
            if family is None:
                self.release()
                return TorchBackend(model, options, reason)
            with self._lock:
                kernels = self._kernels
                if not kernels or kernels.family != family:
                    kernels, checked = self._bind(model, family, target), frozenset()
                kernels.fallback_reason, self._checked = reason, checked | paths
                if platforms.is_capturing(device):
                    self._captured.add(kernels)
        return kernels

    def fallback_reason(self, model: VisionModel, inspect: Inspect | None = None) -> str | None:
        """Why PyTorch serves a call made now, or None if the kernels do."""
        backend = self.choose(model, inspect=inspect)
        return backend.fallback_reason if isinstance(backend, TorchBackend) else None

    @torch.no_grad()
    def warmup(self, model: VisionModel, forms: list[Pixels]) -> None:
        config, device, rows = model.config, model.pos_embed.weight.device, [1]
        if first_use.needs_check(device) and not self._unsupported(model):
            from fusedvit.vit.graphs import BUCKETS

            classes = configs.size_classes(platforms.target_of(device).arch)
            if self.choose(model, forms, classes).name == "triton":  # compiles for every size at once
                rows = sorted(BUCKETS, reverse=True)  # the smaller graphs then fit in the largest one's memory
        for form in forms:
            for count in rows:
                self.encode(model, sample(config, form, [(-(-count // 8), min(count, 8))], device))

    def _unsupported(self, model: VisionModel) -> str | None:
        like = model.pos_embed.weight
        if like.is_meta:
            return "no weights"
        return platforms.fallback_reason(self.options.backend, like.device, like.dtype, model.config.head_size)

    def _may_launch_early(self, kernels: "KernelBackend", pixels: Pixels, sizes: list[int]) -> bool:
        return (
            bool(sizes and self._tree)
            and _paths(kernels.target, [pixels], sizes) <= self._checked
            and not platforms.needs_gradients(pixels.data, trainable=bool(self._tree and self._tree.trainable))
            and not platforms.is_capturing(kernels.device)
            and (self._frozen or kernels.in_place())
        )

    def _check(self, model: VisionModel, family: str, paths: Collection) -> None:
        from fusedvit.vit import self_check

        self_check.check(model, self.options, family, list(paths))

    def _bind(self, model: VisionModel, family: str, target: platforms.Target) -> "KernelBackend":
        from fusedvit.vit.kernel_backend import KernelBackend

        if platforms.is_capturing(model.pos_embed.weight.device):
            raise BackendError("the weights have moved since the last call: call warmup() before capturing a graph")
        self.release()
        self._kernels = KernelBackend(model, self.options, family, target, frozen=self._frozen)
        return self._kernels


def _paths(target: platforms.Target, forms: Iterable[Pixels], sizes: Collection[int]) -> frozenset[Path]:
    classes = {configs.size_class(target.arch, tokens) for tokens in sizes}
    return frozenset(Path(form.are_frames, form.normalization is not None, size) for form in forms for size in classes)
