"""Chooses the backend for each call and runs the batch on it, chunk by chunk."""

from dataclasses import dataclass

import torch

from fusedvit.kernels.libraries import library
from fusedvit.kernels.twins import TorchOps
from fusedvit.vit import plan


@dataclass(frozen=True)
class Options:
    backend: str = "auto"
    attention: str = "auto"
    token_budget: int = 32_768
    graphs: bool = True


class Runtime:
    def __init__(self, options):
        self.options = options

    def obstacle(self, graph, pixels=None):
        return "the kernels are not connected"

    def freeze(self): ...
    def weights_changed(self): ...
    def warmup(self, graph, normalization): ...

    def encode(self, graph, batch):
        config, like = graph.config, graph.pos_embed.weight
        hidden, embeds = [like.new_empty(0, config.hidden_size)], [like.new_empty(0, config.concatenated_size)]
        for _, (pixels, segments) in plan.chunks(batch, self.options.token_budget, config):
            attend = library("auto", like.device, like.dtype, config.head_size)
            x, features = graph.run(TorchOps(pixels, segments, config.geometry, attend))
            hidden.append(x)
            embeds.append(torch.cat(features, 1))
        return torch.cat(hidden), torch.cat(embeds)
