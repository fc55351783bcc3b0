"""The product's own launches, taken apart: whole passes to compile, and single ops to time."""

import functools
from collections.abc import Callable

import torch

from fusedvit.kernels import libraries, tiles, varlen
from fusedvit.kernels.inputs import Normalization, Pixels
from fusedvit.vit import fused
from fusedvit.vit.config import VisionConfig
from fusedvit.vit.model import VisionGraph
from fusedvit.vit.synthetic import sample

HALF = Normalization((127.5,) * 3, (127.5,) * 3)
PATCHES, BYTE_PATCHES, FRAMES = Pixels.form(), Pixels.form(HALF), Pixels.form(HALF, frames=True)


def passes(config: VisionConfig, dtype: torch.dtype, table: tiles.Tiles) -> dict[str, Callable[[], object]]:
    """Calls that launch what the product launches, on tensors without storage. The default pass comes first."""
    meta = torch.device("meta")
    with meta:
        graph = VisionGraph(config).to(dtype).requires_grad_(False)

    def forward(form: Pixels, side: int) -> None:
        batch = sample(config, form, [(side, side)], meta)
        graph.run(fused.eager_ops(graph, batch, fused.outputs(graph, batch.tokens), table))

    def attention() -> None:
        q = torch.empty(4096, config.num_heads, config.head_size, dtype=dtype, device=meta)
        varlen.attend(q, q, q, libraries.Bounds(torch.tensor([0, 4096]), 4096, meta), table)

    return {
        "": functools.partial(forward, PATCHES, 32),
        " (short)": functools.partial(forward, PATCHES, 14),
        " (frames)": functools.partial(forward, FRAMES, 32),
        " (uint8 patches)": functools.partial(forward, BYTE_PATCHES, 32),
        " (varlen)": attention,
    }
