"""Real-size towers, and made-up weights and pixels, for checks and benchmarks that need no download."""

import torch
from torch import nn

from fusedvit.kernels.inputs import Pixels, Segments
from fusedvit.vit.config import VisionConfig
from fusedvit.vit.plan import Batch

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


def sample(config: VisionConfig, form: Pixels, sizes: list[tuple[int, int]], device: torch.device) -> Batch:
    """Random pixels in the same form as `form`, for items of these sizes in output rows."""
    height, width = ([rows * config.spatial_merge_size for rows in side] for side in zip(*sizes, strict=True))
    segments = Segments(height, width, [config.temporal_patch_size] * len(sizes))
    shape = (segments.cu_seqlens[-1], config.patch_width)
    generator = torch.Generator().manual_seed(0)
    data = torch.randint(256, shape, generator=generator, dtype=torch.uint8, device="cpu").to(device)
    if form.normalization is None:
        data = data / 127.5 - 1
    return Batch(Pixels(data.flatten() if form.are_frames else data, form.normalization), segments)
