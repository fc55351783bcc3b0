"""Tests against a real cluster. test_ray.py runs them in a network namespace, and they refuse to run outside one."""

import os
import re
import secrets
import socket
import subprocess
import sys
import tempfile
import time

import psutil
import pytest

from tests.corpus.tools import CHECKOUT, COMMAND, PYTHON, contents, counts, picture, pictures
from tests.media.test_shards import png, tar

if [name for _, name in socket.if_nameindex()] != ["lo"]:
    pytest.skip("Ray may start only where loopback is the sole network interface", allow_module_level=True)

ADDRESS = "127.0.0.1:6390"
STAND_IN = [*PYTHON, "-m", "tests.corpus.ray_stand_in"]


@pytest.fixture(scope="module", autouse=True)
def environment():
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short, pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_TMPDIR", short)  # socket paths end at 107 bytes
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_worker_niceness", "0")  # or tests that run beside these starve the workers
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
        patch.setenv("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
        patch.setenv("PYTHONPATH", str(CHECKOUT))
        patch.delenv("RAY_ADDRESS", raising=False)
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)  # the node declares a GPU, which it need not have
        yield


@pytest.fixture(scope="module")
def cluster():
    options = "--head --port=6390 --num-cpus=2 --num-gpus=1 --include-dashboard=false --object-store-memory=100000000"
    subprocess.run([sys.executable, "-m", "ray.scripts.scripts", "start", *options.split()], check=True)


def start(*arguments, command=COMMAND, **options):
    command = [*command, "encode", *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def finish(process):
    stdout, stderr = process.communicate(timeout=300)
    print(stdout, stderr)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def processes(title):
    """Among the namespace's own processes, the only ones that can be seen here."""
    return [found for found in psutil.process_iter(["cmdline"]) if title in "".join((found.info["cmdline"] or [])[:1])]


@pytest.mark.parametrize("address", ["auto", ADDRESS])
def test_without_a_cluster_the_command_gives_up_and_starts_none(tmp_path, model, out, address):
    run = finish(start(picture(tmp_path / "a.png"), "--model", model, "-o", out, "--ray", address))
    assert run.returncode == 1
    assert run.stderr.splitlines()[-1].startswith(f"Error: cannot join a Ray cluster at {address}")
    assert not processes("gcs_server")


def test_the_command_gives_up_on_a_port_that_is_not_rays(tmp_path, model, out):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        run = finish(start(picture(tmp_path / "a.png"), "--model", model, "-o", out, "--ray", address))
    assert run.stderr.splitlines()[-1].startswith(f"Error: cannot join a Ray cluster at {address}")


def test_outputs_equal_the_single_processes_when_a_worker_is_killed_midway(cluster, tmp_path, model, out):
    folder = pictures(tmp_path / "in", 300)
    picture(folder / os.fsdecode(b"caf\xe9.png"))
    (folder / "broken.png").write_text("text")
    (folder / "shard.tar").write_bytes(tar((f"{n}.png", png(n)) for n in range(9)))
    finish(start(folder, "--model", model, "-o", tmp_path / "single", "--device", "cpu"))

    job = start("in", "--model", model, "-o", "out", "--device", "cpu", "--ray", ADDRESS, cwd=tmp_path)
    while job.poll() is None and len(list(out.rglob("*.safetensors"))) < 30:
        time.sleep(0.01)
    workers = processes("ray::MapWorker")
    for worker in workers:
        worker.kill()
    assert workers
    assert len(list(out.rglob("*.safetensors"))) < 301

    run = finish(job)
    encoded, skipped, failed = counts(run)
    assert (run.returncode, encoded + skipped, failed) == (1, 310, 1)
    assert f"Failed: {folder}/broken.png" in run.stderr
    assert "Ray, 2 x cpu" in run.stdout
    assert contents(out) == contents(tmp_path / "single")


def test_a_workers_error_comes_back_in_one_line(cluster, tmp_path, out):
    options = ["--model", ".", "-o", out, "--device", "cpu", "--ray", "auto"]
    run = finish(start(picture(tmp_path / "a.png"), *options, cwd=tmp_path))
    assert (run.returncode, "Traceback" in run.stderr) == (1, False)
    assert re.fullmatch(r"Error: .*config\.json.*", run.stderr.splitlines()[-1])


def test_on_a_node_with_a_gpu_a_file_that_crashes_its_decoder_is_named_and_the_rest_finish(
    cluster, tmp_path, model, out
):
    folder = pictures(tmp_path / "in", 39)  # five to a task
    picture(folder / "part1" / "2-crash.png")
    run = finish(start(folder, "--model", model, "-o", out, "--ray", ADDRESS, command=STAND_IN))
    encoded, skipped, failed = counts(run)
    assert (run.returncode, encoded + skipped, failed) == (1, 39, 1)
    assert f"Failed: {folder}/part1/2-crash.png: the worker's process died" in run.stderr
    assert "Ray, 1 x cuda" in run.stdout
    assert len(list(out.rglob("*.safetensors"))) == 39


def test_a_model_that_kills_its_workers_stops_the_job(cluster, tmp_path, model, out):
    (tmp_path / "crash").symlink_to(model)
    options = ["--model", tmp_path / "crash", "-o", out, "--ray", ADDRESS]
    run = finish(start(picture(tmp_path / "a.png"), *options, command=STAND_IN))
    assert run.stderr.splitlines()[-1].startswith(f"Error: workers keep dying as they load {tmp_path}/crash")
