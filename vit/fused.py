"""The graph on the Triton kernels: eager passes, replayed passes, and their self-check. Needs Triton to import."""

import torch
from torch import Tensor

from fusedvit.kernels import libraries, schedule, support
from fusedvit.kernels.fused import Buffers, FusedOps, attention_tile
from fusedvit.kernels.inputs import Pixels, Segments
from fusedvit.kernels.tiles import Tiles
from fusedvit.kernels.twins import TorchOps
from fusedvit.vit.config import VisionConfig
from fusedvit.vit.model import VisionGraph
from fusedvit.vit.plan import Batch, chunks
from fusedvit.vit.synthetic import sample

CHECK_SIZES = [(7, 9), (17, 15)]  # in output rows. The first alone takes the short tiles, both together the tall
_captured_plans: list[Tensor] = []


def outputs(graph: VisionGraph, tokens: int) -> tuple[Tensor, Tensor]:
    """Room for the last hidden state and the concatenated embeddings."""
    config, like = graph.config, graph.pos_embed.weight
    return like.new_empty((tokens, config.hidden_size)), like.new_empty(
        (tokens // config.window, config.concatenated_size)
    )


def stage(
    segments: Segments, capacity: schedule.Capacity, config: VisionConfig, tiles: Tiles, device: torch.device
) -> Tensor:
    """The plan on the host, ready for a copy that does not wait for the device."""
    rows = attention_tile(config.head_size, tiles).rows
    plan = torch.from_numpy(schedule.pack(segments, capacity, rows, config.patch_size))
    if device.type == "cuda":
        plan = plan.pin_memory()
    if support.is_capturing(device):
        _captured_plans.append(plan)  # the caller's own graph will copy from it on every replay
    return plan


def eager_ops(
    graph: VisionGraph, batch: Batch, out: tuple[Tensor, Tensor], tiles: Tiles, attention: str = "triton"
) -> FusedOps:
    """Ops that write exactly this batch's rows to `out`."""
    config, device = graph.config, out[0].device
    capacity = schedule.Capacity.exact(batch.segments, attention_tile(config.head_size, tiles).rows)
    plan = stage(batch.segments, capacity, config, tiles, device).to(device, non_blocking=True)
    library = None
    if attention != "triton":
        attend = libraries.library(attention, device, out[0].dtype, config.head_size)
        library = attend, libraries.Bounds.of(batch.segments.bounds, device)
    return FusedOps(Buffers(capacity, plan, batch.pixels.to(device), *out), config.geometry, tiles, library)


def self_check(graph: VisionGraph, form: Pixels, tiles: Tiles, attention: str) -> None:
    """Run two blocks and the merger against their twins, on pixels of this form, with both heights of tile."""
    config = graph.config
    batch = sample(config, form, CHECK_SIZES, graph.pos_embed.weight.device)
    first = next(chunks(batch, 1, config))[1]
    hidden, merged = [], []
    for part in (batch, first):
        x, features = graph.run(eager_ops(graph, part, outputs(graph, part.tokens), tiles, attention), depth=2)
        hidden.append(x.x)
        merged.append(features[0])
    twin, features = graph.run(TorchOps(*batch, config.geometry, libraries.sdpa), depth=2)
    support.compare(hidden[0], twin)
    support.compare(merged[0], features[0])
    support.compare(hidden[1], twin[: first.tokens])
    support.compare(merged[1], features[0][: len(merged[1])])
