"""The first-use check, and `fusedvit check`."""

import dataclasses

import pytest
import torch

from fusedvit import BackendError, check
from fusedvit.kernels import first_use, launch, platforms
from fusedvit.kernels.portable import attention, qkv
from fusedvit.vit import self_check
from fusedvit.vit.kernel_backend import KernelBackend
from tests.support import (
    DEVICE,
    TINY,
    assert_matches_stock,
    launches,
    make_tower,
)
from tests.vit.tiny import GRID, PIXELS

FAMILIES = len(platforms.target_of(DEVICE).families(torch.bfloat16))


@pytest.fixture
def checked(monkeypatch):
    """Treat the interpreter as a GPU: `auto` takes the kernels, and checks them first, at sizes that it can afford."""
    monkeypatch.setattr(platforms, "fallback_reason", lambda *_: None)
    monkeypatch.setattr(first_use, "needs_check", lambda _: True)
    monkeypatch.setattr(self_check, "SIZES", [(3, 6), (1, 1)])


def wrong_scale(monkeypatch):
    monkeypatch.setattr(qkv, "softmax_scale", lambda _: 3.0)
    return "differs from PyTorch"


def one_zeroed_row(monkeypatch):
    run = KernelBackend.run

    def spoiled(*arguments, **keywords):
        out = run(*arguments, **keywords)
        out[0][5] = 0
        return out

    monkeypatch.setattr(KernelBackend, "run", spoiled)
    return "differs from PyTorch"


def no_redo(monkeypatch):
    if DEVICE.type == "cuda":
        pytest.skip("changes a constant of compiled code")
    monkeypatch.setattr(attention, "_out_of_range", lambda *_: False)
    return "differs from PyTorch"


def no_compiler(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(launch.Launcher, "__call__", fail)
    return "C compiler"


def test_three_zeroed_rows_in_1272_fail():
    exact = torch.randn(1272, 64, generator=torch.Generator().manual_seed(0))
    first_use.compare(exact.bfloat16(), exact.bfloat16(), exact)
    with pytest.raises(BackendError, match="a row differs"):
        first_use.compare(exact.bfloat16().index_fill(0, torch.tensor([3, 500, 1271]), 0), exact.bfloat16(), exact)


@pytest.mark.usefixtures("checked")
def test_the_check_allows_for_the_dtypes_own_error():
    tower = make_tower(TINY, torch.bfloat16)
    tower.patch_embed.proj.bias += 100
    assert tower.backend == "triton"


@pytest.mark.usefixtures("checked")
def test_sound_kernels_are_checked_once():
    tower = make_tower(dataclasses.replace(TINY, depth=3), torch.bfloat16, graphs=False)
    with launches() as names:
        tower(PIXELS, GRID)
        tower(PIXELS, GRID)
    assert names.count("fc1") == 2 + 2 * 3  # the check takes two blocks, and leaves the tower whole
    assert names.count("embed") == 1 + 2


@pytest.mark.usefixtures("checked")
@pytest.mark.parametrize("fault", [wrong_scale, one_zeroed_row, no_redo, no_compiler])
def test_faulty_kernels_give_way_to_pytorch_or_raise(fault, monkeypatch, caplog):
    reason, tower = fault(monkeypatch), make_tower(TINY, torch.bfloat16)
    for _ in range(2):
        assert_matches_stock(tower, PIXELS, GRID)
    assert [reason in record.message for record in caplog.records if record.name == "fusedvit"] == [True] * FAMILIES
    with pytest.raises(BackendError, match=reason):
        make_tower(TINY, torch.bfloat16, backend="triton")(PIXELS, GRID)


@pytest.mark.usefixtures("checked")
def test_a_callers_capture_never_records_kernels_that_failed_or_were_not_checked(monkeypatch):
    sound, unchecked, faulty = (make_tower(TINY, torch.bfloat16) for _ in range(3))
    assert sound.backend == "triton"
    wrong_scale(monkeypatch)
    assert faulty.backend == "torch"
    monkeypatch.setattr(platforms, "is_capturing", lambda _: True)
    assert [tower.backend for tower in (sound, unchecked, faulty)] == ["triton", "torch", "torch"]


def test_check_reports_the_path_and_notices_a_wrong_one(monkeypatch):
    assert "torch, because" in str(check.check(device="cpu"))
    report = check.check(dtype="bfloat16", backend="triton")
    assert report.ok
    assert report.path.startswith("triton, hopper family" if FAMILIES == 2 else "triton, portable family")
    assert 1e-3 < report.error < 2e-2
    assert not dataclasses.replace(report, error=2 * report.pytorch_error).ok
    assert not dataclasses.replace(report, error=float("nan")).ok
