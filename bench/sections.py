"""What `run.py` measures. Each section yields rows for one tower, a workload at a time."""

import dataclasses
import functools
import math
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
from fusedvit.kernels import libraries, platforms
from fusedvit.kernels.first_use import relative_error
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
        "attention": 4.0 * hidden * sum(length**2 for length in lengths),
        "proj": 2.0 * tokens * hidden**2,
        "fc1": 2.0 * tokens * hidden * config.intermediate_size,
        "fc2": 2.0 * tokens * hidden * config.intermediate_size,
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
    stand_in: float = 0  # its slowdown, if there is one

    @property
    def has_device(self) -> bool:
        """Whether work is queued and not done within the call."""
        return bool(self.stand_in) or self.device.type == "cuda"

    @functools.cached_property
    def encoder(self) -> Encoder:
        with meta_parameters():
            encoder = Encoder(TOWERS[self.tower], backend=self.backend)
        randomize(encoder.to(self.dtype).to_empty(device=self.device))
        return encoder.requires_grad_(False)

    def batch(self, grid: Grid) -> plan.Batch:
        config = TOWERS[self.tower]
        pixels = torch.rand(sum(map(math.prod, grid)), config.patch_width, device=self.device) * 2 - 1
        return plan.from_patches(pixels.to(self.dtype), grid, None, config)

    def flops(self, batch: plan.Batch) -> dict[str, float]:
        return flops(TOWERS[self.tower], batch.segments.lengths)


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
        _summarize(rows, calls, timed, setup.seconds / 2 if setup.device.type == "cuda" else 0)
        if OURS in timed:
            rows[OURS]["note"] = _path(tower)
        yield list(rows.values())


def _summarize(rows: dict[str, Row], calls: Mapping, timed: Mapping, seconds: float, repeats: int = 1) -> None:
    """Add each engine's single calls to its row, and time it under sustained load."""
    for name, times in timed.items():
        rows[name] |= timing.summary(times, repeats)
        if seconds:
            rows[name]["sustained_ms"] = timing.sustained(calls[name], min(times), seconds) / repeats


def _path(tower: Encoder) -> str:
    backend = tower.runtime.choose(tower)
    interpreted = backend.name == "triton" and platforms.interpreted()
    return getattr(backend, "family", "torch backend") + (", INTERPRETED: not a speed" if interpreted else "")


def _first_call(engine: peers.Engine, inputs: tuple[Tensor, Tensor], exact: Tensor, row: Row) -> Callable[[], Any]:
    """Prepare an engine for one input, and note its cold start, error and memory."""
    started: list[Any] = []
    row["cold_ms"] = timing.milliseconds(lambda: started.extend([run := engine(*inputs), run.call()]))
    run, features = started
    row.update(error=relative_error(torch.cat(features, dim=1), exact), note=run.note)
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

    repeats = max(1, min(10, round(3e12 / flops))) if setup.device.type == "cuda" else 1

    def ready(name: str) -> timing.Replay:
        call = makers[name]()
        result: Any = call()
        if exact is not None:
            rows[name]["error"] = relative_error(result.view(exact.shape), exact)
        return timing.Replay(call, repeats)

    graphs = {name: graph for name in makers if (graph := attempt(rows[name], functools.partial(ready, name)))}
    timed, on_gpu = timing.interleave(graphs, setup.rounds), setup.device.type == "cuda"
    _summarize(rows, graphs, timed, on_gpu * setup.seconds / 10, repeats)
    return list(rows.values())


def attention(setup: Setup) -> Iterator[list[Row]]:
    """Attention alone: `varlen_attention`, and the same kernel on the layout that the QKV kernel writes."""
    for workload, sizes in setup.workloads.items():
        yield _attention(setup, workload, setup.batch(sizes))


def _attention(setup: Setup, workload: str, batch: plan.Batch) -> list[Row]:
    from bench import launches

    config = TOWERS[setup.tower]
    size, seqlens = config.head_size, libraries.SeqLens.of(batch.segments.cu_seqlens, setup.device)
    q, k, v = torch.randn(3, batch.tokens, config.num_heads, size, device=setup.device, dtype=setup.dtype)

    def packed() -> timing.Call:
        platforms.fallback_reason("triton", setup.device, setup.dtype, size)
        backend = launches.bind(launches.one_block(config, setup.device, setup.dtype))
        fused = backend.start(batch, backend.tiles(batch.tokens), backend.outputs(batch.tokens))
        fused.space.heads.fill(q, k, v)
        steps = [step for step in backend.steps if step.spec.op == "attention"]
        return lambda: (fused.run(steps), fused.space.branch)[1]  # type: ignore[func-returns-value]

    def library(name: str) -> timing.Call:
        return functools.partial(peers.attention_library(name, q, size), q, k, v, seqlens)

    makers: dict[str, Callable[[], timing.Call]] = {
        OURS: lambda: functools.partial(varlen_attention, q, k, v, seqlens.on_device, seqlens.max_seqlen, "triton"),
        f"{OURS}-packed": packed,
        **{name: functools.partial(library, name) for name in ("flash2", "flash3", "flash4", "cudnn")},
    }
    exact = libraries.sdpa(q.float(), k.float(), v.float(), seqlens)
    return _device_times(setup, workload, setup.flops(batch)["attention"], makers, exact)


def gemms(setup: Setup) -> Iterator[list[Row]]:
    """Each fused GEMM against cuBLAS with its separate, compiled ops. There the reader pays for adding the residual."""
    from bench import launches

    platforms.fallback_reason("triton", setup.device, setup.dtype, TOWERS[setup.tower].head_size)
    model = launches.one_block(TOWERS[setup.tower], setup.device, setup.dtype)
    backend = launches.bind(model)
    for workload, sizes in setup.workloads.items():
        batch = setup.batch(sizes)
        both = {
            OURS: launches.single_ops(backend, batch, backend.tiles(batch.tokens)),
            "cublas": _library_ops(model, peers.TunedOps(model, batch, libraries.sdpa)),
        }
        for name in both["cublas"]:
            makers = {engine: functools.partial(calls.__getitem__, name) for engine, calls in both.items()}
            yield _device_times(setup, f"{workload} {name}", setup.flops(batch)[name], makers)


def _library_ops(model: Any, ops: peers.TunedOps) -> dict[str, timing.Call]:
    block, calls = model.blocks[0], {}

    def step(name: str, op: Callable, *arguments: object) -> Any:
        calls[name] = functools.partial(op, *arguments)
        return calls[name]()

    x = step("embed", ops.embed, model.patch_embed.proj, model.pos_embed)
    branch = ops.attention(step("qkv", ops.norm_qkv_rope, x, block.norm1, block.attn.qkv))
    x = step("proj", ops.linear_residual, branch, block.attn.proj, x)
    branch = step("fc1", ops.norm_fc1, x, block.norm2, block.mlp.linear_fc1, block.mlp.activation)
    step("merger", model.merger, step("fc2", ops.linear_residual, branch, block.mlp.linear_fc2, x), ops)
    return dict(calls)


def files(setup: Setup) -> Iterator[list[Row]]:
    """From a JPEG file to embeddings, against the stock processor and tower. For single images up to 1080p."""
    tower = setup.encoder
    stock = peers.ENGINES["transformers-flash" if setup.has_device else "transformers-sdpa"](tower)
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


SECTIONS = {"encoder": encoder, "attention": attention, "gemms": gemms, "files": files}
