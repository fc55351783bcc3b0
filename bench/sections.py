"""What `run.py` measures. Each section yields rows for one tower, a workload at a time."""

import dataclasses
import functools
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from bench import peers, preprocess, timing
from bench.report import OURS, Row
from fusedvit import Encoder, FusedVitError, varlen_attention
from fusedvit.kernels import libraries, support, tiles
from fusedvit.kernels.heads import Split
from fusedvit.loader import meta_parameters
from fusedvit.vit import plan
from fusedvit.vit.config import VisionConfig
from fusedvit.vit.synthetic import TOWERS, randomize

Grid = list[tuple[int, int, int]]


def workloads(seed: int) -> dict[str, Grid]:
    """Grids by name. "mixed" is 32 images with sides from 256 to 1,280 pixels; "toy" is for rehearsals."""
    sides = np.random.default_rng(seed).integers(8, 41, (32, 2)) * 2
    return {
        "thumbnail": [(1, 28, 28)],
        "photo": [(1, 64, 64)],
        "1080p": [(1, 68, 120)],
        "page": [(1, 124, 124)],
        "12mp": [(1, 188, 252)],
        "video": [(32, 22, 40)],
        "mixed": [(1, height, width) for height, width in sides.tolist()],
        "toy": [(1, 4, 6), (2, 2, 2)],
    }


def flops(config: VisionConfig, lengths: Sequence[int]) -> dict[str, float]:
    """Useful arithmetic of each step, and of the whole "encoder", for segments of these lengths."""
    hidden, tokens, joined = config.hidden_size, sum(lengths), config.hidden_size * config.window
    block = {
        "qkv": 6.0 * tokens * hidden**2,
        Split.of(config.head_size).tile_name: 4.0 * hidden * sum(length**2 for length in lengths),
        "projection": 2.0 * tokens * hidden**2,
        "mlp_in": 2.0 * tokens * hidden * config.intermediate_size,
        "mlp_out": 2.0 * tokens * hidden * config.intermediate_size,
    }
    embed, merger = (
        2.0 * tokens * hidden * config.patch_width,
        2.0 * tokens * hidden * (joined + config.out_hidden_size),
    )
    whole = embed + config.depth * sum(block.values()) + (1 + len(config.deepstack_visual_indexes)) * merger
    return block | {"embed": embed, "merger": merger, "encoder": whole}


@dataclasses.dataclass
class Setup:
    tower: str
    workloads: Mapping[str, Grid]
    engines: list[str]
    backend: str
    device: torch.device
    dtype: torch.dtype
    rounds: int
    seconds: float

    @functools.cached_property
    def encoder(self) -> Encoder:
        with meta_parameters():
            encoder = Encoder(TOWERS[self.tower], backend=self.backend)
        randomize(encoder.to(self.dtype).to_empty(device=self.device))
        return encoder.requires_grad_(False)

    def batch(self, grid: Grid) -> plan.Batch:
        config, shapes = TOWERS[self.tower], np.array(grid)
        pixels = torch.rand(int(shapes.prod(1).sum()), config.patch_width, device=self.device) * 2 - 1
        return plan.from_patches(pixels.to(self.dtype), shapes, None, config)

    def flops(self, batch: plan.Batch) -> dict[str, float]:
        return flops(TOWERS[self.tower], batch.segments.lengths.tolist())


def attempt(row: Row, action: Callable[[], Any]) -> Any:
    """The action's result; or None, with the reason in the row. No engine stops the others."""
    try:
        return action()
    except Exception as error:
        missing = isinstance(error, ImportError | FusedVitError) and not row["engine"].startswith(OURS)
        row["status"] = f"{'missing' if missing else 'failed'}: {type(error).__name__}: {str(error).strip()[:240]}"
        return None


def encoder(setup: Setup) -> Iterator[list[Row]]:
    """The whole tower: pixels on the device in, features out, by the wall clock."""
    tower, known = setup.encoder, {name: {"engine": name} for name in setup.engines}
    engines = {name: attempt(known[name], functools.partial(peers.ENGINES[name], tower)) for name in known}
    reference = peers.stock_tower(tower, torch.float32)
    for workload, sizes in setup.workloads.items():
        batch = setup.batch(sizes)
        inputs = batch.pixels.data, torch.tensor(sizes, device=setup.device)
        exact = torch.cat(peers.stock_features(reference, *inputs), dim=1)
        rows: dict[str, Row] = {
            name: {"workload": workload, "flops": setup.flops(batch)["encoder"], **known[name]} for name in known
        }
        calls = {
            name: engine and attempt(rows[name], functools.partial(_first_call, engine, inputs, exact, rows[name]))
            for name, engine in engines.items()
        }
        timed = timing.interleave({name: call for name, call in calls.items() if call}, setup.rounds, setup.seconds)
        if OURS in timed:
            rows[OURS]["note"] = _path(tower)
        yield [row | (timing.summary(timed[name]) if name in timed else {}) for name, row in rows.items()]


def _path(tower: Encoder) -> str:
    interpreted = tower.backend == "triton" and support.interpreted()
    return f"{tower.backend} backend" + (", INTERPRETED: not a speed" if interpreted else "")


def _first_call(engine: peers.Engine, inputs: tuple[Tensor, Tensor], exact: Tensor, row: Row) -> Callable[[], Any]:
    """Prepare an engine for one input, and note its cold start, error and memory."""
    started: list[Any] = []
    row["cold_ms"] = timing.milliseconds(lambda: started.extend([run := engine(*inputs), run.call()]))
    run, features = started
    row.update(error=support.relative_error(torch.cat(features, dim=1), exact), note=run.note)
    if exact.is_cuda:
        run.uncaptured()
        row["peak_mb"] = timing.peak_megabytes(run.uncaptured)
    return run.call


def _device_times(
    setup: Setup,
    workload: str,
    flops: float,
    makers: Mapping[str, Callable[[], timing.Call]],
    exact: Tensor | None = None,
) -> list[Row]:
    rows: dict[str, Row] = {name: {"workload": workload, "engine": name, "flops": flops} for name in makers}

    def ready(name: str) -> timing.Replay:
        call = makers[name]()
        result: Any = call()
        if exact is not None:
            rows[name]["error"] = support.relative_error(result.view(exact.shape), exact)
        return timing.Replay(call, 10)

    graphs = {name: graph for name in makers if (graph := attempt(rows[name], functools.partial(ready, name)))}
    for name, times in timing.interleave(graphs, setup.rounds, setup.seconds / 8).items():
        rows[name] |= timing.summary(times, graphs[name].repeats)
    return list(rows.values())


def attention(setup: Setup) -> Iterator[list[Row]]:
    """Attention alone: `varlen_attention`, and the same kernel on the layout that the QKV kernel writes."""
    for workload, sizes in setup.workloads.items():
        yield _attention(setup, workload, setup.batch(sizes))


def _attention(setup: Setup, workload: str, batch: plan.Batch) -> list[Row]:
    from bench import ops
    from fusedvit.kernels.attention import pack_heads
    from fusedvit.vit import fused

    config, table = TOWERS[setup.tower], tiles.for_device(setup.device, setup.dtype)
    size, bounds = config.head_size, libraries.Bounds.of(batch.segments.bounds, setup.device)
    q, k, v = torch.randn(3, batch.tokens, config.num_heads, size, device=setup.device, dtype=setup.dtype)

    def packed() -> timing.Call:
        support.obstacle("triton", setup.device, setup.dtype, size)
        graph = ops.one_block(config, setup.device, setup.dtype)
        return functools.partial(fused.eager_ops(graph, batch, table).attend, pack_heads(q, k, v))

    def library(name: str) -> timing.Call:
        return functools.partial(peers.attention_library(name, q, size), q, k, v, bounds)

    makers: dict[str, Callable[[], timing.Call]] = {
        OURS: lambda: functools.partial(varlen_attention, q, k, v, bounds.on_device, bounds.longest, "triton"),
        f"{OURS}-packed": packed,
        **{name: functools.partial(library, name) for name in ("flash2", "flash3", "cudnn", "sdpa")},
    }
    flops = next(count for name, count in setup.flops(batch).items() if name.startswith("attention"))
    return _device_times(setup, workload, flops, makers, libraries.sdpa(q.float(), k.float(), v.float(), bounds))


def gemms(setup: Setup) -> Iterator[list[Row]]:
    """Each fused GEMM against cuBLAS with its separate, compiled ops. Each side pays for one LayerNorm a residual."""
    from bench import ops

    support.obstacle("triton", setup.device, setup.dtype, TOWERS[setup.tower].head_size)
    graph = ops.one_block(TOWERS[setup.tower], setup.device, setup.dtype)
    for workload, sizes in setup.workloads.items():
        batch = setup.batch(sizes)
        both = {
            OURS: ops.fused_steps(graph, batch, tiles.for_device(setup.device, setup.dtype)),
            "cublas": ops.steps(graph, peers.TunedOps(graph, batch, libraries.sdpa)),
        }
        for name in both[OURS]:
            if not name.startswith("attention"):
                makers = {engine: functools.partial(calls.__getitem__, name) for engine, calls in both.items()}
                yield _device_times(setup, f"{workload} {name}", setup.flops(batch)[name], makers)


def files(setup: Setup) -> Iterator[list[Row]]:
    """From a JPEG file to embeddings, against the stock processor and tower. For single images up to 1080p."""
    tower = setup.encoder
    stock = peers.ENGINES["transformers-flash" if setup.device.type == "cuda" else "transformers-sdpa"](tower)
    with tempfile.TemporaryDirectory() as folder:
        processor, path = preprocess.stock_processor(Path(folder)), Path(folder, "photo.jpg")

        def through_stock() -> object:
            inputs = processor(images=Image.open(path), return_tensors="pt").to(setup.device)
            return stock(inputs["pixel_values"], inputs["image_grid_thw"]).call()

        for workload, ((frames, height, width), *others) in setup.workloads.items():
            if frames == 1 and not others and height * width <= 8160:
                preprocess.photograph(path, 16 * width, 16 * height - 8)  # as at 1080p, it needs a resize
                timed = timing.interleave(
                    {OURS: lambda: tower.encode(path), "transformers": through_stock}, setup.rounds + 1, setup.seconds
                )
                yield [
                    {"workload": workload, "engine": name, **timing.summary(times[1:])} for name, times in timed.items()
                ]


def python(setup: Setup) -> Iterator[list[Row]]:
    """The host's own time for a pass of 4,096 patches without a CUDA graph, up to Triton's launcher."""
    from fusedvit.kernels.launch import intercept

    tower = peers.without_graphs(setup.encoder, "triton")
    tower.runtime.obstacle(tower)  # runs the first-use check, which needs real launches
    pixels = setup.batch([(1, 64, 64)]).pixels.data
    grids = {
        f"{n} x {side * side} patches": torch.tensor([(1, side, side)] * n) for n, side in [(1, 64), (64, 8), (1024, 2)]
    }
    calls: dict[str, timing.Call] = {name: functools.partial(tower, pixels, grid) for name, grid in grids.items()}
    calls["the walk that freeze() saves"] = functools.partial(tower.runtime.obstacle, tower)
    with intercept(lambda *_: None):
        timed = timing.interleave(calls, 30 * setup.rounds)
    yield [{"workload": name, "engine": OURS, **timing.summary(times)} for name, times in timed.items()]


SECTIONS = {"encoder": encoder, "attention": attention, "gemms": gemms, "files": files, "python": python}
