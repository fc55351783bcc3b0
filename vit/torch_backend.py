"""The model on PyTorch's own operators."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fusedvit.errors import BackendError
from fusedvit.kernels import libraries
from fusedvit.kernels.reference import ReferenceOps
from fusedvit.vit.model import VisionModel
from fusedvit.vit.options import Options
from fusedvit.vit.plan import Batch, chunks


@dataclass
class TorchBackend:
    model: VisionModel
    options: Options
    fallback_reason: str | None
    yields: bool = False
    """The kernels could run here, but not this call. No option forbids that."""
    name = "torch"

    def encode(self, batch: Batch) -> tuple[Tensor, Tensor]:
        config, like, attention = self.model.config, self.model.pos_embed.weight, self.options.attention
        if attention == "triton" and not self.yields:
            raise BackendError(f'attention="triton" needs the Triton backend, but {self.fallback_reason}')
        attend = libraries.library(attention.replace("triton", "auto"), like.device, like.dtype, config.head_size)
        hidden, embeds = [], []
        for _, (pixels, segments) in chunks(batch, self.options.token_budget, config):
            x, features = self.model.run(ReferenceOps(pixels.to(like.device), segments, config.geometry, attend))
            hidden.append(x)
            embeds.append(torch.cat(features, dim=1))
        return (hidden[0], embeds[0]) if len(hidden) == 1 else (torch.cat(hidden), torch.cat(embeds))

    def __str__(self) -> str:
        return f"torch, because {self.fallback_reason}"
