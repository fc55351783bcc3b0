"""The first-use check of a tower's kernels: its first blocks and its mergers, on its own weights, against PyTorch."""

import copy
import dataclasses
from collections.abc import Sequence

from torch import nn

from fusedvit.kernels import first_use, libraries, platforms
from fusedvit.kernels.configs import Tiles
from fusedvit.kernels.inputs import Normalization, Pixels
from fusedvit.kernels.launch import compile_in_parallel
from fusedvit.kernels.reference import Float32Ops, ReferenceOps
from fusedvit.vit.kernel_backend import KernelBackend
from fusedvit.vit.model import VisionModel
from fusedvit.vit.options import Options
from fusedvit.vit.plan import Batch, Path
from fusedvit.vit.synthetic import sample

SIZES = [(7, 9), (17, 15)]  # of the images, in output rows


def shallow(model: VisionModel) -> VisionModel:
    """Two blocks and one tap of the model, with the very same layers. It launches every kernel that the model does."""
    part, taps = copy.copy(model), (0,) if model.config.deepstack_visual_indexes else ()
    part._modules, part.config = dict(model._modules), dataclasses.replace(model.config, deepstack_visual_indexes=taps)
    part.blocks = nn.ModuleList(list(model.blocks)[:2])
    part.deepstack_merger_list = nn.ModuleList(list(model.deepstack_merger_list)[:1])
    return part


def check(model: VisionModel, options: Options, family: str, paths: Sequence[Path]) -> None:
    """Compile all that these paths launch, and raise unless it is right."""
    model, like = shallow(model), model.pos_embed.weight
    target = platforms.target_of(like.device)._replace(sms=first_use.CHECK_SMS)
    backend = KernelBackend(model, options, family, target)
    cases = [(_sample(backend, path), backend.tiles(path.size_class)) for path in paths]

    def passes() -> None:
        backend.refresh()
        for batch, tiles in cases:
            backend.run(batch, tiles=tiles)

    compile_in_parallel(passes, like.device)
    backend.refresh()
    for case in cases:
        verify(model, backend, *case)


def verify(model: VisionModel, backend: KernelBackend, batch: Batch, tiles: Tiles) -> None:
    hidden, embeds = backend.run(batch, tiles=tiles)
    references = [model.run(ops(*batch, backend.geometry, libraries.sdpa)) for ops in (ReferenceOps, Float32Ops)]
    first_use.compare(hidden, *(x for x, _ in references))
    for number, feature in enumerate(embeds.split(model.config.out_hidden_size, dim=1)):
        first_use.compare(feature, *(features[number] for _, features in references))

    # Weights rarely make attention redo a tile, so it is given queries that do.
    fused, geometry = backend.start(batch, tiles, (hidden, embeds)), backend.geometry
    if fused.space.packed:
        seqlens = libraries.SeqLens.of(batch.segments.cu_seqlens, backend.device)
        qkv = first_use.overflowing_attention(seqlens, geometry.heads, geometry.head_size, hidden)
        fused.space.heads.fill(*qkv)
        fused.run([next(step for step in backend.steps if step.spec.op == "attention")])
        first_use.compare_attention(fused.space.branch, qkv, seqlens)


def _sample(backend: KernelBackend, path: Path) -> Batch:
    half = (127.5,) * backend.config.in_channels
    form = Pixels.form(Normalization(half, half) if path.uint8 else None, frames=path.frames)
    return sample(backend.config, form, SIZES, backend.device)
