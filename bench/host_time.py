"""The host's share: of a small call, of a pass without a graph, and of a cold start."""

import contextlib
import functools
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import fusedvit
from bench import peers, preprocess, timing
from bench.report import OURS, Row
from bench.sections import Grid, Setup

THUMBNAILS = {"thumbnail": [(1, 28, 28)], "thumbnail, another shape each call": [(1, 28, 28), (1, 14, 56)]}
GRAPHLESS = {  # the first two are about the least work that no graph takes
    "33 x 256 patches": [(1, 16, 16)] * 33,
    "513 x 16 patches": [(513, 4, 4)],
    "8,200 patches": [(1, 82, 100)],
    "page": [(1, 124, 124)],
}


def latency(setup: Setup) -> Iterator[list[Row]]:
    """A thumbnail by the wall clock, from an idle device. `host_ms` is that less the device's work, replayed bare."""
    if not setup.has_device:
        return
    tower, pixels = setup.encoder, setup.batch(THUMBNAILS["thumbnail"]).pixels.data
    frozen = peers.sharing_weights(tower, backend=setup.backend).freeze()
    accelerated = fusedvit.accelerate(peers.stock_tower(tower), setup.backend)
    engines = {OURS: tower, "frozen": frozen, "accelerate": accelerated}

    def in_turn(engine: Any, shapes: Grid) -> timing.Call:
        grids = itertools.cycle([torch.tensor([shape]) for shape in shapes])
        return lambda: engine(pixels, grid_thw=next(grids))

    for engine in engines.values():
        in_turn(engine, THUMBNAILS["thumbnail"])()
    backend: Any = frozen.runtime.choose(frozen)
    (graph,) = backend.graph_cache.graphs.values()
    bare = {"replay": graph.replay, "fold and replay": lambda: (backend.refresh(), graph.replay())}
    for workload, shapes in THUMBNAILS.items():
        calls = {name: in_turn(engine, shapes) for name, engine in engines.items()} | bare
        rows = {name: timing.summary(times) for name, times in timing.interleave(calls, 30 * setup.rounds).items()}
        for name in engines:
            device_work = rows["replay" if name == "frozen" else "fold and replay"]
            rows[name]["host_ms"] = rows[name]["median_ms"] - device_work["median_ms"]
        yield [{"workload": workload, "engine": name, **row} for name, row in rows.items()]


def launching(setup: Setup) -> Iterator[list[Row]]:
    """Batches that no graph serves. `host_ms` is the time until the call returns, which the whole call's must hide."""
    if not setup.has_device:
        return
    for workload, sizes in GRAPHLESS.items():
        call = functools.partial(setup.encoder, setup.batch(sizes).pixels.data, torch.tensor(sizes))
        returned: list[float] = []

        def timed(call: timing.Call = call, returned: list[float] = returned) -> None:
            start = time.perf_counter()
            call()
            returned.append((time.perf_counter() - start) * 1e3)

        call()
        whole = timing.summary(timing.interleave({0: timed}, 3 * setup.rounds)[0])
        yield [{"workload": workload, "engine": OURS, **whole, "host_ms": timing.summary(returned)["median_ms"]}]


def cold(setup: Setup) -> Iterator[list[Row]]:
    """The first `encode` of a photograph, and `warmup()`, each in a new process: with an empty cache, and again."""
    if not setup.has_device:
        return
    for action in ("encode", "warmup"):
        with tempfile.TemporaryDirectory() as cache:
            for state in ("empty cache", "warm cache")[: 1 + (action == "warmup")]:
                command = [sys.executable, "-m", "bench.host_time", setup.tower, action, str(setup.stand_in)]
                where = {"cwd": Path(__file__).parents[1], "env": os.environ | {"TRITON_CACHE_DIR": cache}}
                seconds = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, **where).stdout)  # type: ignore[call-overload]
                note = f"{len(os.sched_getaffinity(0))} cores"
                yield [{"workload": f"{action}, {state}", "engine": OURS, "median_ms": 1e3 * seconds, "note": note}]


def device_for(tower: str, slowdown: float) -> contextlib.AbstractContextManager:
    """The stand-in, or with a `slowdown` of 0 whatever is present."""
    if not slowdown:
        return contextlib.nullcontext()
    from bench.stand_in import standing_in  # needs Triton

    return standing_in(tower, slowdown)


def _first(tower: str, action: str, stand_in: str) -> float:
    encoder = Setup(tower, {}, [], "triton", timing.default_device(), torch.bfloat16, 1, 0).encoder
    with tempfile.TemporaryDirectory() as folder, device_for(tower, float(stand_in)):
        preprocess.photograph(path := Path(folder, "photo.jpg"), 1024, 1024)
        return timing.milliseconds(encoder.warmup if action == "warmup" else lambda: encoder.encode(path)) / 1e3


SECTIONS = {"latency": latency, "launching": launching, "cold": cold}

if __name__ == "__main__":
    print(_first(*sys.argv[1:]))
