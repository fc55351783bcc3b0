"""Loading holds the tower and one tensor, not the shards."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fusedvit.loader import meta_parameters
from fusedvit.loader.files import UNMAPPED
from fusedvit.vit.synthetic import TOWERS
from fusedvit.vit.tower import Tower
from tests.loader.checkpoints import model_config, prefixed, write_sharded

MEASURE = """
import json, re, sys
import fusedvit

def status(field):
    return 1024 * int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

before = status("VmRSS")
encoder = fusedvit.load(sys.argv[1], "cpu", sys.argv[2])
size = sum(weight.nbytes for weight in encoder.parameters())
print(json.dumps({"tower": size, "peak": status("VmHWM") - before, "compiler": "torch._dynamo" in sys.modules}))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.skipif(not UNMAPPED, reason="safetensors before 0.8 maps its files")
@pytest.mark.parametrize(
    ("tower", "dtype"),
    [
        ("0.8b", "bfloat16"),
        pytest.param("8b", "bfloat16", marks=pytest.mark.slow),
        pytest.param("8b", "float32", marks=pytest.mark.slow),
    ],
)
def test_loading_from_shards_peaks_near_the_towers_size(tower, dtype, tmp_path):
    with meta_parameters():
        shapes = {name: weight.shape for name, weight in Tower(TOWERS[tower]).named_parameters()}
    weights = prefixed({name: torch.ones(shape, dtype=torch.bfloat16) for name, shape in shapes.items()})
    weights["model.language_model.layers.0.weight"] = torch.ones(
        sum(map(torch.numel, weights.values())) // 2, dtype=torch.bfloat16
    )
    write_sharded(tmp_path, weights, model_config(config=TOWERS[tower]))
    del weights

    command = [sys.executable, "-c", MEASURE, str(tmp_path), dtype]
    found = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    for shard in tmp_path.glob("*.safetensors"):
        shard.unlink()
    print(f"{tower} {dtype}: tower {found['tower'] / 1e6:.0f} MB, peak {found['peak'] / 1e6:.0f} MB")
    assert found["tower"] <= found["peak"] < 1.2 * found["tower"]
    assert not found["compiler"]
