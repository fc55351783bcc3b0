"""The processor's resize: antialiased, uint8 in and out."""

import numpy as np
import torch
import torch.nn.functional as F


def resize(pixels: np.ndarray, out: np.ndarray, mode: str) -> None:
    """Both are `[height, width, 3]`, which is the layout of PyTorch's vectorised kernel."""
    if pixels.shape != out.shape:
        frame = torch.from_numpy(np.require(pixels, requirements=["C", "W"]))[None].permute(0, 3, 1, 2)
        pixels = F.interpolate(frame, out.shape[:2], mode=mode, antialias=True)[0].permute(1, 2, 0).numpy()
    out[...] = pixels
