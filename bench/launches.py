"""The product's own launches, taken apart: whole passes to compile, and single ops to time."""

import dataclasses
import functools
from collections.abc import Callable

import torch

from fusedvit.kernels import configs, varlen
from fusedvit.kernels.configs import Tiles
from fusedvit.kernels.inputs import Normalization, Pixels
from fusedvit.kernels.libraries import SeqLens
from fusedvit.kernels.platforms import Target, target_of
from fusedvit.vit.config import VisionConfig
from fusedvit.vit.kernel_backend import KernelBackend
from fusedvit.vit.model import VisionModel
from fusedvit.vit.options import Options
from fusedvit.vit.plan import Batch
from fusedvit.vit.synthetic import randomize, sample

HALF = Normalization((127.5,) * 3, (127.5,) * 3)
PATCHES, BYTE_PATCHES, FRAMES = Pixels.form(), Pixels.form(HALF), Pixels.form(HALF, frames=True)
Call = Callable[[], object]


def one_block(config: VisionConfig, device: torch.device, dtype: torch.dtype) -> VisionModel:
    """A random tower that has each op once."""
    with device:
        model = VisionModel(dataclasses.replace(config, depth=1, deepstack_visual_indexes=()))
    if device.type != "meta":
        randomize(model)
    return model.to(dtype).requires_grad_(False)


def bind(model: VisionModel, target: Target | None = None, family: str | None = None) -> KernelBackend:
    """The model's kernels without the first-use check; by default the best family of its device."""
    like = model.pos_embed.weight
    target = target or target_of(like.device)
    return KernelBackend(model, Options(), family or target.families(like.dtype)[0], target)


def run(backend: KernelBackend, batch: Batch, tiles: Tiles) -> tuple[torch.Tensor, torch.Tensor]:
    backend.refresh()
    return backend.run(batch, tiles=tiles)


def absent(config: VisionConfig, dtype: torch.dtype, arch: int, family: str | None = None) -> KernelBackend:
    """Two blocks and a tap on tensors without storage, to compile for a GPU that is not there."""
    with torch.device("meta"):
        model = VisionModel(dataclasses.replace(config, depth=2, deepstack_visual_indexes=(0,)))
    return bind(model.to(dtype).requires_grad_(False), Target(arch, 132), family)


def passes(backend: KernelBackend, changes: Tiles | None = None) -> dict[str, Call]:
    """Calls that launch all that the product can launch with an `absent` backend. The largest size comes first."""
    config, device = backend.config, backend.device

    def forward(form: Pixels, tiles: Tiles) -> None:
        run(backend, sample(config, form, [(32, 32)], device), tiles)

    def attention(tiles: Tiles) -> None:
        q = torch.empty(4096, config.num_heads, config.head_size, dtype=backend.dtype, device=device)
        varlen.attend(q, q, q, SeqLens(torch.tensor([0, 4096]), 4096, device), tiles["attention"], 132)

    *smaller, largest = configs.size_classes(backend.target.arch)
    calls: dict[str, Call] = {}
    for size, name in [(largest, ""), *((size, f", to {size}") for size in reversed(smaller))]:
        tiles = {**backend.tiles(size), **(changes or {})}
        calls[name] = functools.partial(forward, PATCHES, tiles)
        calls[f", varlen{name}"] = functools.partial(attention, tiles)
    calls[", frames"] = functools.partial(forward, FRAMES, tiles)
    calls[", uint8 patches"] = functools.partial(forward, BYTE_PATCHES, tiles)
    return calls


def single_ops(backend: KernelBackend, batch: Batch, tiles: Tiles) -> dict[str, Call]:
    """Each step of a `one_block` tower as a call of its own, on the inputs that a pass gives it."""
    backend.refresh()
    fused = backend.start(batch, tiles, backend.outputs(batch.tokens))
    fused.run(backend.steps)
    calls: dict[str, Call] = {step.spec.op: functools.partial(fused.run, [step]) for step in backend.steps}
    groups = {"embed": backend.steps[:2], "merger": backend.steps[-3:]}
    return calls | {name: functools.partial(fused.run, steps) for name, steps in groups.items()}
