"""The vLLM plugin. With `FUSEDVIT_VLLM=1`, each of vLLM's models that builds this tower gets `VisionTower`."""

import functools
import logging
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fusedvit.errors import CheckpointError, InputError
from fusedvit.hosts.serving import Declined, ServedTower, is_requested, shards_hold_whole, swap_towers
from fusedvit.kernels.inputs import Normalization
from fusedvit.loader.names import QKV, stacked_name
from fusedvit.vit.config import VisionConfig

logger = logging.getLogger("vllm.plugins.fusedvit")  # under vLLM's logger, to appear in its log

TOWERS = {
    "vllm.model_executor.models.qwen3_vl": "Qwen3_VisionTransformer",
    "vllm.model_executor.models.qwen3_omni_moe_thinker": "Qwen3Omni_VisionTransformer",
}
WHOLE_FORMATS = (
    *("auto", "hf", "safetensors", "pt", "npcache", "mistral"),
    *("fastsafetensors", "instanttensor", "runai_streamer", "dummy"),
)
"""Load formats that give every rank whole weights."""
RANK_FORMATS = ("sharded_state", "runai_streamer_sharded", "tensorizer", "ipc_cache", "model_share")
"""Load formats that give each rank what the same rank of another engine held."""


class VisionTower(ServedTower):
    """Stands in for vLLM's `Qwen3_VisionTransformer`, with its arguments, parameter names and output."""

    logger = logger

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
        kind = type(input_norm).__name__
        if kind not in ("NoneType", "IdentityInputNorm", "FusedMMInputNorm"):
            raise CheckpointError(f"the input normalisation is an unknown {kind}")
        super().__init__(vision_config, norm_eps, **options)
        if kind == "FusedMMInputNorm":
            self.input_norm = input_norm
        self._thirds: dict[str, dict[str, Tensor]] = {}

    @functools.cached_property
    def normalization(self) -> Normalization | None:  # type: ignore[override]
        """vLLM's `x * weight + bias` as the kernels' `(x - mean) / std`. Some formats load these with the weights."""
        input_norm: Any = self._modules.get("input_norm")
        if input_norm is None:
            return None
        weight, bias = input_norm.weight.double(), input_norm.bias.double()
        return Normalization(tuple((-bias / weight).tolist()), tuple((1 / weight).tolist()))

    def process_weights_after_loading(self) -> None:
        """vLLM calls this inside its weights' memory pool, which sleep mode empties. So nothing is warmed here."""
        self.check_filled()

    def forward(self, x: Tensor, grid_thw: Any, *, encoder_metadata: Any = None) -> Tensor:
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


def register() -> None:
    """The `vllm.general_plugins` entry point. It imports no model: that could start CUDA before vLLM forks."""
    if not is_requested("FUSEDVIT_VLLM"):
        return
    from vllm import ModelRegistry

    def resolve_model_cls(*args: Any, **kwargs: Any) -> tuple[type, str]:
        stock, architecture = type(ModelRegistry).resolve_model_cls(ModelRegistry, *args, **kwargs)
        may_have_tower = hasattr(stock, "embed_multimodal") and _stock_towers()
        return _with_fused_tower(stock) if may_have_tower else stock, architecture

    ModelRegistry.resolve_model_cls = resolve_model_cls


def _stock_towers() -> tuple[type, ...]:
    """Those of vLLM's classes for this tower that a model has imported."""
    return tuple(getattr(sys.modules[module], name) for module, name in TOWERS.items() if module in sys.modules)


@functools.cache
def _with_fused_tower(stock: Any) -> type[nn.Module]:
    """The profiling run calls these two methods on every rank, also where the tower itself gets no image."""

    @functools.wraps(stock.__init__)  # vLLM reads the signature
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        from vllm.config import get_current_vllm_config

        stock.__init__(self, *args, **kwargs)
        config = get_current_vllm_config()
        device, build = torch.device(config.device_config.device), functools.partial(_build, config)
        self._cold_towers = swap_towers(self, config.model_config.hf_config, device, _stock_towers(), build, logger)
        if self._cold_towers:
            self._warmup_hook = self.register_forward_pre_hook(_warm_up)

    def embed_multimodal(self: Any, **kwargs: Any) -> Any:
        _warm_up(self)
        return stock.embed_multimodal(self, **kwargs)

    members = {"__init__": __init__, "embed_multimodal": embed_multimodal, "__module__": stock.__module__}
    return type(stock.__name__, (stock,), members)


def _warm_up(model: Any, *_: Any) -> None:
    if not torch.compiler.is_compiling() and model._cold_towers:
        for tower in model._cold_towers:
            tower.warmup()
        model._cold_towers = []
        model._warmup_hook.remove()


def _build(vllm_config: Any, name: str, own: Any, config: VisionConfig) -> VisionTower:
    _check_settings(vllm_config, own)
    tower = VisionTower(config, input_norm=own.input_norm, graphs=not vllm_config.model_config.enforce_eager)
    if sliced := tower.imitate(own):
        load_format = vllm_config.load_config.load_format
        advice = "--mm-encoder-tp-mode data keeps the tower whole"
        if vllm_config.model_share_config is not None:
            raise Declined(f"model_share peers exchange each rank's slice of it. {advice}")
        if load_format in RANK_FORMATS and not _was_saved_whole(vllm_config, name, sliced):
            raise Declined(f"the load format {load_format} brings each rank a slice of it. {advice}")
    return tower


def _check_settings(vllm_config: Any, own: nn.Module) -> None:
    """Decline where vLLM's tower, as vLLM has just built it, cannot be replaced."""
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
            raise Declined(f"{setting} is set")
    if (load_format := vllm_config.load_config.load_format) not in WHOLE_FORMATS + RANK_FORMATS:
        raise Declined(f"the load format {load_format} may rely on vLLM's own layers")
    for name, layer in own.named_modules():
        if isinstance(layer, LinearBase) and type(layer.quant_method) is not UnquantizedLinearMethod:
            raise Declined(f"{name} is quantised")
    if "forward" in vars(own) or any(hasattr(weight, "_vllm_is_uva_offloaded") for weight in own.parameters()):
        raise Declined("its weights are offloaded")


def _was_saved_whole(vllm_config: Any, name: str, shapes: Mapping[str, torch.Size]) -> bool:
    """An engine that serves our tower saves it whole on every rank, and vLLM's own would misread that."""
    from vllm.distributed import get_tensor_model_parallel_rank
    from vllm.model_executor.model_loader import ShardedStateLoader, TensorizerLoader, get_model_loader

    loader, model = get_model_loader(vllm_config.load_config), vllm_config.model_config
    if isinstance(loader, ShardedStateLoader):
        return shards_hold_whole(model.model_weights or model.model, loader.pattern, name, shapes)
    if not isinstance(loader, TensorizerLoader):
        return False
    from tensorizer import TensorDeserializer
    from tensorizer.stream_io import open_stream

    uri, arguments = loader.tensorizer_config.tensorizer_uri, loader.tensorizer_config._construct_tensorizer_args()
    weight, shape = next(iter(shapes.items()))
    with (
        open_stream(uri % get_tensor_model_parallel_rank() if "%" in uri else uri, **arguments.stream_kwargs) as file,
        TensorDeserializer(file, device="cpu", **arguments.deserialization_kwargs | {"lazy_load": True}) as saved,
    ):
        return any(saved[key].shape == shape for key in saved if key.endswith(f"{name}.{weight}"))
