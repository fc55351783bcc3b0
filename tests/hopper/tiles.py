"""Every Hopper tile that the table can choose."""

import torch

from fusedvit.kernels import configs


def tiles_of(op, head_size):
    chosen = (
        configs.select(op, 90, torch.bfloat16, head_size, tokens, lambda _: True) for tokens in configs.size_classes(90)
    )
    tiles = list(dict.fromkeys(rule.tile for rule in chosen))
    assert {tile.family for tile in tiles} == {"hopper"}
    return tiles
