"""The model on one family of kernels, bound to its weights' addresses. Needs Triton to import."""

import functools

import torch
from torch import Tensor

from fusedvit.kernels import configs, libraries, platforms, schedule
from fusedvit.kernels.configs import Tiles
from fusedvit.kernels.fold import Fold
from fusedvit.kernels.fused import FusedPass
from fusedvit.kernels.inputs import Segments
from fusedvit.kernels.platforms import HOPPER, Target
from fusedvit.kernels.steps import dense
from fusedvit.kernels.workspace import Buffers
from fusedvit.vit import graphs
from fusedvit.vit.model import VisionModel
from fusedvit.vit.options import Options
from fusedvit.vit.plan import Batch, chunks
from fusedvit.vit.trace import Tracer


class KernelBackend:
    """Every call redoes what is derived from the weights' values. If `frozen`, only a call that finds it `stale`."""

    name = "triton"

    def __init__(
        self, model: VisionModel, options: Options, family: str, target: Target, *, frozen: bool = False
    ) -> None:
        like = model.pos_embed.weight
        self.config, self.geometry, self.device, self.dtype = (
            model.config,
            model.config.geometry,
            like.device,
            like.dtype,
        )
        self.family, self.target, self.frozen, self.stale = family, target, frozen, True
        self.fallback_reason: str | None = None
        self._options, self._weights = options, list(model.parameters())
        self._addresses = list(map(Tensor.data_ptr, self._weights))
        with torch.inference_mode(False), torch.no_grad():  # later calls write to these, in either mode
            traced = Tracer(model)
            self._copies, self._fold = traced.copies, Fold(traced.steps, self.geometry, like)
        self.steps = self._fold.steps
        self._library = None
        if options.attention in libraries.LIBRARIES:
            self._library = libraries.library(options.attention, self.device, self.dtype, self.config.head_size)
        self._specs = {step.spec for step in self.steps}
        self._tiles = {size: self._select(size) for size in configs.size_classes(target.arch)}
        replays = options.graphs and not self._library
        self.graph_cache = graphs.GraphCache(options.token_budget, self.config.window) if replays else None
        self._captured_plans: dict[bytes, Tensor] = {}

    def in_place(self) -> bool:
        """Whether every weight's memory is still where it was, so that a launch is at least safe."""
        return list(map(Tensor.data_ptr, self._weights)) == self._addresses

    def tiles(self, tokens: int) -> Tiles:
        return self._tiles[configs.size_class(self.target.arch, tokens)]

    def encode(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The last hidden state and the concatenated embeddings."""
        capturing = platforms.is_capturing(self.device)
        if self.stale or capturing:  # first, so that the device works while the host makes the plan
            self.refresh()
            if self.frozen and not capturing:
                platforms.synchronize(self.device)  # other streams will read these vectors too
                self.stale = False
        cache, window = None if capturing else self.graph_cache, self.config.window
        if batch.tokens <= self._options.token_budget:
            return (cache and cache.replay(self, batch)) or self.run(batch)
        hidden, embeds = self.outputs(batch.tokens)
        for first, chunk in chunks(batch, self._options.token_budget, self.config):
            out = hidden[first : first + chunk.tokens], embeds[first // window : (first + chunk.tokens) // window]
            if not (cache and cache.replay(self, chunk, out)):
                self.run(chunk, out)
        return hidden, embeds

    def refresh(self) -> None:
        for copy, weight in self._copies:
            copy.copy_(weight.detach())
        self._fold()

    def run(
        self, batch: Batch, out: tuple[Tensor, Tensor] | None = None, tiles: Tiles | None = None
    ) -> tuple[Tensor, Tensor]:
        """One pass without a graph, after `refresh`."""
        out = out or self.outputs(batch.tokens)
        self.start(batch, tiles or self.tiles(batch.size), out).run(self.steps)
        return out

    def start(self, batch: Batch, tiles: Tiles, out: tuple[Tensor, Tensor]) -> FusedPass:
        """A pass that writes exactly this batch's rows."""
        capacity = schedule.Capacity(batch.tokens, len(batch.segments), tiles["attention"].rows)
        plan = self.plan(batch.segments, capacity).to(self.device, non_blocking=True)
        pixels = batch.pixels.to(self.device, self.dtype)
        buffers, library = Buffers(capacity, plan, pixels._replace(data=dense(pixels.data)), *out), None
        if self._library:
            seqlens = libraries.SeqLens.of(batch.segments.cu_seqlens, self.device)
            library = functools.partial(self._library, seqlens=seqlens)  # type: ignore[call-arg]
        return FusedPass(self.steps, buffers, self.geometry, tiles, self.target.sms, library)

    def outputs(self, tokens: int) -> tuple[Tensor, Tensor]:
        config, empty = self.config, functools.partial(torch.empty, dtype=self.dtype, device=self.device)
        return empty(tokens, config.hidden_size), empty(tokens // config.window, config.concatenated_size)

    def plan(self, segments: Segments, capacity: schedule.Capacity) -> Tensor:
        """On the host, ready for an upload that does not wait for the device."""
        packed = schedule.pack(segments, capacity, self.geometry.patch_size)
        plan = torch.frombuffer(packed, dtype=torch.int32)
        plan = plan.pin_memory() if self.device.type == "cuda" else plan
        if platforms.is_capturing(self.device):  # the caller's own graph will copy from it on every replay
            return self._captured_plans.setdefault(bytes(packed), plan)
        return plan

    def can_take(self, op: str, tile: configs.Tile) -> bool:
        if tile.family != HOPPER:
            return True
        if self.family != HOPPER or (self._library and op in ("qkv", "attention")):
            return False
        return all(configs.hopper_serves(spec, tile, *self.geometry[:2]) for spec in self._specs if spec.op == op)

    def _rules(self, tokens: int) -> dict[str, configs.Rule]:
        shape = self.target.arch, self.dtype, self.geometry.head_size, tokens
        return {op: configs.select(op, *shape, functools.partial(self.can_take, op)) for op in configs.OPS}

    def _select(self, tokens: int) -> Tiles:
        return {op: rule.tile for op, rule in self._rules(tokens).items()}

    def __str__(self) -> str:
        if self.target.interpreted:
            return "triton, portable family, in the interpreter"
        rules = [rule for size in self._tiles for rule in self._rules(size).items()]
        used = {op: None for op, rule in rules if rule.tile.family == HOPPER}
        family = f"hopper family for {', '.join(used)}" if used else "portable family"
        cards = {rule.measured for _, rule in rules if rule.measured}
        tuned = f"tiles measured on {', '.join(sorted(cards))}" if cards else "tiles not measured on a GPU"
        return f"triton, {family}; {tuned}" + (f"; {self.fallback_reason}" if self.fallback_reason else "")
