"""The estimate of disk room."""

import shutil
import types

import pytest

from fusedvit.corpus import room
from fusedvit.corpus.job import Job, Worker
from fusedvit.corpus.sources import Sources
from tests.corpus.test_containers import KINDS, outputs, put
from tests.corpus.tools import counts, picture, pictures
from tests.media.samples import write_video


def leave_free(monkeypatch, size):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=size))


@pytest.mark.parametrize("kind", ["pictures", "videos", *KINDS])
def test_the_estimate_is_near_what_is_written_and_then_nothing(tmp_path, model, out, monkeypatch, kind):
    def estimate():
        return room.estimate(sources.count().samples, worker.footprint, str(out))

    leave_free(monkeypatch, 0)
    monkeypatch.setattr(room, "LISTED_BYTES", 12_000)
    monkeypatch.setattr("fusedvit.corpus.sources.SAMPLED_CONTAINERS", 2)
    folder = tmp_path / "in"
    if kind == "pictures":
        pictures(folder, 50)
    elif kind == "videos":
        folder.mkdir(), write_video(folder / "a.mp4", 60)
    else:
        for count in (18, 19, 20):
            put(folder / f"{count}{kind}", KINDS[kind](count))
    worker, sources = Worker(Job(str(model), str(out), device="cpu")), Sources([str(folder)])
    expected = estimate()
    worker.run(sources, lambda _: None)
    written = sum(path.stat().st_size - 1000 for path in outputs(out))  # less the header
    assert (expected.items, expected.size) == pytest.approx((len(outputs(out)), written), rel=0.2)
    assert estimate().size < 0.2 * written


def test_a_disk_without_the_room_is_warned_of_and_the_run_goes_on(tmp_path, encode, out, monkeypatch):
    leave_free(monkeypatch, 4000)
    result = encode(picture(tmp_path / "a.png"), "--dtype", "float32")  # 6 rows of 192
    assert result.stderr.startswith(f"Warning: the outputs need about 4.61kB more, and {out} has 4.00kB free")
    assert counts(result) == (1, 0, 0)
    assert encode(tmp_path / "a.png", "--dtype", "float32").stderr == ""
