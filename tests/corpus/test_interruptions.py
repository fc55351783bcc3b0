import errno
import os
import shlex
import subprocess

import pytest

from fusedvit.corpus import atomic
from tests.corpus.tools import CHECKOUT, COMMAND, PYTHON, contents, counts, in_namespaces, picture, pictures
from tests.media.test_shards import png, tar


@pytest.fixture(scope="module")
def job(tmp_path_factory, model):
    """A command's arguments, and the files that it writes when left alone."""
    folder = tmp_path_factory.mktemp("job")
    (pictures(folder / "in", 40) / "shard.tar").write_bytes(tar((f"{n}.png", png(n)) for n in range(50)))
    arguments = ["encode", str(folder / "in"), "--model", str(model), "--device", "cpu"]
    subprocess.run([*COMMAND, *arguments, "-o", folder / "clean"], check=True, cwd=CHECKOUT)
    return arguments, contents(folder / "clean")


def test_killing_and_resuming_gives_the_files_of_a_clean_run(job, out):
    arguments, clean = job
    command = [*PYTHON, "-m", "tests.corpus.kill_loop", out, *arguments]
    kills = subprocess.run(command, check=True, cwd=CHECKOUT, stdout=subprocess.PIPE, timeout=600).stdout.split()[-1]
    assert int(kills) >= 5
    assert contents(out) == clean


def test_two_runs_at_once_give_the_files_of_one(job, out):
    arguments, clean = job
    runs = [subprocess.Popen([*COMMAND, *arguments, "-o", out], cwd=CHECKOUT) for _ in range(2)]
    assert [run.wait() for run in runs] == [0, 0]
    assert contents(out) == clean


def test_a_full_disk_stops_the_run_and_leaves_whole_files_only(job, tmp_path, out):
    (arguments, clean), disk = job, tmp_path / "disk"
    disk.mkdir()
    script = f'"$@"; status=$?; cp -r {shlex.join([str(disk), str(out)])}; exit $status'
    mount = f"mount -t tmpfs -o size=100k small {shlex.quote(str(disk))}"
    run = in_namespaces(["--mount"], mount, ["sh", "-c", script, "sh", *COMMAND, *arguments, "-o", disk])
    warning, line = run.stderr.splitlines()
    assert warning.startswith("Warning: the outputs need about")
    assert (run.returncode, line.split(": ")[-1]) == (1, "No space left on device")
    assert contents(out)
    assert contents(out).items() < clean.items()


def test_a_failed_write_keeps_the_old_output(tmp_path, encode, out, monkeypatch):
    def fail(_):
        raise OSError(errno.EIO, "Input/output error")

    encode(picture(tmp_path / "a.png"))
    old = contents(out)
    monkeypatch.setattr(os, "fsync", fail)
    assert counts(encode(picture(tmp_path / "a.png", seed=1))) == (0, 0, 1)
    assert contents(out) == old


def test_only_our_own_leftovers_are_swept(tmp_path, encode, out):
    out.mkdir()
    for name in [f".fusedvit-{'0' * 32}.partial", ".fusedvit-notes.partial", "movie.partial"]:
        (out / name).touch()
    encode(picture(tmp_path / "a.png"))
    assert set(contents(out)) == {".fusedvit-notes.partial", "movie.partial", "a.png.safetensors"}


def test_a_write_survives_another_runs_sweep(tmp_path, monkeypatch):
    steps = [lambda: None, lambda: atomic.sweep(str(tmp_path))]
    monkeypatch.setattr(os, "fsync", lambda _: steps.pop()())
    atomic.write(str(tmp_path / "file"), [memoryview(b"whole")], str(tmp_path), lambda: None)
    assert (contents(tmp_path), steps) == ({"file": b"whole"}, [])


def test_a_file_system_without_hard_links_works(tmp_path, encode, out, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    encode(picture(tmp_path / "a.png"))
    assert list(contents(out)) == ["a.png.safetensors"]
