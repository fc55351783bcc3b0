"""One pass on the kernels: each step goes to the launcher of its op's family."""

from collections.abc import Callable, Iterable, Sequence
from types import ModuleType

from torch import Tensor

from fusedvit.kernels.configs import Tile, Tiles
from fusedvit.kernels.inputs import Geometry
from fusedvit.kernels.platforms import HOPPER
from fusedvit.kernels.portable import attention, gemm, layer_norm, patchify
from fusedvit.kernels.steps import Step
from fusedvit.kernels.workspace import Buffers, Workspace


def kernels_for(tile: Tile) -> tuple[ModuleType, ModuleType]:
    """The GEMM and attention of the tile's family. Gluon is imported only where it is used, and may fail to."""
    if tile.family == HOPPER:
        from fusedvit.kernels.hopper import attention as hopper_attention
        from fusedvit.kernels.hopper import gemm as hopper_gemm

        return hopper_gemm, hopper_attention
    return gemm, attention


class FusedPass:
    """Launches on the current device and stream. With a `library`, that serves attention in place of our kernel."""

    def __init__(
        self, steps: Sequence[Step], buffers: Buffers, geometry: Geometry, tiles: Tiles, sms: int,
        library: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None,
    ) -> None:  # fmt: skip
        mlp_width = max(step.spec.n for step in steps if step.spec.op == "fc1")
        self.space = Workspace(buffers, geometry, mlp_width, packed=library is None)
        self._tiles, self._sms, self._library = tiles, sms, library
        self._launchers: dict[tuple, Callable[[Step], None]] = {}

    def run(self, steps: Iterable[Step]) -> None:
        for step in steps:
            key = step.spec, step.feature
            if key not in self._launchers:
                self._launchers[key] = self._prepare(step)
            self._launchers[key](step)

    def _prepare(self, step: Step) -> Callable[[Step], None]:
        op, space, library = step.spec.op, self.space, self._library
        if op in ("tap_norm", "final_norm"):
            return layer_norm.prepare(step, space)
        if op == "patchify":
            return patchify.prepare(step, space)
        tile = self._tiles[op]
        its_gemm, its_attention = kernels_for(tile)
        if op != "attention":
            return its_gemm.prepare(step, space, tile, self._sms)
        out = space.branch.unflatten(1, (space.geometry.heads, -1))
        if library:
            return lambda _: out.copy_(library(*space.qkv.chunk(3, dim=1)))
        launch = its_attention.prepare(*space.heads.thirds(), out, space.plan.work, tile, self._sms, packed=True)
        return lambda _: launch()
