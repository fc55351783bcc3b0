"""The vision encoder of Qwen3-VL and Qwen3.5 on fused Triton kernels."""

from fusedvit.corpus.embeddings import read_embeddings, read_for_vllm, read_metadata, write_embeddings
from fusedvit.encoder import Encoder, load
from fusedvit.errors import BackendError, CheckpointError, FusedVitError, InputError
from fusedvit.hosts.generation import inputs_for_transformers
from fusedvit.hosts.transformers import accelerate, restore
from fusedvit.kernels.inputs import Normalization
from fusedvit.kernels.varlen import varlen_attention
from fusedvit.vit.config import VisionConfig
from fusedvit.vit.output import VisionOutput

__version__ = "0.2.1"
__all__ = [
    "BackendError",
    "CheckpointError",
    "Encoder",
    "FusedVitError",
    "InputError",
    "Normalization",
    "VisionConfig",
    "VisionOutput",
    "accelerate",
    "inputs_for_transformers",
    "load",
    "read_embeddings",
    "read_for_vllm",
    "read_metadata",
    "restore",
    "varlen_attention",
    "write_embeddings",
]
