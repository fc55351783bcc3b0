"""The simulator must catch what it is there for: each test plants one mistake in a copy of the real kernels."""

import importlib
import re
import shutil
import sys
from pathlib import Path

import pytest

from fusedvit.kernels import fused, hopper
from fusedvit.kernels.configs import HopperAttention, HopperGemm
from tests import ptxsim
from tests.hopper import test_gemm
from tests.kernels import attending
from tests.ptxsim.parse import BUILDERS
from tests.support import DEVICE

pytestmark = pytest.mark.skipif(DEVICE.type == "cuda", reason="these kernels would hang a GPU")
slow = pytest.mark.slow


def attention():
    lengths = [200, 70]
    attending.assert_close(*attending.packed(*attending.draw(lengths, 2), lengths, HopperAttention(2, 2))[:2])


def gemm():
    test_gemm.run("2b", "fc2", HopperGemm(2, 64, 3, relay=6))


def mistake(name, file, right, wrong, run, fault, *marks):
    return pytest.param(file, right, wrong, run, fault, id=name, marks=marks)


MISTAKES = [
    mistake("a missing first turn", "attention", "primitives.give_turn(0)", "pass", attention, "deadlocks"),
    mistake("a missing fence", "attention_consumer", "    fence_async_shared()\n", "", attention, "no fence"),
    mistake("a wrong byte count", "attention", "2 * BLOCK_BYTES", "3 * BLOCK_BYTES", attention, "deadlocks", slow),
    mistake("an exit with a store in flight", "attention", "    tma.store_wait(0)\n", "", attention, "in flight", slow),
    mistake(
        "a missing wait", "attention_consumer", "    mbarrier.wait(q_full.index(q_stage), q_phase)\n", "", attention,
        "still filling|copy", slow,
    ),
    mistake(
        "a store past its tensor", "attention_consumer", "P.head_size + 64", "P.head_size + 2048", attention,
        "past a tensor|in no tensor", slow,
    ),
    mistake(
        "a stage released early", "gemm", "used), pred=step > begin)", "stage), pred=step < end - 1)", gemm,
        "changed while|deadlocks", slow,
    ),
    mistake("a loop variable not carried", "gemm", "            used = stage\n", "", gemm, "deadlocks|arrivals", slow),
    mistake("a buffer reused early", "gemm_epilogues", "store_wait(1)", "store_wait(2)", gemm, "changed while", slow),
    mistake("a relay from the wrong program", "relay", "program_id(0) - 1", "program_id(0) + 1", gemm, "spins", slow),
]  # fmt: skip


@pytest.mark.parametrize(("file", "right", "wrong", "run", "fault"), MISTAKES)
def test_a_planted_mistake_is_caught(file, right, wrong, run, fault, reseed, tmp_path, monkeypatch):
    package = re.sub(r"\W", "_", f"planted_{tmp_path.name}")
    copy = shutil.copytree(Path(hopper.__file__).parent, tmp_path / package)
    for path in copy.glob("*.py"):
        source = path.read_text().replace(hopper.__name__, package)
        if path.stem == file:
            assert source.count(right) == 1
            source = source.replace(right, wrong)
        path.write_text(source)
    if "fence" in right:  # Triton 3.9 puts the fence back, so it is also taken out of the PTX
        monkeypatch.setitem(BUILDERS, "fence.proxy.async", BUILDERS["fence"])
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    kernels = [importlib.import_module(f"{package}.{name}") for name in ("gemm", "attention")]
    for module in (fused, attending):
        monkeypatch.setattr(module, "kernels_for", lambda _: kernels)

    def under_several_seeds():
        for seed in range(4):
            reseed(seed)
            run()

    with pytest.raises(ptxsim.Fault, match=fault):
        under_several_seeds()


@slow
@pytest.mark.parametrize("run", [attention, gemm])
def test_without_a_mistake_these_cases_pass(run):
    run()
