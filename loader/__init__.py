"""Checkpoint to module graph: the architecture registry, tensor names, shards and the hub."""

from fusedvit.loader.checkpoint import Checkpoint
from fusedvit.loader.names import RENAMES, tower_name
from fusedvit.loader.registry import ARCHITECTURES, Architecture, architecture, vision_config
from fusedvit.loader.save import save_checkpoint
from fusedvit.loader.weights import Pairs, load_weights, meta_parameters

__all__ = [
    "ARCHITECTURES",
    "RENAMES",
    "Architecture",
    "Checkpoint",
    "Pairs",
    "architecture",
    "load_weights",
    "meta_parameters",
    "save_checkpoint",
    "tower_name",
    "vision_config",
]
