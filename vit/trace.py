"""The model as a list of launches. Running it on a `Tracer` computes nothing, and notes each step with its weights."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from fusedvit.errors import InputError
from fusedvit.kernels.inputs import Activation
from fusedvit.kernels.steps import Spec, Step, dense
from fusedvit.vit.model import VisionModel


class Traced(NamedTuple):
    """Stands for an activation."""

    width: int
    projection: str = ""  # of a branch: the op that adds it to the residual


class Tracer:
    """The `Ops` that fill `steps`. Fusion across layers is here, so that the model need not know of it."""

    def __init__(self, model: VisionModel) -> None:
        self.steps: list[Step] = []
        self.copies: list[tuple[Tensor, Tensor]] = []
        """(copy, weight) for each weight that the kernels cannot read where it lies."""
        self._model, self._config = model, model.config
        self._writer = self._taps = 0
        model.run(self)

    def embed(self, projection: nn.Conv3d, table: nn.Embedding) -> Traced:
        self.steps.append(Step(Spec("patchify")))
        self._attach(weight=table.weight)
        patches = Traced(self._config.patch_width, "embed")
        return self.linear_residual(patches, projection, Traced(self._config.hidden_size))

    def norm_qkv_rope(self, x: Traced, norm: nn.LayerNorm, linear: nn.Linear) -> Traced:
        self._gemm("qkv", linear, x.width, 3 * x.width, eps=norm.eps)
        self._split(norm)
        return x

    def attention(self, qkv: Traced) -> Traced:
        self.steps.append(Step(Spec("attention")))
        return Traced(qkv.width, "proj")

    def norm_fc1(self, x: Traced, norm: nn.LayerNorm, linear: nn.Linear, activation: Activation) -> Traced:
        self._gemm("fc1", linear, x.width, len(linear.weight), activation=activation, eps=norm.eps)
        self._split(norm)
        return Traced(len(linear.weight), "fc2")

    def linear_residual(self, branch: Traced, linear: nn.Module, x: Traced) -> Traced:
        self._writer = len(self.steps)
        self._gemm(branch.projection, linear, branch.width, x.width)
        self._attach(gamma=self._model.merger.norm.weight)  # stands only if no block follows, and is then not read
        return x

    def merge(self, x: Traced, norm: nn.LayerNorm, fc1: nn.Linear, fc2: nn.Linear) -> Traced:
        final, window, width = norm is self._model.merger.norm, self._config.window, len(norm.weight)
        self._taps += not final
        self.steps.append(
            Step(Spec("final_norm" if final else "tap_norm", width, eps=norm.eps, window=width // x.width))
        )
        self._attach(gamma=norm.weight, beta=norm.bias)
        self._gemm("merger_fc1", fc1, x.width * window, x.width * window, activation="gelu", window=window)
        self._gemm("merger_fc2", fc2, x.width * window, self._config.out_hidden_size, window=window)
        self.steps[-1] = self.steps[-1]._replace(feature=0 if final else self._taps)
        return Traced(self._config.out_hidden_size)

    def _gemm(self, op: str, layer: Any, k: int, n: int, **settings: Any) -> None:
        if (len(layer.weight), layer.weight.numel(), len(layer.bias)) != (n, n * k, n):
            raise InputError(f"a weight of shape {list(layer.weight.shape)} cannot take rows of {k} values to {n}")
        self.steps.append(Step(Spec(op, n, k, **settings), tensor_maps={}))
        self._attach(weight=layer.weight, bias=layer.bias)

    def _split(self, norm: nn.LayerNorm) -> None:
        """Share the LayerNorm between the step that wrote the residual and the one that now reads it."""
        self._attach(gamma=norm.weight, beta=norm.bias)
        self.steps[self._writer] = self.steps[self._writer]._replace(gamma=self.steps[-1].gamma)

    def _attach(self, **weights: Tensor) -> None:
        readable: dict[str, Any] = {name: dense(weight) for name, weight in weights.items()}
        self.copies += [(readable[name], weight) for name, weight in weights.items() if readable[name] is not weight]
        self.steps[-1] = self.steps[-1]._replace(**readable)
