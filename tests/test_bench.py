"""The benchmark's own logic. `bench/gpu.sh --rehearse` runs the rest."""

import json
import os
import subprocess
import sys

import pytest
import torch

from bench import peers, report, run, sections
from fusedvit.kernels import libraries
from fusedvit.vit.synthetic import TOWERS
from tests.support import DEVICE, make_tower, random_pixels, worst_row

GRID = [[1, 4, 6], [2, 2, 2]]


@pytest.mark.parametrize(("workload", "tflop"), [("thumbnail", 0.79), ("page", 43.3), ("video", 28.6)])
def test_the_arithmetic_of_a_pass(workload, tflop):
    lengths = [height * width for frames, height, width in sections.workloads(0)[workload] for _ in range(frames)]
    assert sections.flops(TOWERS["8b"], lengths)["encoder"] / 1e12 == pytest.approx(tflop, rel=0.01)


def test_the_flash_peer_goes_through_stocks_varlen_branch(monkeypatch):
    from transformers import AttentionInterface

    calls = []
    monkeypatch.setattr(AttentionInterface, "_global_mapping", dict(AttentionInterface._global_mapping))
    monkeypatch.setattr(
        libraries, "_find", lambda *_: lambda *given: calls.append(given[3].runs) or libraries.sdpa(*given)
    )
    tower, pixels = make_tower(), random_pixels(GRID)
    features = peers.transformers_flash(tower)(pixels, torch.tensor(GRID, device=DEVICE)).call()
    assert calls == [[(1, 24), (2, 4)]] * 2
    assert worst_row(torch.cat(features, dim=1), tower(pixels, GRID).embeds) < 5e-5


def test_a_failing_peer_is_reported_and_the_rest_are_timed(monkeypatch):
    monkeypatch.setitem(peers.ENGINES, "tuned", lambda _: lambda *_: 1 / 0)
    monkeypatch.setitem(peers.ENGINES, "vllm", lambda _: __import__("no_such_engine"))
    engines = ["fusedvit", "tuned", "vllm", "transformers-sdpa"]
    (rows,) = sections.encoder(sections.Setup("toy", {"toy": GRID}, engines, "auto", DEVICE, torch.float32, 2, 0))
    assert [row.get("status", "timed").split(":")[0] for row in rows] == ["timed", "failed", "missing", "timed"]
    assert rows[0]["error"] < 5e-5
    assert rows[0]["rounds"] == rows[3]["rounds"] == 2


def made_up(workload, engine, milliseconds, error=1e-2):
    return {"tower": "8b", "workload": workload, "engine": engine, "median_ms": milliseconds, "error": error}


def test_targets_show_losses_and_a_wrong_result_fails_the_run():
    rows = [made_up("photo", "fusedvit", 10), made_up("photo", "tuned", 20), made_up("photo", "transformers-sdpa", 30)]
    rows += [made_up("page", "fusedvit", 10), made_up("page", "tuned", 9)]
    outcomes = [line.split("|")[3].strip() for line in report.targets({"rows": rows}).splitlines()[2:6]]
    assert outcomes == ["not measured", "1.34x, missed", "not measured", "0.90x, missed"]
    assert report.faults({"rows": rows}) == []
    rows[0]["error"] = float("nan")
    assert "WRONG on 8b photo" in report.faults({"rows": rows})[0]


def test_results_add_up_within_one_commit_only(tmp_path):
    path = tmp_path / "gpu.json"
    for commit, workload, expected in [("a", "photo", 1), ("a", "page", 2), ("a", "page", 2), ("b", "photo", 1)]:
        run.Results(path, {"commit": commit}).add("encoder", [made_up(workload, "fusedvit", 1)])
        assert len(json.loads(path.read_text())["rows"]) == expected


@pytest.mark.slow
def test_the_hosts_sections_run_on_the_stand_in_and_wait_for_it(tmp_path):
    from bench import stand_in

    options = ["--stand-in=2", "--towers=toy", "--workloads=thumbnail", "--rounds=1", "--seconds=0", "--files=40"]
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, run.__file__, *options, "--output", tmp_path / "result.json"]
    printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    result = json.loads((tmp_path / "result.json").read_text())
    assert "STAND-IN" in printed
    assert all(result[section] for section in run.OF_THE_HOST)
    page = next(row for row in result["launching"] if row["workload"] == "page")
    assert page["median_ms"] >= 2 * stand_in.pass_ms(TOWERS["toy"], [124 * 124])


def test_the_stand_in_plays_back_what_was_measured():
    from bench import stand_in

    assert stand_in.pass_ms(TOWERS["8b"], [784]) == pytest.approx(2.879, abs=1e-3)
    assert stand_in.pass_ms(TOWERS["8b"], [4096], "transformers-flash") == pytest.approx(28.544, abs=1e-3)
