"""Chooses the backend for each call, and runs the batch on it chunk by chunk."""

import threading
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from fusedvit.errors import BackendError, CheckpointError, InputError
from fusedvit.kernels import libraries, support, tiles
from fusedvit.kernels.inputs import Pixels
from fusedvit.kernels.twins import TorchOps
from fusedvit.vit import model
from fusedvit.vit.model import VisionGraph
from fusedvit.vit.plan import MAX_PATCHES, Batch, chunks
from fusedvit.vit.survey import Survey, survey
from fusedvit.vit.synthetic import sample

if TYPE_CHECKING:
    from fusedvit.vit.replay import CudaGraphs, Replayer

CONTAINERS = frozenset({nn.ModuleList, model.PatchEmbed, model.Block, model.Attention, model.MLP, model.Merger})


@dataclass(frozen=True)
class Options:
    backend: str = "auto"
    """"triton", "torch", or "auto": the kernels on a GPU that passes their check, else PyTorch."""
    attention: str = "auto"
    """"triton", "flash3", "flash2", "sdpa", or "auto": our kernel, or on PyTorch the fastest library present."""
    token_budget: int = 32_768
    """Patches in one pass. A longer image or frame gets a pass of its own."""
    graphs: bool = True
    """Replay small batches as CUDA graphs."""

    def __post_init__(self) -> None:
        support.check_choice("backend", self.backend, support.BACKENDS)
        support.check_choice("attention", self.attention, ("auto", "triton", *libraries.LIBRARIES))
        if type(self.token_budget) is not int or not 0 < self.token_budget <= MAX_PATCHES:
            raise InputError(f"token_budget must be an integer from 1 to {MAX_PATCHES}, not {self.token_budget!r}")

    @property
    def fused_attention(self) -> str:
        """What serves attention between the kernels."""
        return "triton" if self.attention == "auto" else self.attention


def recorder_for(device: torch.device) -> "CudaGraphs | None":
    """What captures launches on this device, if anything can."""
    from fusedvit.vit.replay import CudaGraphs

    return CudaGraphs() if device.type == "cuda" and not support.interpreted() else None


class Runtime:
    """A tower's state between calls. None of it is derived from the values of weights, and a copy starts without it."""

    def __init__(self, options: Options, frozen: bool = False) -> None:
        self.options = options
        self._frozen = frozen
        self._survey: Survey | None = None
        self._verdicts = support.Verdicts()
        self._replayer: tuple[tuple, Replayer | None] | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple:
        return Runtime, (self.options, self._frozen)

    def freeze(self) -> None:
        self._frozen, self._survey = True, None

    def weights_changed(self) -> None:
        """Parameters or layers may have been replaced."""
        self._survey = None

    def weights_moved(self) -> None:
        """The graphs are of no more use, and should not hold the old device's memory."""
        self._survey = self._replayer = None

    def obstacle(self, graph: VisionGraph, pixels: Pixels | None = None) -> str | None:
        """Why PyTorch serves a call with such pixels, or None if the kernels do."""
        with support.on_device(graph.pos_embed.weight.device):
            return self._choose(graph, pixels or Pixels.form())[0]

    def encode(self, graph: VisionGraph, batch: Batch) -> tuple[Tensor, Tensor]:
        """The last hidden state and the concatenated embeddings."""
        config, like = graph.config, graph.pos_embed.weight
        if like.is_meta:
            raise CheckpointError("the tower is on the meta device: its weights have not been loaded")
        if not len(batch.segments):
            return like.new_empty((0, config.hidden_size)), like.new_empty((0, config.concatenated_size))
        with support.on_device(like.device):
            obstacle, fingerprint = self._choose(graph, batch.pixels)
            if obstacle and self.options.attention == "triton":
                raise BackendError(f'attention="triton" needs the Triton backend, but {obstacle}')
            return self._on_torch(graph, batch) if obstacle else self._on_kernels(graph, batch, fingerprint)

    @torch.no_grad()
    def warmup(self, graph: VisionGraph, forms: list[Pixels]) -> None:
        config, device = graph.config, graph.pos_embed.weight.device
        for form in forms:
            # Sizes in output rows. The first-use check compiles both heights of tile; these fill every graph's bucket.
            sizes = [(1, 1)]
            if device.type == "cuda" and not self.obstacle(graph, form):
                from fusedvit.vit.replay import BUCKETS

                sizes = [(rows // 8, 8) for rows in BUCKETS]
            for size in sizes:
                self.encode(graph, sample(config, form, [size], device))

    def _choose(self, graph: VisionGraph, pixels: Pixels) -> tuple[str | None, tuple]:
        """The obstacle to the kernels, if any; and else the weights' fingerprint."""
        like, backend = graph.pos_embed.weight, self.options.backend
        if obstacle := support.obstacle(backend, like.device, like.dtype, graph.config.head_size):
            return obstacle, ()
        state = self._survey or survey(graph, CONTAINERS)
        if self._frozen:
            self._survey = state
        if state.obstacle:
            return state.obstacle, ()
        if torch.is_grad_enabled() and (state.trainable or pixels.data.requires_grad):
            return "gradients are needed", ()
        path = (like.dtype, pixels.are_frames, pixels.normalization is None)
        obstacle = self._verdicts.failure(like.device, path, lambda: self._self_check(graph, pixels), backend)
        return obstacle, (like.device, like.dtype, state.fingerprint)

    @torch.no_grad()
    def _self_check(self, graph: VisionGraph, form: Pixels) -> None:
        from fusedvit.vit import fused

        like = graph.pos_embed.weight
        with torch.autocast(like.device.type, enabled=False):
            fused.self_check(graph, form, tiles.for_device(like.device, like.dtype), self.options.fused_attention)

    def _on_torch(self, graph: VisionGraph, batch: Batch) -> tuple[Tensor, Tensor]:
        config, like = graph.config, graph.pos_embed.weight
        attend = libraries.library(self.options.attention, like.device, like.dtype, config.head_size)
        hidden, embeds = [], []
        for _, (pixels, segments) in chunks(batch, self.options.token_budget, config):
            x, features = graph.run(TorchOps(pixels.to(like.device), segments, config.geometry, attend))
            hidden.append(x)
            embeds.append(torch.cat(features, dim=1))
        return (hidden[0], embeds[0]) if len(hidden) == 1 else (torch.cat(hidden), torch.cat(embeds))

    @torch.no_grad()
    def _on_kernels(self, graph: VisionGraph, batch: Batch, fingerprint: tuple) -> tuple[Tensor, Tensor]:
        from fusedvit.vit import fused

        config, attention = graph.config, self.options.fused_attention
        hidden, embeds = fused.outputs(graph, batch.tokens)
        table = tiles.for_device(hidden.device, hidden.dtype)
        replayer = (
            self._replayer_for(graph, fingerprint, table) if self.options.graphs and attention == "triton" else None
        )
        for first, chunk in chunks(batch, self.options.token_budget, config):
            last = first + chunk.tokens
            out = hidden[first:last], embeds[first // config.window : last // config.window]
            if not (replayer and replayer.run(graph, chunk, out)):
                graph.run(fused.eager_ops(graph, chunk, table, attention, out))
        return hidden, embeds

    def _replayer_for(self, graph: VisionGraph, fingerprint: tuple, table: tiles.Tiles) -> "Replayer | None":
        """Graphs hold the weights' addresses, so they go when those change."""
        from fusedvit.vit.replay import Replayer

        device = graph.pos_embed.weight.device
        if support.is_capturing(device):
            return None
        with self._lock:
            if self._replayer is None or self._replayer[0] != fingerprint:
                self._replayer, recorder = None, recorder_for(device)
                replayer = Replayer(graph, table, self.options.token_budget, recorder) if recorder else None
                self._replayer = fingerprint, replayer
            return self._replayer[1]
