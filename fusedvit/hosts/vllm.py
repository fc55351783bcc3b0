"""The vLLM plugin. With `FUSEDVIT_VLLM=1`, vLLM's own model classes are built around `VisionTower`."""

import functools
import logging
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fusedvit.errors import CheckpointError, InputError
from fusedvit.hosts.serving import ARCHITECTURES, ServedTower, is_requested, swap_tower
from fusedvit.kernels.inputs import Normalization
from fusedvit.loader.names import QKV, stacked_name

logger = logging.getLogger("vllm.plugins.fusedvit")  # under vLLM's logger, to appear in its log
_registered: dict[str, Any] = {}  # per architecture, the registry's entry that ours replaced


class VisionTower(ServedTower):
    """Stands in for vLLM's `Qwen3_VisionTransformer`, with its arguments, parameter names and output."""

    def __init__(
        self,
        vision_config: Any,
        norm_eps: float = 1e-6,
        quant_config: Any = None,
        input_norm: nn.Module | None = None,
        prefix: str = "",
        **options: Any,
    ) -> None:
        """`quant_config` is the whole model's, and usually spares the tower. `load_weights` refuses one that is not."""
        super().__init__(vision_config, norm_eps, **options)
        self.normalization = _normalization(input_norm)
        self._thirds: dict[str, dict[str, Tensor]] = {}

    def forward(self, x: Tensor, grid_thw: Any, *, encoder_metadata: Any = None) -> Tensor:  # type: ignore[override]
        if encoder_metadata is not None:
            raise InputError("encoder_metadata belongs to vLLM's own encoder graphs, which need vLLM's own tower")
        if self.normalization is None:
            return self.encode(x.to(self.dtype), grid_thw)
        if x.dtype == torch.uint8:
            return self.encode(x, grid_thw, self.normalization)
        mean, std = torch.tensor(self.normalization, device=x.device)[..., None]  # raw levels, held as floats
        return self.encode(((x.unflatten(1, (len(mean), -1)) - mean) / std).flatten(1), grid_thw)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        """Load through vLLM, whose reloading puts its own `weight_loader` on each parameter and must see each write."""
        from vllm.model_executor.models.utils import AutoWeightsLoader

        return AutoWeightsLoader(self).load_weights(self._whole(weights))

    def _whole(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """The same stream with q, k and v stacked. They may come in different calls, in a buffer that is reused."""
        for name, tensor in weights:
            if tensor.dtype.itemsize == 1 or not tensor.is_floating_point():
                raise CheckpointError(f"{name} is {tensor.dtype}: a quantised tower needs vLLM's own")
            name, third = stacked_name(name)
            if third == QKV:
                yield name, tensor
                continue
            self._thirds.setdefault(name, {})[third] = tensor.clone()
            if len(self._thirds[name]) == len(QKV):
                thirds = self._thirds.pop(name)
                yield name, torch.cat([thirds[letter] for letter in QKV])


def _normalization(input_norm: Any) -> Normalization | None:
    """vLLM's `x * weight + bias` as the kernels' `(x - mean) / std`."""
    kind = type(input_norm).__name__
    if input_norm is None or kind == "IdentityInputNorm":
        return None
    if kind != "FusedMMInputNorm":
        raise CheckpointError(f"the input normalisation is an unknown {kind}")
    weight, bias = input_norm.weight.double(), input_norm.bias.double()
    return Normalization(tuple((-bias / weight).tolist()), tuple((1 / weight).tolist()))


def register() -> None:
    """The `vllm.general_plugins` entry point. It imports no model: that could start CUDA before vLLM forks."""
    if not is_requested("FUSEDVIT_VLLM"):
        return
    from vllm import ModelRegistry, __version__

    for architecture in ARCHITECTURES:
        if architecture in ModelRegistry.models:
            _registered.setdefault(architecture, ModelRegistry.models[architecture])
            # vLLM caches a class's traits on disk under its name and this file's hash, so the name has the version.
            ModelRegistry.register_model(architecture, f"{__name__}:{architecture}@{__version__}")


def __getattr__(name: str) -> type[nn.Module]:
    """The classes that `register` names, made when vLLM asks for them."""
    architecture = name.partition("@")[0]
    if architecture not in _registered:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _with_fused_tower(_registered[architecture].load_model_cls())


@functools.cache
def _with_fused_tower(stock: Any) -> type[nn.Module]:
    def __init__(self: Any, *, vllm_config: Any, prefix: str = "model") -> None:
        from vllm.model_executor.models.utils import StageMissingLayer

        stock.__init__(self, vllm_config=vllm_config, prefix=prefix)
        own = self.visual
        if not isinstance(own, StageMissingLayer):  # this instance or pipeline stage encodes nothing
            config = vllm_config.model_config.hf_config.vision_config
            input_norm = getattr(own, "input_norm", None)
            build = functools.partial(VisionTower, config, own.merger.norm.eps, input_norm=input_norm)
            swap_tower(self, _obstacle(own, vllm_config), build, logger)

    return type(stock.__name__, (stock,), {"__init__": __init__, "__module__": __name__})


def _obstacle(own: nn.Module, vllm_config: Any) -> str | None:
    """Why vLLM's tower, as vLLM has just built it, cannot be replaced."""
    from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

    multimodal = vllm_config.model_config.multimodal_config
    for config, setting in (
        (vllm_config.lora_config, "enable_tower_connector_lora"),
        (vllm_config.compilation_config, "cudagraph_mm_encoder"),
        (vllm_config.compilation_config, "compile_mm_encoder"),
        (multimodal, "mm_encoder_attn_dtype"),
        (multimodal, "mm_encoder_attn_backend"),
    ):
        if getattr(config, setting, None):
            return f"{setting} is set"
    for name, layer in own.named_modules():
        if isinstance(layer, LinearBase) and type(layer.quant_method) is not UnquantizedLinearMethod:
            return f"{name} is quantised"
    if "forward" in vars(own) or any(p.is_meta or hasattr(p, "_vllm_is_uva_offloaded") for p in own.parameters()):
        return "its weights are offloaded"
    return None
