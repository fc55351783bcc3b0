"""The gate on compiled code. It needs no GPU; compiling runs in its own process, without the interpreter."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from bench import sass
from fusedvit import BackendError
from fusedvit.kernels import tiles

CHECKOUT = Path(__file__).parents[2]
slow = pytest.mark.slow


def compiled(*arguments):
    command = [sys.executable, CHECKOUT / "bench/compile.py", "--json", *arguments]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.parametrize(
    ("tower", "dtype"),
    [("8b", "bfloat16"), pytest.param("2b", "bfloat16", marks=slow), pytest.param("8b", "float16", marks=slow)],
)
def test_hopper_defaults_are_clean(tower, dtype):
    codes = compiled("--all", "--arch=90", f"--tower={tower}", f"--dtype={dtype}")
    assert {name: code["faults"] for name, code in codes.items() if code["faults"]} == {}
    for code in codes.values():
        assert code["loop"].get("HGMMA") or code["kernel"] in ("locate_kernel", "work_list_kernel", "layer_norm_kernel")
    attention = codes["attention_kernel"]
    if dtype == "bfloat16" and not tiles.for_arch(90)["attention_72" if tower == "8b" else "attention_64"].measured:
        assert attention["per_exponential"] <= 4.6
        assert attention["ctas"] >= 2


def test_head_size_64_is_clean_on_hopper():
    (code,) = compiled("--tower=2b", "--only=attention").values()
    assert not code["faults"]
    assert code["loop"]["HGMMA"]


@pytest.mark.parametrize("arch", [80, *(pytest.param(arch, marks=slow) for arch in (86, 89, 100, 120))])
def test_every_kernel_compiles_and_fits(arch):
    codes = compiled("--all", f"--arch={arch}")
    assert len({code["kernel"] for code in codes.values()}) == 9
    assert all(code["ctas"] >= 1 for code in codes.values())


@slow
def test_fp32_compiles_and_fits_the_smallest_gpu():
    assert all(code["ctas"] >= 1 for code in compiled("--all", "--arch=86", "--dtype=float32", "--tower=toy").values())


def test_nothing_compiles_after_the_first_use_check():
    script = """
import dataclasses, numpy as np, torch
from bench import machine, ops
from fusedvit.kernels import tiles
from fusedvit.vit import fused, synthetic
from fusedvit.vit.model import VisionGraph

config, meta = dataclasses.replace(synthetic.TOWERS["toy"], depth=3), torch.device("meta")
with meta:
    graph = VisionGraph(config).bfloat16().requires_grad_(False)

def kernels(sizes, depth=None):
    batch = synthetic.sample(config, ops.PATCHES, sizes, meta)
    run = lambda: graph.run(fused.eager_ops(graph, batch, tiles.for_arch(90)), depth)
    return set(machine.compile_launches(run, 90))

warm = kernels(fused.CHECK_SIZES, 2) | kernels(fused.CHECK_SIZES[:1], 2)
chance = np.random.default_rng(0)
for sizes in [[(1, 1)], [(2, 2)], *(chance.integers(1, 25, (chance.integers(1, 5), 2)).tolist() for _ in range(50))]:
    assert kernels(sizes) <= warm, sizes
"""
    subprocess.run(["env", "TRITON_INTERPRET=0", sys.executable, "-c", script], cwd=CHECKOUT, check=True)


@pytest.mark.parametrize(("left", "races"), [("0x0", 0), ("0x1", 1)])
def test_overwriting_the_operand_of_a_wgmma_in_flight_is_noticed(left, races):
    listing = f"""
        /*0000*/ IADD3 R90, R1, R2, RZ ;
        /*0010*/ HGMMA.64x16x16.F32.BF16 R24, R88, gdesc[UR4], R24, gsb0 ;
        /*0020*/ WARPGROUP.DEPBAR.LE gsb0, {left} ;
        /*0030*/ @P0 BRA 0x0 ;
        /*0040*/ EXIT ;
    """
    assert sass.races(sass.parse(listing)) == races


def test_a_users_table_overrides_only_what_it_names(tmp_path, monkeypatch):
    own = tiles.Tile(64, 256, 64, measured="a card")
    (tmp_path / "tiles.json").write_text(tiles.dumps({"sm90": {"qkv": own}}))
    monkeypatch.setenv("FUSEDVIT_TILES", str(tmp_path / "tiles.json"))
    assert tiles.for_arch.__wrapped__(90) == tiles.read(tiles.TABLE)["portable"] | tiles.read(tiles.TABLE)["sm90"] | {
        "qkv": own
    }
    (tmp_path / "tiles.json").write_text("[]")
    with pytest.raises(BackendError, match="not a tile table"):
        tiles.for_arch.__wrapped__(90)
