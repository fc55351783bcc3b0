"""The gate on compiled code. It needs no GPU; compiling runs in its own process, without the interpreter."""

import json
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.version import Version

from bench import sass
from fusedvit.kernels.configs import OPS
from fusedvit.vit.synthetic import TOWERS

CHECKOUT = Path(__file__).parents[2]
slow = pytest.mark.slow


def compiled(*arguments):
    command = [sys.executable, CHECKOUT / "bench/compile.py", "--json", *arguments]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


# Instructions in the hot loops that were timed on an H100, as Triton 3.6, 3.8 and 3.9 compile them.
RELEASE = sum(Version(version("triton")) >= Version(release) for release in ("3.7", "3.9"))
GEMM_LOOPS = {64: (46, 46, 50), 128: (58, 58, 62)}  # by a consumer's rows
ATTENTION_LOOPS = {  # by head size and overlap
    (72, False): (124, 121, 145),
    (72, True): (128, 127, 134),
    (64, True): (113, 137, 154),
}
WAIT, FREE, DRAIN = "SYNCS.PHASECHK*1", "SYNCS.ARRIVE*1", "WARPGROUP.DEPBAR*1"


def timed_loop(tile, head_size):
    """Its order of products, waits and turns, and its length."""
    fields = dict(re.findall(r"(\w+)=(\w+)", tile))
    if tile.startswith("HopperGemm"):
        rows = int(fields["consumer_rows"])
        return f"{WAIT} HGMMA.64x{fields['columns']}x16*{rows // 16} {DRAIN} {FREE}", GEMM_LOOPS[rows][RELEASE]
    products = "HGMMA.64x64x16*9 HGMMA.64x16x16*4" if head_size == 72 else "HGMMA.64x64x16*8 HGMMA.64x8x16*4"
    overlap = fields["overlap"] == "True"
    ending = f"{WAIT} {DRAIN} {FREE}" if overlap else f"{FREE} {WAIT}"
    return f"{products} BAR.ARV*1 {DRAIN} {ending}", ATTENTION_LOOPS[head_size, overlap][RELEASE]


def without_barriers(outline):
    """Triton's releases differ in how many barriers of their own they add."""
    return re.sub(r"BAR\.SYNC\*\d+ ?", "", outline)


@pytest.mark.parametrize(
    ("tower", "extent"),
    [("8b", "--only=attention"), pytest.param("8b", "--all", marks=slow), pytest.param("2b", "--all", marks=slow)],
)
def test_hopper_loops_are_those_that_were_timed(tower, extent):
    codes = compiled(extent, f"--tower={tower}")
    assert {name: code["faults"] for name, code in codes.items() if code["faults"]} == {}
    hopper = {name: code for name, code in codes.items() if code["tile"].startswith("Hopper")}
    assert {name.split(",")[0] for name in hopper} >= (set(OPS) if extent == "--all" else {"attention"})
    for name, code in hopper.items():
        outline, instructions = timed_loop(code["tile"], TOWERS[tower].head_size)
        assert without_barriers(code["outline"]) == outline, name
        scaling = 32 * ("varlen" in name)  # an FMA for each score
        assert sum(code["loop"].values()) <= 1.1 * instructions + scaling, name


@pytest.mark.parametrize(
    ("tower", "dtype"),
    [("8b", "bfloat16"), pytest.param("2b", "bfloat16", marks=slow), pytest.param("8b", "float16", marks=slow)],
)
def test_portable_tiles_are_clean_on_hopper(tower, dtype):
    codes = compiled("--all", "--family=portable", f"--tower={tower}", f"--dtype={dtype}")
    assert {name: code["faults"] for name, code in codes.items() if code["faults"]} == {}
    assert all(code["loop"].get("HGMMA") for name, code in codes.items() if name.split(",")[0] in OPS)
    if dtype == "bfloat16":
        assert codes["attention"]["per_exponential"] <= 4.6
        assert codes["attention"]["ctas"] >= 2


@pytest.mark.parametrize("arch", [80, *(pytest.param(arch, marks=slow) for arch in (86, 89, 100, 120))])
def test_every_kernel_compiles_and_fits(arch):
    codes = compiled("--all", f"--arch={arch}")
    assert {name.split(",")[0] for name in codes} >= set(OPS)
    assert all(code["ctas"] >= 1 for code in codes.values())


@slow
def test_fp32_compiles_and_fits_the_smallest_gpu():
    assert all(code["ctas"] >= 1 for code in compiled("--all", "--arch=86", "--dtype=float32", "--tower=toy").values())


def test_nothing_compiles_after_the_first_use_check():
    script = """
import numpy as np, torch
from bench import launches, machine
from fusedvit.kernels import configs
from fusedvit.vit import self_check, synthetic

backend = launches.absent(synthetic.TOWERS["toy"], torch.bfloat16, 90)

def kernels(sizes, tokens=None):
    batch = synthetic.sample(backend.config, launches.PATCHES, sizes, backend.device)
    tiles = backend.tiles(tokens or batch.tokens)
    return set(machine.compile_launches(lambda: launches.run(backend, batch, tiles), 90))

warm = set().union(*(kernels(self_check.SIZES, tokens) for tokens in configs.size_classes(90)))
chance = np.random.default_rng(0)
for sizes in [[(1, 1)], [(2, 2)], *(chance.integers(1, 35, (chance.integers(1, 5), 2)).tolist() for _ in range(50))]:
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
