"""The way from the device to the disk, with a stand-in for a device that works behind the host's back."""

import os
import re
import threading
import time
from contextlib import closing

import pytest
import torch

from bench.corpus import against_bare_encoder
from fusedvit import VisionOutput, media
from fusedvit.corpus import job, outflow
from fusedvit.corpus.waits import Waits
from tests.corpus.tools import contents, counts, picture, pictures


class LateLink(outflow.Link):
    """A batch's memory holds NaN until it has been waited for."""

    ahead = 1

    def __init__(self, seconds=0):
        self.events, self.downloaders, self._seconds = [], set(), seconds

    def launched(self, orders, output):
        batch = super().launched(orders, output)
        values = batch.output.embeds.clone()
        batch.output.embeds.fill_(torch.nan)
        self.events.append("launch")

        def wait():
            time.sleep(self._seconds)
            batch.output.embeds.copy_(values)
            self.events.append("wait")

        return batch._replace(wait=wait)

    def download(self, tensor):
        self.downloaders.add(threading.current_thread())
        return tensor.clone()


def test_the_next_batch_is_launched_before_the_last_is_waited_for(tmp_path, encode, out, monkeypatch):
    encode(pictures(tmp_path / "in", 3), "-o", tmp_path / "plain", "--device", "cpu")
    link = LateLink()
    monkeypatch.setattr(job, "link_for", lambda _: link)
    encode(tmp_path / "in", "--device", "cpu")
    assert link.events == ["launch", "launch", "wait", "launch", "wait", "wait"]
    assert threading.current_thread() not in link.downloaders
    assert contents(out) == contents(tmp_path / "plain")


@pytest.mark.parametrize(("row", "item"), [(0, 0), (2, 0), (3, 1), (4, 2), (5, 2)])
def test_a_row_that_is_not_finite_fails_its_own_item_alone(row, item):
    embeds, link, verdicts = torch.ones(6, 8), outflow.Link(), {}
    embeds[row, 5] = torch.inf
    output = VisionOutput(embeds, None, torch.tensor([[1, 2, 6], [1, 2, 2], [2, 2, 2]]))
    with closing(outflow.Outflow(link, lambda order, _, finite: verdicts.update({order: finite}), Waits())) as flow:
        flow.put(link.launched([0, 1, 2], output))
        flow.flush()
    assert verdicts == {order: order != item for order in range(3)}


def test_a_slow_disk_holds_the_encoder_back(tmp_path, encode, out, monkeypatch):
    backlog = []

    def encode_prepared(*arguments, original=media.encode_prepared):
        backlog.append(len(backlog) - len(list(out.rglob("*.safetensors"))))
        return original(*arguments)

    monkeypatch.setattr(media, "encode_prepared", encode_prepared)
    monkeypatch.setattr(os, "fsync", lambda _: time.sleep(0.05))
    monkeypatch.setattr(outflow, "MAX_QUEUED_BYTES", 1)
    assert counts(encode(pictures(tmp_path / "in", 8), "--device", "cpu")) == (8, 0, 0)
    assert max(backlog) <= outflow.MIN_QUEUED_ITEMS


@pytest.mark.parametrize("stage", ["decoding", "device", "writing"])
def test_the_summary_says_which_stage_the_run_waited_for(tmp_path, encode, monkeypatch, stage):
    def delayed(function):
        return lambda *arguments, **options: time.sleep(0.4) or function(*arguments, **options)

    monkeypatch.setattr(job, "link_for", lambda _: LateLink(0.4 * (stage == "device")))
    if stage != "device":
        owner, name = (media, "prepare_image") if stage == "decoding" else (job.Store, "write")
        monkeypatch.setattr(owner, name, delayed(getattr(owner, name)))
    summary = encode(picture(tmp_path / "a.png"), "--device", "cpu").stdout
    shares = {name: int(share) for name, share in re.findall(r"(decoding|device|writing) (\d+)%", summary)}
    assert max(shares, key=shares.get) == stage


def test_the_benchmark_compares_the_command_with_the_bare_encoder(tmp_path):
    rows = {row["engine"]: row for row in against_bare_encoder("toy", 4, tmp_path)}
    assert list(rows) == ["bare encoder", "fusedvit encode", "fusedvit encode, second run", "writes alone"]
    assert rows["fusedvit encode"]["note"].startswith("waited for")
    assert not any(tmp_path.iterdir())
