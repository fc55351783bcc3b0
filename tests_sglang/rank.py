"""One of two ranks, which loads a model in every format and parallel mode. See `tests.hosts.ranks`."""

import os
import shutil
import sys
from pathlib import Path

import torch
from sglang.srt.configs.load_config import LoadFormat
from sglang.srt.disaggregation.encoder.server import MMEncoder
from sglang.srt.distributed import parallel_state
from sglang.srt.model_loader.loader import ShardedStateLoader
from sglang.srt.runtime_context import publish

from tests.hosts.ranks import Results
from tests_sglang.engine import arguments, build, configure, embed, load, start

os.environ["FUSEDVIT_BACKEND"] = "torch"  # the interpreter would take minutes over these cases
checkpoint, folder, rank = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
results = Results()
LOADED = ("auto", "safetensors", "pt", "npcache")


def run(mode):
    settings = {"rank": rank, "tp_size": 2, "mm_enable_dp_encoder": mode == "data"}
    sources = {"stock": load(checkpoint, stock=True, **settings), "ours": load(checkpoint, **settings)}
    expected = embed(sources["stock"])

    def add(case, model):
        results.add(f"{mode} {case}", model, None if case.endswith("built") else embed(model), expected)

    for name in LOADED:
        add(f"{name} loaded", load(checkpoint, name, **settings))
    assert embed(load(checkpoint, "dummy", **settings)).isfinite().all()
    for name in {member.value for member in LoadFormat} - {*LOADED, "presharded", "sharded_state"}:
        add(f"{name} built", build(checkpoint, name, **settings))

    load(checkpoint, "presharded", stock=True, **settings)  # its files must not be taken for ours
    for case in ("first", "second"):
        add(f"presharded {case}", load(checkpoint, "presharded", **settings))

    for origin, source in sources.items():
        saved = shutil.copytree(checkpoint, folder / f"{mode}{origin}{rank}", ignore=shutil.ignore_patterns("pre*ed"))
        ShardedStateLoader.save_model(source, str(saved))
        add(f"sharded_state from {origin}", load(saved, "sharded_state", **settings))

    peer = build(checkpoint, "remote_instance", **settings)  # the copy that it makes, without the transport
    for sent, received in zip(sources["ours"].parameters(), peer.parameters(), strict=True):
        received.data.copy_(sent)
    add("remote_instance peer", start(peer))
    return expected


publish(server_args := arguments(checkpoint, tp_size=2, encoder_only=True), role="encoder")
torch.cpu.set_device = lambda _: None
encoder = MMEncoder(server_args, dist_init_method=f"file://{folder}/store", rank=rank).model
results["encoder warm"] = encoder.visual._is_warm
encoded = embed(encoder)

run("weights")
expected = run("data")
results.add("encoder", encoder, encoded, expected)

parallel_state.destroy_model_parallel()
parallel_state.destroy_distributed_environment()
configure(checkpoint, rank, pp_size=2)
parallel_state.init_distributed_environment(2, rank, f"file://{folder}/stages", rank, "gloo")
parallel_state.initialize_model_parallel()
model = load(checkpoint, rank=rank, pp_size=2)
results.add("pipeline", model, None if rank else embed(model), expected)
results.write(folder, rank)
