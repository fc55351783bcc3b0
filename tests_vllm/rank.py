"""One of two tensor-parallel ranks: `python -m tests_vllm.rank CHECKPOINT FOLDER RANK` saves its embeddings."""

import sys

from safetensors.torch import save_file

from fusedvit.hosts.vllm import VisionTower
from tests_vllm.engine import configure, embed, join_group, load

if __name__ == "__main__":
    checkpoint, folder, rank = sys.argv[1:]
    configs = {
        mode: configure(checkpoint, tensor_parallel_size=2, mm_encoder_tp_mode=mode) for mode in ("weights", "data")
    }
    join_group(configs["weights"], f"{folder}/store", int(rank))
    models = {mode: load(config) for mode, config in configs.items()}
    assert all(isinstance(model.visual, VisionTower) for model in models.values())
    assert [model.use_data_parallel for model in models.values()] == [False, True]
    save_file({mode: embed(model) for mode, model in models.items()}, f"{folder}/{rank}.safetensors")
