"""Real-size towers with made-up weights, for checks and benchmarks that need no download."""

import torch
from torch import nn

from fusedvit.vit.config import VisionConfig

TOWERS = {
    "8b": VisionConfig(27, 1152, 4304, 16, 4096, (8, 16, 24)),
    "2b": VisionConfig(24, 1024, 4096, 16, 2048, (5, 11, 17)),
    "0.8b": VisionConfig(12, 768, 3072, 12, 1024),
    "toy": VisionConfig(2, 144, 208, 2, 96, (0,)),
}


@torch.no_grad()
def randomize(module: nn.Module, seed: int = 0) -> None:
    """Fill in weights that expose mistakes: scaled by fan-in, with random norms and biases.

    Under the usual initialisation, deleting rotary moves the output by less than bf16's rounding does.
    """
    generator = None
    for name, weight in sorted(module.named_parameters()):
        generator = generator or torch.Generator(weight.device).manual_seed(seed)
        noise = torch.randn(weight.shape, generator=generator, device=weight.device)
        if name.endswith("pos_embed.weight"):
            weight.copy_(0.5 * noise)
        elif weight.dim() > 1:
            weight.copy_(noise * weight[0].numel() ** -0.5)
        else:
            weight.copy_(0.2 * noise + name.endswith("weight"))
