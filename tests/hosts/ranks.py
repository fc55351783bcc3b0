"""Two ranks of an engine, as processes, and the weight files that its load formats read."""

import json
import subprocess
import sys

import torch
from safetensors.torch import load_file

from tests.support import worst_row


def run_two_ranks(module, checkpoint, folder):
    """Run `python -m MODULE CHECKPOINT FOLDER RANK` twice. Each rank writes what its `Results` hold."""
    weights = load_file(checkpoint / "model.safetensors")
    for name in ("model.pt", "pytorch_model.bin"):
        torch.save(weights, checkpoint / name)
    ranks = [subprocess.Popen([sys.executable, "-m", module, checkpoint, folder, rank]) for rank in "01"]
    try:
        assert [rank.wait(timeout=400) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in "01"]


class Results(dict):
    """Per case, whose tower served, and its distance from the engine's own under the default format."""

    def add(self, case, model, embeds, expected):
        is_ours = type(model.visual).__module__.startswith("fusedvit")
        self[case] = {"ours": is_ours, "error": None if embeds is None else worst_row(embeds, expected)}

    def write(self, folder, rank):
        (folder / f"{rank}.json").write_text(json.dumps(self))


def assert_as_documented(ranks, name, mode, documented):
    """Every case of the format had the documented tower and, unless it only built the model, the right embeddings."""
    for results in ranks:
        cases = {case: found for case, found in results.items() if case.startswith(f"{mode} {name} ")}
        assert cases
        for case, found in cases.items():
            assert found["ours"] == (case.endswith("from ours") if "saved" in documented else documented == "fusedvit")
            assert found["error"] is None if case.endswith("built") else found["error"] < 5e-5, case
